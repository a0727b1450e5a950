"""The generated CUDA: its logic on an emulated warp, its build by NVRTC, and its run on a GPU."""

import os

import pytest
import torch
import torch.nn.functional as F
from support.cuda_on_cpu import emulate
from support.edge_programs import check
from torch_geometric.utils import scatter, softmax

import edgefuse as ef
from edgefuse.native import BuildError, nvrtc

pytestmark = pytest.mark.slow
COUNT = int(os.environ.get("EDGEFUSE_TEST_PROGRAMS", "4"))


@pytest.fixture
def sources(monkeypatch):
    """Programs run on the emulator, and this fills with their kernels."""
    return emulate(monkeypatch)


def attention(x, scale, edge_index):
    src, dst = edge_index
    weights = softmax((x[dst] * x[src]).sum(-1) * scale, dst, num_nodes=len(x))
    return scatter(F.dropout(weights, 1e-9).unsqueeze(-1) * x[src], dst, dim_size=len(x))


def check_attention(heads, channels, dtype, device):
    x = (torch.randn(9 * heads * channels + 1) / channels**0.25).to(device, dtype)[1:]  # misaligned
    scale, edge_index = (
        torch.rand(heads).to(device, dtype),
        torch.randint(8, (2, 150), device=device),
    )
    edge_index[1, :100] = 2
    results = []
    for function, kind in [(ef.accelerate(attention), dtype), (attention, torch.float64)]:
        leaves = [each.to(kind).detach().requires_grad_() for each in (x.view(9, heads, -1), scale)]
        out = function(*leaves, edge_index)
        results.append([each.double() for each in (out, *torch.autograd.grad(out.sum(), leaves))])
    tolerance = max(torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


SHAPES = [
    (4, 32, torch.bfloat16),
    (2, 4, torch.float16),
    (1, 7, torch.float32),
    (8, 64, torch.float32),
    (3, 200, torch.float32),
]


@pytest.mark.parametrize(("heads", "channels", "dtype"), SHAPES)
def test_attention_on_the_emulator(heads, channels, dtype, sources):
    check_attention(heads, channels, dtype, "cpu")
    if (heads, channels) == (4, 32):  # the usual shape needs only shuffles
        assert all("kSharedSize = 1;" in each for each in sources if "struct Kernel" in each)
    try:
        nvrtc.version()
    except BuildError as error:
        pytest.skip(str(error))
    for source in sources:
        assert nvrtc.compile_cubin(source, (9, 0)).read_bytes().startswith(b"\x7fELF")


def rotation(x, edge_index):
    """Slices that are aligned for vectors, slices that are not, and a concatenation of both."""
    src, dst = edge_index
    real, imaginary = x[src].chunk(2, dim=1)
    pieces = [real * x[dst][:, 2:66], imaginary.sigmoid() * x[dst][:, 64:], real[:, :4].exp()]
    return scatter(torch.cat(pieces, dim=1), dst, dim_size=len(x)), torch.cat(pieces[::-1], dim=1)


def check_rotation(device):
    x, edge_index = torch.randn(9, 128, device=device), torch.randint(8, (2, 150), device=device)
    results = []
    for function, kind in [(ef.accelerate(rotation), x.dtype), (rotation, torch.float64)]:
        outputs = function(leaf := x.to(kind).detach().requires_grad_(), edge_index)
        gradient = torch.autograd.grad(sum(each.sin().sum() for each in outputs), leaf)
        results.append([each.double() for each in (*outputs, *gradient)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_slices_on_the_emulator(sources):
    check_rotation("cpu")
    assert sources


def gated(x, y, scale, edge_index):
    src, dst = edge_index
    gate = (x[src] * scale + y[dst]).sigmoid() * (y[src] - x[dst]).tanh()
    return scatter(gate, dst, dim_size=len(x), reduce="mean")


def check_strips(device):
    """No feature meets another, and the last strip is not full."""
    inputs = [torch.randn(shape, device=device) for shape in ((9, 200), (9, 200), (200,))]
    edge_index, results = (torch.rand(2, 150, device=device) ** 3 * 8).long(), []
    for function, kind in [(ef.accelerate(gated), torch.float32), (gated, torch.float64)]:
        leaves = [each.to(kind).detach().requires_grad_() for each in inputs]
        out = function(*leaves, edge_index)
        results.append([each.double() for each in (out, *torch.autograd.grad(out.sum(), leaves))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_strips_on_the_emulator(sources):
    check_strips("cpu")
    assert any("blockIdx.y" in source for source in sources)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs_on_the_emulator(seed, sources):
    check(seed)
    assert sources


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(("heads", "channels", "dtype"), SHAPES)
def test_attention_on_a_gpu(heads, channels, dtype):
    check_attention(heads, channels, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_slices_on_a_gpu():
    check_rotation("cuda")


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_strips_on_a_gpu():
    check_strips("cuda")


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs_on_a_gpu(seed):
    check(seed, "cuda")
