"""Which cards a list names, and which of several made-up toolkits compiles for them."""

import os
import sys

import pytest
import torch

from edgefuse.native import BuildError, gpus, toolchain

CODES = {
    "11.8": "75 80 86 89 90",
    "12.4": "75 80 86 89 90",
    "12.8": "75 80 86 89 90 100 120",
    "13.0": "75 80 86 89 90 100 110 103 120 121",
}


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("7.5;9.0 10.0a;9.0+PTX 8.0", "sm_80 sm_90+PTX sm_100"),
        ("Ampere", "sm_80 sm_86+PTX"),
        ("Turing;Ada Hopper+PTX", "sm_89+PTX sm_90+PTX"),
        ("Ampere+Tegra;Blackwell+Tegra", "sm_87 sm_110"),
        ("Blackwell", "sm_100 sm_103 sm_120 sm_121+PTX"),
        (' "8.6, 12.0f+ptx"; ', "sm_86 sm_120+PTX"),
        ("native", "sm_80 sm_90+PTX"),
        ("Kepler+Tesla Maxwell Pascal Volta", ""),
    ],
)
def test_an_arch_list_is_read_as_pytorch_writes_it(arch_list, expected, monkeypatch):
    monkeypatch.setattr(gpus, "supported_cards", lambda: [(8, 0), (9, 0)])
    assert " ".join(map(str, gpus.parse_gpu_targets(arch_list))) == expected


def test_a_misspelt_architecture_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 Hoper")
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST: 'Hoper'"):
        toolchain.listed_targets()


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """The first release is in CUDA_HOME, and the others lie beside it."""

    def choose(releases, card, driver):
        for release in releases:
            root = tmp_path / f"cuda-{release}"
            (root / "lib64").mkdir(parents=True)
            (root / "lib64/libcudart_static.a").touch()
            (root / "bin").mkdir()
            codes = " ".join(f"sm_{code}" for code in CODES.get(release, "").split())
            (root / "bin/nvcc").write_text(
                f'#!/bin/sh\ncase "$1" in --version) echo release {release};; '
                f"--list-gpu-code) echo {codes};; esac; exit {int(not codes)}\n"
            )
            (root / "bin/nvcc").chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / f"cuda-{releases[0]}"))
        monkeypatch.setattr(gpus, "supported_cards", lambda: [card])
        monkeypatch.setattr(gpus, "driver_version", lambda: driver)
        return toolchain.find_toolchain.__wrapped__("cuda")

    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(os, "get_exec_path", lambda *_: [])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setitem(sys.modules, "nvidia", None)
    monkeypatch.setattr(toolchain, "_TOOLKITS", tmp_path)
    monkeypatch.setattr(toolchain, "_host_versions", lambda: ("c++", "x86_64"))
    return choose


@pytest.mark.parametrize(
    ("releases", "card", "driver", "release", "codes"),
    [
        (["12.4", "13.0"], (9, 0), (13, 0), "12.4", "sm_90"),
        (["13.0", "12.8"], (9, 0), (12, 4), "12.8", "sm_90"),  # the driver is too old for 13
        (["12.4", "12.8"], (12, 0), (13, 0), "12.8", "sm_120"),  # 12.4 does not know the card
        (["broken", "11.8", "12.4"], (8, 6), (12, 4), "12.4", "sm_86"),
        (["12.4", "12.8"], (12, 1), (13, 0), "12.8", "sm_120"),  # its generation's machine code
        (["12.4"], (12, 0), (12, 8), "12.4", "sm_90 compute_90"),  # PTX, as the last resort
    ],
)
def test_the_nvcc_suits_the_card_and_the_driver(releases, card, driver, release, codes, choose):
    chosen = choose(releases, card, driver)
    assert chosen.nvcc.parents[1].name == f"cuda-{release}"
    assert [flag.split("code=")[-1] for flag in chosen.target_flags] == codes.split()


def test_if_none_suits_each_has_its_reason(choose):
    with pytest.raises(BuildError, match=r"driver is for 12.*older than CUDA 12.*of CUDA 12 and"):
        choose(["13.0", "11.8"], (9, 0), (12, 8))


@pytest.mark.parametrize(
    ("torch_cuda", "ending"),
    [
        ("13.2", 'or run: pip install "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.2.*"'),
        ("12.8", "install the CUDA toolkit and set CUDA_HOME"),  # pip has no nvcc for it
    ],
)
def test_with_no_nvcc_the_advice_suits_pytorch(torch_cuda, ending, choose, monkeypatch):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    with pytest.raises(BuildError, match="no nvcc of CUDA 12 or newer") as raised:
        toolchain.cuda_toolchain([gpus.GpuTarget(9, 0)], (13, 2))
    assert str(raised.value).endswith(ending)


@pytest.mark.parametrize(
    ("name", "capability", "hip"), [("Tesla T4", (7, 5), None), ("AMD MI250X", (9, 0), "7.0")]
)
def test_nothing_is_built_for_a_card_that_cannot_run_it(name, capability, hip, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0 9.0")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    with pytest.raises(BuildError, match=f"{name} is not an NVIDIA GPU of compute capability 8"):
        toolchain.find_toolchain.__wrapped__("cuda")
