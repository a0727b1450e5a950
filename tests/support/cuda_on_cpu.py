"""Runs the generated CUDA source on CPU tensors, so that its logic is tested with no GPU."""

import ctypes
import functools
from pathlib import Path

from edgefuse.compiler.codegen.launch import CudaLauncher
from edgefuse.native.build import run_compiler
from edgefuse.native.generated import cached_build
from edgefuse.native.toolchain import cxx
from edgefuse.resources import resource_dir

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
def load(source):
    """In the place of `nvrtc.load`."""
    names = ("total4", "total8") if "cuda_total" in source else ("pass", "merge")
    source = SHIM + source + "".join(ENTRY.format(f"edgefuse_{name}") for name in names)

    def build(library):
        library.with_suffix(".cpp").write_text(source)
        files = [f"-I{resource_dir('csrc')}", str(library.with_suffix(".cpp")), "-o", str(library)]
        run_compiler([cxx(), *FLAGS.split(), *files])

    library = ctypes.CDLL(str(cached_build(source, FLAGS, ".so", build)))
    return lambda name, grid, threads, call: library[f"launch_{name}"](*grid, threads, call)


class EmulatedLauncher(CudaLauncher):
    def load(self, source):
        return load(source)
