"""The libraries of `make wheel`: when they are used, and when they are passed over."""

import dataclasses
import platform
import shutil
from pathlib import Path

import pytest
import torch
from support.processes import run_python

import edgefuse
from edgefuse import native
from edgefuse.native import loader, prebuilt
from edgefuse.native.build import is_intact
from edgefuse.native.bundle import bundle
from edgefuse.native.gpus import parse_gpu_targets
from edgefuse.native.prebuilt import recipe_digest
from edgefuse.native.toolchain import runnable_cpu_levels
from edgefuse.resources import resource_dir

LEVEL = runnable_cpu_levels()[0]


@pytest.mark.slow
def test_prebuilt_libraries_run_with_no_compiler(tmp_path):
    package = shutil.copytree(Path(edgefuse.__file__).parent, tmp_path / "site" / "edgefuse")
    shutil.copytree(resource_dir("csrc"), package / "csrc", dirs_exist_ok=True)
    bundle(package / "native" / "libraries", [LEVEL])
    done = run_python(
        """
        import torch, edgefuse as ef
        graph = ef.Graph.from_edge_index(torch.tensor([[0, 2], [1, 1]]), 3)
        print(ef.aggregate(graph, torch.tensor([1.0, 2, 4]), backend="cpu").tolist())
        print(ef.native.describe_toolchain()["cpu kernels"])
        print(ef.native.describe_toolchain()["your layers on cpu"])
        """,
        PYTHONPATH=package.parent,
        PATH="",
        EDGEFUSE_CACHE_DIR=tmp_path / "cache",
    )
    assert done.stdout.startswith(f"[0.0, 5.0, 0.0]\nprebuilt for {LEVEL}: ")
    assert done.stdout.splitlines()[-1].startswith("run as written: no C++ compiler")
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Writes a manifest of sets that differ from a fitting one as given. Nothing is loaded."""

    def ship(device, *changes):
        files = {f"{device}_rows": "rows.so"}
        fitting = prebuilt.LibrarySet(device, platform.machine(), recipe_digest(device), [], files)
        prebuilt.write_manifest(tmp_path, [dataclasses.replace(fitting, **c) for c in changes])
        return prebuilt.find_prebuilt(device)

    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path)
    monkeypatch.setattr(prebuilt, "is_intact", lambda _: True)
    monkeypatch.setattr(torch.ops, "load_library", lambda _: None)
    prebuilt.find_prebuilt.cache_clear()
    yield ship
    prebuilt.find_prebuilt.cache_clear()


@pytest.mark.parametrize(
    ("capability", "level"), [("AVX512", "avx2"), ("AVX2", "avx2"), ("NO AVX", "baseline")]
)
def test_the_fastest_level_that_the_processor_runs_is_taken(capability, level, ship, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    chosen, _ = ship("cpu", {"cpu_level": "avx2"}, {"cpu_level": "baseline"})
    assert chosen.cpu_level == level


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"recipe": "older"}, "other sources"), ({"machine": "riscv64"}, "are for riscv64")],
)
def test_libraries_that_do_not_fit_give_way_to_the_compiler(change, reason, ship):
    chosen, objection = ship("cpu", {"cpu_level": "baseline"} | change)
    assert chosen is None
    assert reason in objection
    assert native.unavailable_reason("cpu") is None
    assert native.describe_toolchain()["cpu kernels"].startswith(
        f"compiled on first use, because {objection}"
    )


def test_generated_headers_are_part_of_the_recipe(monkeypatch):
    before = recipe_digest("cpu")
    monkeypatch.setattr(native.Unit, "headers", {"other.h": "// other"})
    assert recipe_digest("cpu") != before


def test_damaged_libraries_and_manifests_give_way_to_the_compiler(ship, tmp_path, monkeypatch):
    monkeypatch.setattr(prebuilt, "is_intact", is_intact)
    (tmp_path / "rows.so").write_bytes(b"\x7fELF" + bytes(5000))
    assert ship("cpu", {"cpu_level": "baseline"})[1].endswith("libraries are damaged")
    (tmp_path / prebuilt.MANIFEST).write_text('{"format_version": 1, "se')
    prebuilt.find_prebuilt.cache_clear()
    assert prebuilt.find_prebuilt("cpu")[1].endswith("manifest.json is damaged")
    assert native.unavailable_reason("cpu") is None


def test_with_no_compiler_either_both_reasons_are_given(ship, monkeypatch):
    def refuse(_):
        raise OSError("GLIBC_2.34 not found")

    def no_compiler(_):
        raise native.BuildError("no C++ compiler")

    monkeypatch.setattr(torch.ops, "load_library", refuse)
    monkeypatch.setattr(loader, "find_toolchain", no_compiler)
    ship("cpu", {"cpu_level": "baseline"})
    assert native.unavailable_reason("cpu") == (
        "the prebuilt baseline libraries do not load (GLIBC_2.34 not found); no C++ compiler"
    )


@pytest.mark.parametrize(
    ("arch_list", "cards", "driver", "reason"),
    [
        ("8.0 9.0+PTX", [(8, 6), (9, 0)], (13, 0), None),
        ("8.0 9.0+PTX", [(12, 0)], (13, 1), None),
        ("8.0 9.0+PTX", [(12, 0)], (13, 0), "need a driver for CUDA 13.1"),
        ("8.0 9.0+PTX", [(9, 0)], (12, 8), "CUDA 13.0, and this one is for 12.8"),
        ("8.6 9.0+PTX", [(8, 0)], (13, 1), "do not run on sm_80"),
        ("9.0", [(9, 0), (10, 0)], (13, 1), "do not run on sm_100"),
        ("9.0", [], (13, 1), "no GPU"),
    ],
)
def test_cuda_libraries_must_fit_every_card_and_the_driver(
    arch_list, cards, driver, reason, ship, monkeypatch
):
    monkeypatch.setattr(prebuilt, "supported_cards", lambda: cards)
    monkeypatch.setattr(prebuilt, "driver_version", lambda: driver)
    built = {"gpu_targets": parse_gpu_targets(arch_list), "cuda_version": (13, 1)}
    chosen, objection = ship("cuda", built)
    assert (chosen is not None) == (reason is None)
    assert reason is None or reason in objection


@pytest.mark.parametrize(
    ("reason", "state"),
    [
        (None, "fused, and compiled by NVRTC 13.0"),
        ("no nvcc", "run as written, for want of the cuda kernels"),
    ],
)
def test_nvrtc_alone_does_not_fuse_a_layer(reason, state, monkeypatch):
    monkeypatch.setattr(loader.nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(loader, "unavailable_reason", lambda _: reason)
    monkeypatch.setattr(loader, "_describe_origin", str)
    assert native.describe_toolchain()["your layers on cuda"] == state


@pytest.mark.gpu
def test_the_driver_is_as_new_as_the_cuda_that_pytorch_runs_on():
    assert int(torch.version.cuda.split(".")[0]) <= prebuilt.driver_version()[0] < 100
