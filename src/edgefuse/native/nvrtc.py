"""Builds generated CUDA with NVRTC, and launches it through the driver.

NVRTC and `cuda-bindings` come with PyTorch's CUDA wheels. The kernels run on plans, though, and the
unit that builds those needs nvcc or a prebuilt wheel.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from edgefuse.context import current_stream
from edgefuse.native.generated import cached_build
from edgefuse.native.toolchain import BuildError
from edgefuse.resources import resource_dir

# No contraction into FMAs, so that a value has the same bits in every kernel that computes it.
_FLAGS = ("-std=c++20", "--fmad=false", "-w")


@functools.cache
def version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError, OSError) as error:
        raise BuildError(f"no NVRTC; install a CUDA build of PyTorch ({error})") from error


def compile_cubin(source: str, capability: tuple[int, int]) -> Path:
    """The file in the cache. The driver does not mind the checksum at its end."""
    own_features = "a" * (capability == (9, 0))  # Hopper's wgmma
    flags = (*_FLAGS, "--gpu-architecture=sm_{}{}".format(*capability) + own_features)

    def build(cubin: Path) -> None:
        from cuda.bindings import nvrtc

        options = [flag.encode() for flag in (*flags, f"-I{resource_dir('csrc')}")]
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise BuildError(f"a generated kernel did not compile:\n{log.decode()}")
            image = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, image))
            cubin.write_bytes(image)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached_build(source, (version(), flags), ".cubin", build)


@functools.cache
def load(source: str, device: torch.device) -> Callable[..., None]:
    """A function of a kernel's name, grid, threads, packed arguments and dynamic shared bytes."""
    from cuda.bindings import driver

    image = compile_cubin(source, torch.cuda.get_device_capability(device)).read_bytes()
    # A library belongs to no context, so any thread can load it, also during a capture.
    library = _checked(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0))
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))

    @functools.cache
    def function(name: str, shared_bytes: int) -> Any:
        kernel = _checked(driver.cuLibraryGetKernel(library, name.encode()))
        found = _checked(driver.cuKernelGetFunction(kernel))
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(found, limit, shared_bytes))
        return found

    def launch(
        name: str, grid: tuple[int, int], threads: int, arguments: bytes, shared_bytes: int = 0
    ) -> None:
        pointers = (ctypes.c_char_p * 1)(arguments)
        shape = (*grid, 1, threads, 1, 1, shared_bytes, current_stream(device))
        _checked(driver.cuCtxPushCurrent(context))  # autograd's threads may have none yet
        try:
            kernel = function(name, shared_bytes)
            _checked(driver.cuLaunchKernel(kernel, *shape, ctypes.addressof(pointers), 0))
        finally:
            driver.cuCtxPopCurrent()

    return launch


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise BuildError(f"CUDA answered {answer[0].name}")
    return answer[-1]
