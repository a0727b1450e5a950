"""Runs the generated CUDA source on CPU tensors, so that its logic is tested with no GPU."""

import ctypes
from pathlib import Path

from edgefuse.compiler.codegen.launch import CudaLauncher
from edgefuse.native.build import run_compiler
from edgefuse.native.generated import cached_build
from edgefuse.native.toolchain import cxx
from edgefuse.resources import resource_dir

SHIM = Path(__file__).with_suffix(".h").read_text().replace("#pragma once", "")
ENTRY = """
extern "C" void launch(int is_merge, int blocks, int strips, int threads, edgefuse::Arguments* call) {
  const auto kernel = is_merge ? edgefuse::edgefuse_merge : edgefuse::edgefuse_pass;
  emulate(blocks, strips, threads, [=] { kernel(*call); });
}
"""
# A vector that is not aligned is an error on a GPU.
FLAGS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
FLAGS += " -std=c++20 -O0 -w -shared -fPIC -ffp-contract=off"


class EmulatedLauncher(CudaLauncher):
    def load(self):
        source = SHIM + self.source + ENTRY

        def build(library):
            library.with_suffix(".cpp").write_text(source)
            files = [
                f"-I{resource_dir('csrc')}",
                str(library.with_suffix(".cpp")),
                "-o",
                str(library),
            ]
            run_compiler([cxx(), *FLAGS.split(), *files])

        launch = ctypes.CDLL(str(cached_build(source, FLAGS, ".so", build))).launch
        return lambda name, grid, threads, arguments: launch(
            name == "edgefuse_merge", *grid, threads, arguments
        )
