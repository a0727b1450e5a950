import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# Workers fill the cores themselves. Set before PyTorch reads it, and inherited by subprocesses.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")

import torch
from hypothesis import HealthCheck, settings
from support import quick

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# The user's tuned settings must not steer a test, nor a test change them. Subprocesses inherit it.
_tuning_dir = tempfile.TemporaryDirectory(prefix="edgefuse-tuning-")
os.environ["EDGEFUSE_TUNING_DIR"] = _tuning_dir.name

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="run a few cases of each test that is not slow"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests on a GPU count on having its memory, so they get no workers."""
    if torch.cuda.is_available():
        return 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cores, 8)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave many objects, which every full garbage collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:], rest = quick.split(items)
        config.hook.pytest_deselected(items=rest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _builds_report_past_capsys():
    """With a cold cache, a kernel's first user would find the progress lines in its stderr."""

    def report(line, **_):
        print(line, file=sys.__stderr__, flush=True)

    with mock.patch("edgefuse.native.build.print", report):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def write(tmp_path):
    def write(content, name="edges.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public graphs, which the project does not ship."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("EDGEFUSE_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no public data: set EDGEFUSE_TEST_DATA")
    return folder


@pytest.fixture(autouse=True)
def _fused_at_any_size(monkeypatch):
    """Most tests have graphs that a GPU would run as written."""
    if torch.cuda.is_available():
        monkeypatch.setattr("edgefuse.compiler.trace.watch.FEWEST_EDGES", {})
