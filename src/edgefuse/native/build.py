"""Source in, loaded library out. `Build` describes any build, and its hash names the library.

A library is compiled in a scratch folder under an operating-system lock, which ends with its
process, and then published by a rename. A killed build leaves only a scratch folder, which the
next build of that hash removes. A library ends in a checksum, since the system's loader has none:
it crashes on a file that was cut short later, and runs one with a block of zeros.
"""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from edgefuse.native.toolchain import BuildError, Toolchain, cache_dir, cxx
from edgefuse.native.units import Unit
from edgefuse.resources import resource_dir

# The stable ABI of PyTorch 2.11: one library serves that release and every later one.
_COMMON_FLAGS = ("-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000")
_HOST_FLAGS = ("-fvisibility=hidden", "-fno-math-errno")
_LINK_FLAGS = ("-Wl,--exclude-libs,ALL",) if sys.platform == "linux" else ()
_TORCH = Path(torch.__file__).parent
_CHECKSUM_BYTES = 32

Run = Callable[[list[str]], None]


def run_compiler(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(done.stdout + done.stderr)


@dataclass(frozen=True)
class Build:
    """One shared library: a binding and its kernels, each a path in `tree` or in `texts`.

    `load` builds it into the cache. gnn-evolve compiles and links in steps, with a `run` that
    limits the compiler, so that many edited kernels share one compiled binding.
    """

    name: str
    toolchain: Toolchain
    binding: str
    kernels: str
    defines: list[str] = field(default_factory=list)
    texts: Mapping[str, str] = field(default_factory=dict)
    """Generated or edited files by path. They hide those of `tree`."""
    tree: Path = field(default_factory=lambda: resource_dir("csrc"))

    @classmethod
    def of(cls, unit: Unit, toolchain: Toolchain) -> "Build":
        return cls(
            unit.name,
            toolchain,
            *unit.sources,
            unit.defines,
            {f"generated/{name}": text for name, text in unit.headers.items()},
        )

    @property
    def is_cuda(self) -> bool:
        return self.kernels.endswith(".cu")

    @property
    def source_digest(self) -> bytes:
        """Of all that the library is made from, apart from the compiler and the target."""
        own = (os.path.dirname(path) for path in (self.binding, self.kernels))
        folders = sorted({"common", "bindings", "cuda" if self.is_cuda else "cpu", *own})
        files = (self.binding, self.kernels, sorted(self.texts.items()))
        recipe = repr((files, self.defines, _COMMON_FLAGS, _HOST_FLAGS)).encode()
        tree = b"".join(folder_digest(self.tree / folder) for folder in folders)
        return hashlib.sha256(tree + recipe).digest()

    def load(self) -> Path:
        """The library in the cache, built if need be. Its stem is its operators' namespace."""
        from filelock import FileLock

        tools = repr((self.toolchain.versions, self.toolchain.target_flags)).encode()
        key = hashlib.sha256(self.source_digest + tools).hexdigest()[:16]
        library = cache_dir() / f"edgefuse_{self.name}_{key}.so"
        if try_to_load(library):
            return library
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not try_to_load(library):  # another process may have built it meanwhile
                    self._publish(library)
        except OSError as error:
            raise BuildError(
                f"cannot build in {library.parent}: {error}; set EDGEFUSE_CACHE_DIR to a "
                "writable folder"
            ) from error
        return library

    def compile_binding(self, folder: Path, namespace: str, run: Run = run_compiler) -> Path:
        return self._compile(self.binding, folder, run, f"-DEDGEFUSE_LIBRARY={namespace}")

    def compile_kernels(self, folder: Path, run: Run = run_compiler) -> Path:
        return self._compile(self.kernels, folder, run)

    def link(self, binding: Path, kernels: Path, library: Path, run: Run = run_compiler) -> None:
        command = [cxx(), "-shared", str(binding), str(kernels), "-o", str(library)]
        run([*command, *self._link_flags, f"-L{_TORCH / 'lib'}", "-ltorch_cpu"])

    @property
    def _cxx_flags(self) -> list[str]:
        target = () if self.is_cuda else self.toolchain.target_flags
        return [*_COMMON_FLAGS, *self.defines, *_HOST_FLAGS, *target]

    @property
    def _link_flags(self) -> list[str]:
        # CUDA kernels include no PyTorch header and link the runtime statically. So any nvcc will
        # do, whichever CUDA PyTorch was built for, and they also build beside a CPU-only PyTorch.
        runtime = (str(self.toolchain.cuda_runtime), "-ldl", "-lrt", "-lpthread")
        return [*_LINK_FLAGS, *(runtime if self.is_cuda else ())]

    def _write_texts(self, parent: Path) -> Path:
        overlay = Path(tempfile.mkdtemp(prefix="csrc-", dir=parent))
        for path, text in self.texts.items():
            (overlay / path).parent.mkdir(parents=True, exist_ok=True)
            (overlay / path).write_text(text, "utf-8")
        return overlay

    def _locate(self, source: str, overlay: Path) -> str:
        return str((overlay if source in self.texts else self.tree) / source)

    def _compile(self, source: str, folder: Path, run: Run, *defines: str) -> Path:
        if source.endswith(".cu"):
            command = [str(self.toolchain.nvcc), *_COMMON_FLAGS, *self.defines, "-ccbin", cxx()]
            command += ["-Xcompiler", ",".join(("-fPIC", *_HOST_FLAGS))]
            command += self.toolchain.target_flags
        else:
            command = [cxx(), "-fPIC", *self._cxx_flags, "-isystem", str(_TORCH / "include")]
        overlay = self._write_texts(folder)
        command += [*defines, f"-I{overlay}", f"-I{self.tree}", self._locate(source, overlay)]
        run([*command, "-c", "-o", str(overlay / "object.o")])
        return overlay / "object.o"

    def _compile_and_load(self, namespace: str, folder: Path) -> Path:
        from torch.utils import cpp_extension

        # pip puts ninja beside the interpreter, which is on the path only in an activated venv.
        if not shutil.which("ninja"):
            import ninja

            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
        overlay = self._write_texts(folder)
        sources = [self.binding] if self.is_cuda else [self.binding, self.kernels]
        try:
            objects = [str(self.compile_kernels(folder))] if self.is_cuda else []
            built = cpp_extension.load(
                namespace,
                [self._locate(source, overlay) for source in sources],
                extra_cflags=[*self._cxx_flags, f"-DEDGEFUSE_LIBRARY={namespace}"],
                extra_ldflags=[shlex.quote(each) for each in (*objects, *self._link_flags)],
                extra_include_paths=[str(overlay), str(self.tree)],
                build_directory=str(folder),
                is_python_module=False,
            )
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            raise BuildError(f"{self.name} did not compile:\n{error}") from error
        return Path(built)

    def _publish(self, library: Path) -> None:
        print(f"edgefuse: compiling {self.name} (first use only)", file=sys.stderr, flush=True)
        started, prefix = time.monotonic(), f"{library.stem}.build-"
        for leftover in library.parent.glob(f"{prefix}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        # A fresh name, because the compilers of a killed build may still write to the old one.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as folder:
            seal(self._compile_and_load(library.stem, Path(folder)), library)
        seconds = time.monotonic() - started
        print(f"edgefuse: compiled {self.name} in {seconds:.0f} s", file=sys.stderr, flush=True)


def try_to_load(library: Path) -> bool:
    if not is_intact(library):
        return False
    try:
        torch.ops.load_library(library)
    except OSError:  # such as one that needs a newer C library
        return False
    return True


def seal(built: Path, library: Path) -> None:
    """Appends the checksum, and moves the file into place."""
    with built.open("r+b") as file:
        file.write(_checksum(library.name, file.read()))
        file.flush()
        os.fsync(file.fileno())
    built.replace(library)


def is_intact(library: Path) -> bool:
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(library.name, content[:-_CHECKSUM_BYTES])


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@functools.cache
def folder_digest(folder: Path) -> bytes:
    sources = sorted(folder.glob("*.[ch]*"))
    return hashlib.sha256(b"".join(s.name.encode() + s.read_bytes() for s in sources)).digest()
