"""Products on edges, on tensor cores: on the emulator, and on a GPU."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.cuda_on_cpu import AMPERE, HOPPER, emulate
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter, softmax

import edgefuse as ef
from edgefuse.compiler.codegen import launch_chain
from edgefuse.compiler.trace import recording
from edgefuse.native import BuildError, nvrtc

pytestmark = pytest.mark.slow


def mlp(*sizes, act=nn.SiLU):
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), act())]
    return nn.Sequential(*layers[:-1])


class Mesh(nn.Module):
    """Three products, a norm, a residual, and a new state of the edges."""

    def __init__(self, width):
        super().__init__()
        self.update = nn.Sequential(*mlp(3 * width, width, width, width), nn.LayerNorm(width))

    def forward(self, x, edge_index, state):
        src, dst = edge_index
        state = state + self.update(torch.cat([state, x[src], x[dst]], 1))
        return scatter(state, dst, dim_size=len(x)), state


class Filter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.filter = mlp(19, width, width, act=nn.Softplus)

    def forward(self, x, edge_index, state):
        src, dst = edge_index
        basis = torch.cos((x[src, :1] - x[dst, :1]) * torch.linspace(0, 1, 19).to(x))
        return scatter(x[src] * self.filter(basis) * state[:, :1], dst, dim_size=len(x))


class Largest(nn.Module):
    """Its gradient is right only if the products have the same bits when computed again."""

    def __init__(self, width):
        super().__init__()
        self.conv = pyg.EdgeConv(mlp(2 * width, width + 8, width, act=nn.Tanh))

    def forward(self, x, edge_index, state):
        return self.conv(x, edge_index)


class Attending(nn.Module):
    """A product follows a reduction that follows a product."""

    def __init__(self, width):
        super().__init__()
        self.score, self.value = mlp(width, width, 1), mlp(width, width, width, act=nn.Identity)

    def forward(self, x, edge_index, state):
        src, dst = edge_index
        weights = softmax(self.score(x[src] * x[dst]), dst, num_nodes=len(x))
        values = self.value(F.dropout(state * x[src], 1e-9) * weights)
        return scatter(values.sigmoid(), src, dim_size=len(x), reduce="mean")


def arguments(width, edges, device):
    nodes = max(edges // 200, 23)
    edge_index = (torch.rand(2, edges, device=device) ** 2 * (nodes - 1)).long().unique(dim=1)
    sizes = (nodes, edge_index.size(1))
    x, state = (torch.randn(size, width, device=device) for size in sizes)
    return x, edge_index[:, torch.randperm(sizes[1])], state


def results(layer, x, edge_index, state, dtype=None, order=1):
    leaves = [each.detach().requires_grad_() for each in (x, state)]
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        out = layer(leaves[0], edge_index, leaves[1])
    out = torch.cat(out) if isinstance(out, tuple) else out
    loss = out.to(x.dtype).sin().sum()
    if order == 2:
        loss = loss + torch.autograd.grad(loss, leaves[0], create_graph=True)[0].square().sum()
    wanted = [*leaves, *layer.parameters()]
    of_x, of_state, *others = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return out.detach(), of_x, of_state, torch.cat([each.flatten() for each in others])


def check(kind, width, dtype, device, edges=400, order=1):
    """Within twice PyTorch's own error."""
    theirs, (x, edge_index, state) = kind(width).to(device), arguments(width, edges, device)
    ours = ef.accelerate(copy.deepcopy(theirs))
    exact = results(
        copy.deepcopy(theirs).double(), x.double(), edge_index, state.double(), None, order
    )
    plain = results(theirs, x, edge_index, state, dtype, order)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a fused layer runs in plain PyTorch")
        fused = results(ours, x, edge_index, state, dtype, order)
    for mine, other, right in zip(fused, plain, exact, strict=True):
        assert mine.dtype == other.dtype
        assert (mine - right).norm() <= 2 * (other - right).norm()
    return ours, (x, edge_index, state)


KINDS = [Mesh, Filter, Largest, Attending]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "dtype", "chip"),
    [(22, None, HOPPER), (32, torch.bfloat16, AMPERE), (68, torch.bfloat16, HOPPER)],
    ids=["fp32", "mma", "wgmma"],
)
def test_on_the_emulator(kind, width, dtype, chip, monkeypatch):
    sources = emulate(monkeypatch, chip)
    layer, _ = check(kind, width, dtype, "cpu")
    assert set(ef.nn.fusion_report(layer).values()) == {"fused"}
    chains = [source for source in sources if "edgefuse_chain" in source]
    assert any("OuterProducts" in source for source in chains)
    try:
        nvrtc.version()
    except BuildError as error:
        pytest.skip(str(error))
    assert (
        nvrtc.compile_cubin(chains[-1], (9, 0) if chip is HOPPER else (8, 0))
        .read_bytes()
        .startswith(b"\x7fELF")
    )


def test_second_derivatives_in_little_shared_memory(monkeypatch):
    """The chains are then cut short, and a block takes several tiles."""
    emulate(monkeypatch, AMPERE._replace(shared_bytes=2**15))
    check(Filter, 24, None, "cpu", order=2)


@pytest.mark.usefixtures("no_kernels")
def test_one_kernel_each_way_and_nothing_saved_for_an_edge(monkeypatch):
    emulate(monkeypatch)
    layer, given, saved = ef.accelerate(Largest(64)), arguments(64, 400, "cpu"), []
    with torch.autocast("cpu", torch.bfloat16):
        text = ef.explain(layer, *given)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            layer(*given)
    assert text.count("on tensor cores") == 2
    assert "a matrix product on the edges" not in text
    assert not [each for each in saved if len(given[2]) in each.shape]


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("width", "dtype", "is_fused"),
    [
        (256, torch.bfloat16, True),
        (504, torch.bfloat16, False),
        (504, None, True),
        (520, None, False),
    ],
)
def test_wide_products_are_left_to_cublas(width, dtype, is_fused, monkeypatch):
    emulate(monkeypatch)
    with torch.autocast("cpu", dtype, enabled=dtype is not None), torch.no_grad():
        text = ef.explain(Largest(width), *arguments(width, 400, "cpu"))
    assert ("on tensor cores" in text) == is_fused


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("width", "dtype"), [(22, None), (64, torch.bfloat16), (128, torch.float16)], ids=str
)
@pytest.mark.parametrize("has_wgmma", [False, True])
def test_for_the_sanitizers(has_wgmma, width, dtype, monkeypatch):
    """It has no half product in cuBLAS, on which racecheck aborts."""
    theirs, given = Filter(width), arguments(width, 400, "cpu")
    chip = launch_chain.chip_of(torch.device("cuda", 0))
    chip = chip._replace(has_wgmma=chip.has_wgmma and has_wgmma)
    monkeypatch.setattr(recording, "chip_of", lambda device: chip)
    monkeypatch.setattr(launch_chain, "sm_count", lambda device: 1)  # a block takes several tiles
    ours = ef.accelerate(copy.deepcopy(theirs).cuda())
    fused = results(ours, *(each.cuda() for each in given), dtype)
    for mine, right in zip(fused, results(theirs, *given), strict=True):
        assert (mine.cpu() - right).norm() <= 16 * torch.finfo(
            dtype or right.dtype
        ).eps * right.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(22, torch.float16), (128, None), (128, torch.bfloat16), (200, torch.bfloat16), (504, None)],
    ids=str,
)
def test_on_a_gpu(kind, width, dtype):
    layer, given = check(kind, width, dtype, "cuda", edges=60_000)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(results(layer, *given, dtype))
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Mesh, Filter])
def test_second_derivatives_on_a_gpu(kind):
    # On a few hundred edges, the order of PyTorch's atomics alone can halve its error.
    check(kind, 64, None, "cuda", edges=20_000, order=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_both_kinds_of_instructions_give_the_same_bits(dtype, monkeypatch):
    """A backward pass may have no room for wgmma, and must still find the same maximum."""
    layer, given = ef.accelerate(Mesh(128).cuda()), arguments(128, 200_000, "cuda")
    chip, outputs = launch_chain.chip_of(given[0].device), []
    for each in (chip, chip._replace(has_wgmma=False)):
        monkeypatch.setattr(recording, "chip_of", lambda device, each=each: each)
        outputs.append(results(layer, *given, dtype)[0])
    assert torch.equal(*outputs)


@pytest.mark.gpu
def test_tf32_is_used_only_if_it_is_allowed(monkeypatch):
    layer, given = ef.accelerate(Mesh(64).cuda()), arguments(64, 400, "cuda")
    exact, _ = layer(*given)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert not torch.equal(layer(*given)[0], exact)
    check(Mesh, 64, None, "cuda")
