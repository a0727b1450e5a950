"""Finds the compilers and decides what to compile for."""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from edgefuse.native import gpus
from edgefuse.native.gpus import GpuTarget

# Named levels, never -march=native: a cache or a wheel may be shared by unlike machines.
CPU_LEVELS = {"avx2": ("-mavx2", "-mfma", "-mf16c"), "baseline": ()}
_TOOLKITS = Path("/usr/local")
_SUITABLE_GPU = "an NVIDIA GPU of compute capability 8.0 or newer"


class BuildError(RuntimeError):
    """The native kernels cannot be built here. The message says why, and what to do."""


@dataclass(frozen=True)
class Toolchain:
    versions: tuple[str, ...]
    target_flags: tuple[str, ...]
    nvcc: Path | None = None
    cuda_runtime: Path | None = None
    cuda_version: tuple[int, int] = (0, 0)
    gpu_targets: tuple[GpuTarget, ...] = ()


def cache_dir() -> Path:
    if chosen := os.environ.get("EDGEFUSE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgefuse"


def cxx() -> str:
    """The compiler that `torch.utils.cpp_extension` will run."""
    return os.environ.get("CXX", "c++")


@functools.cache
def find_toolchain(device: str) -> Toolchain:
    """The tools that build "cpu" or "cuda" kernels for this machine, or else a BuildError."""
    if device == "cpu":
        return cpu_toolchain(runnable_cpu_levels()[0])
    if cards := gpus.supported_cards():
        return cuda_toolchain([GpuTarget(*card) for card in cards], gpus.driver_version())
    # Containers set TORCH_CUDA_ARCH_LIST, and what it names would build here, yet never launch.
    if torch.cuda.device_count():
        raise BuildError(f"{torch.cuda.get_device_name()} is not {_SUITABLE_GPU}")
    return cuda_toolchain(listed_targets())


def cpu_toolchain(level: str) -> Toolchain:
    return Toolchain(_host_versions(), CPU_LEVELS[level])


def cuda_toolchain(targets: list[GpuTarget], driver: tuple[int, int] | None = None) -> Toolchain:
    """With the first nvcc that suits the targets and the driver, which is None for other machines.

    One that knows every target comes before one that knows only older cards.
    """
    if not targets:
        raise BuildError(
            "no GPU of compute capability 8.0 or newer, and TORCH_CUDA_ARCH_LIST names none"
        )
    host_versions, compilers = _host_versions(), installed_nvccs()
    usable, objections = [], []
    for nvcc in compilers:
        try:
            toolchain = _toolchain_of(nvcc, host_versions, targets, driver)
        except BuildError as error:
            objections.append(str(error))
            continue
        if list(toolchain.gpu_targets) == targets:
            return toolchain
        usable.append(toolchain)
    if usable:
        return min(usable, key=lambda each: sum(target.ptx for target in each.gpu_targets))
    wanted = f"a toolkit of CUDA {driver[0]}" if driver else "a newer CUDA toolkit"
    raise BuildError(f"no nvcc suits: {'; '.join(objections)}. To get one, {_remedy(wanted)}")


def _remedy(toolkit: str) -> str:
    """pip has nvcc from CUDA 13 on. Another release than PyTorch's would replace its libraries."""
    by_hand = f"install {toolkit} and set CUDA_HOME"
    release = torch.version.cuda
    if release is None or int(release.split(".")[0]) < 13:
        return by_hand
    return f'{by_hand}, or run: pip install "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}.*"'


def runnable_cpu_levels() -> list[str]:
    """The levels that this processor runs, the fastest first."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return ["avx2", "baseline"] if has_avx2 else ["baseline"]


def listed_targets(default: str = "") -> list[GpuTarget]:
    try:
        return gpus.parse_gpu_targets(os.environ.get("TORCH_CUDA_ARCH_LIST") or default)
    except ValueError as error:
        raise BuildError(str(error)) from None


def _host_versions() -> tuple[str, str]:
    if not shutil.which(cxx()):
        raise BuildError(
            f"no C++ compiler ({cxx()!r} is not on the path); install g++ 11 or newer, or set CXX"
        )
    return _output_of(cxx(), "--version").splitlines()[0], platform.machine()


def _output_of(program: str | Path, flag: str) -> str:
    try:
        done = subprocess.run([program, flag], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler {str(program)!r} does not run: {error}") from error
    return done.stdout or str(program)


def installed_nvccs() -> list[Path]:
    """Those in CUDA_HOME, on the path, in the usual places, and among pip's packages."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    folders = [*(Path(home, "bin") for home in homes), *map(Path, os.get_exec_path())]
    folders += [_TOOLKITS / "cuda/bin", *sorted(_TOOLKITS.glob("cuda-*/bin"), reverse=True)]
    folders.append(Path(sys.prefix, "bin"))  # conda's, whether or not it is activated
    if packages := importlib.util.find_spec("nvidia"):
        for package in packages.submodule_search_locations or []:
            folders += sorted(Path(package).glob("cu*/bin"), reverse=True)
    found = [Path(nvcc) for folder in folders if (nvcc := shutil.which("nvcc", path=folder))]
    if not found:
        raise BuildError(f"no nvcc of CUDA 12 or newer; {_remedy('the CUDA toolkit')}")
    return list(dict.fromkeys(found))


def _toolchain_of(
    nvcc: Path, host: tuple[str, str], targets: list[GpuTarget], driver: tuple[int, int] | None
) -> Toolchain:
    release = re.search(r"release (\d+)\.(\d+).*", _output_of(nvcc, "--version"))
    if not release or (version := (int(release[1]), int(release[2]))) < (12, 0):
        raise BuildError(f"{nvcc} is older than CUDA 12")
    # Machine code runs on any driver of its runtime's major version. PTX needs a driver that is
    # as new as the compiler that wrote it.
    if driver and version[0] > driver[0]:
        raise BuildError(f"{nvcc} is of CUDA {version[0]}, and the driver is for {driver[0]}")
    codes = re.findall(r"sm_(\d+)(\d)", _output_of(nvcc, "--list-gpu-code"))
    known = [(int(major), int(minor)) for major, minor in codes]
    nearest, takes_ptx = [], driver is not None and driver >= version
    for target in targets:
        major, minor = max((card for card in known if card <= target[:2]), default=(0, 0))
        is_translated = major != target.major
        if (major, minor) < gpus.OLDEST_GPU or (is_translated and not takes_ptx):
            raise BuildError(f"{nvcc}, of CUDA {release[1]}.{release[2]}, has no code for {target}")
        nearest.append(GpuTarget(major, minor, target.ptx or is_translated))
    nearest = gpus.merge_targets(nearest)
    flags = tuple(flag for target in nearest for flag in target.flags)
    versions = (*host, f"nvcc {release.group()}")
    return Toolchain(versions, flags, nvcc, _static_runtime(nvcc), version, tuple(nearest))


def _static_runtime(nvcc: Path) -> Path:
    # Ask nvcc where it lives: the one on the path may be a wrapper script.
    plan = subprocess.run([nvcc, "--dryrun", "none.cu"], capture_output=True, text=True).stderr
    here = re.search(r"_HERE_=(.*)", plan)
    root = Path(here.group(1) if here else nvcc.parent).parent
    for pattern in ("lib64", "lib", "targets/*/lib", "../*-linux-gnu"):
        for archive in root.glob(f"{pattern}/libcudart_static.a"):
            return archive
    raise BuildError(f"the CUDA toolkit in {root} has no libcudart_static.a")
