import pytest

from edgefuse.compiler.codegen import blocks
from edgefuse.compiler.codegen.executable import Executable


@pytest.fixture
def no_kernels(monkeypatch):
    """Programs run in the interpreter, which needs no compiler."""
    monkeypatch.setattr(Executable, "launchers", lambda self, device: None)


@pytest.fixture
def small_blocks(monkeypatch):
    """Even a tiny graph's products run over blocks of edges."""
    monkeypatch.setattr(blocks, "BLOCK_FEATURES", {"cpu": 2**10, "cuda": 2**10})
    monkeypatch.setattr(blocks, "_FEWEST_BLOCKS", 0)


@pytest.fixture(autouse=True)
def _always_seeded(seeded):
    pass
