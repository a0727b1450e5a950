"""Runs the generated CUDA source on CPU tensors, so that its logic is tested with no GPU."""

import ctypes
import functools
import re
from pathlib import Path

from edgefuse.compiler.codegen import launch, launch_chain
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.trace import recording, steps
from edgefuse.native import nvrtc
from edgefuse.native.build import run_compiler
from edgefuse.native.generated import cached_build
from edgefuse.native.toolchain import cxx
from edgefuse.resources import resource_dir

HOPPER, AMPERE = Chip(227 * 2**10, has_wgmma=True), Chip(99 * 2**10, has_wgmma=False)
SHIM = Path(__file__).with_suffix(".h").read_text().replace("#pragma once", "")
ENTRY = """
extern "C" void launch_{0}(int blocks, int strips, int threads, const void* call) {{
  emulate(edgefuse::{0}, blocks, strips, threads, call);
}}
"""
# A vector that is not aligned is an error on a GPU.
FLAGS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
FLAGS += " -std=c++20 -O0 -w -shared -fPIC -ffp-contract=off"


@functools.cache
def load(source, device):
    """In the place of `nvrtc.load`."""
    names = re.findall(r"edgefuse_(pack|chain)\(", source) or ("pass", "merge")
    names = ("total4", "total8") if "cuda_total" in source else names
    names = ("product",) if "cuda_product" in source else names
    source = SHIM + source + "".join(ENTRY.format(f"edgefuse_{name}") for name in names)

    def build(library):
        library.with_suffix(".cpp").write_text(source)
        files = [f"-I{resource_dir('csrc')}", str(library.with_suffix(".cpp")), "-o", str(library)]
        run_compiler([cxx(), *FLAGS.split(), *files])

    library = ctypes.CDLL(str(cached_build(source, FLAGS, ".so", build)))
    return lambda name, grid, threads, call, *_: library[f"launch_{name}"](*grid, threads, call)


def emulate(monkeypatch, chip=HOPPER):
    """CPU tensors then run as on a GPU of three SMs. Gives a list that fills with the kernels."""
    sources = []
    monkeypatch.setitem(launch.LAUNCHERS, "cpu", launch.CudaLauncher)
    monkeypatch.setattr(nvrtc, "load", lambda *given: sources.append(given[0]) or load(*given))
    monkeypatch.setattr(launch_chain, "sm_count", lambda device: 3)
    for module in (recording, steps):
        monkeypatch.setattr(module, "chip_of", lambda device: chip)
    monkeypatch.setattr(recording, "_build", functools.cache(recording._build.__wrapped__))
    return sources
