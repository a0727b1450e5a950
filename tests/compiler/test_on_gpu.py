"""Fused layers on a GPU: under autocast, a compiler and capture, on other streams, in blocks."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter, softmax

import edgefuse as ef

pytestmark = pytest.mark.gpu
NODES, EDGES, WIDTH = 300, 9000, 64


class Indexed(nn.Module):
    """Its slice and its flip need a table of positions, which a capture cannot copy over."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, edge_index):
        src, dst = edge_index
        weights = softmax((x[src] * x[dst]).mean(1, keepdim=True), dst, num_nodes=len(x))
        return scatter(weights * (x[src] * self.scale.flip(0)).tanh(), dst, dim_size=len(x))


class Typed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, WIDTH, WIDTH) / 8)

    def forward(self, x, edge_index):
        src, dst = edge_index
        messages = torch.bmm(x[src].unsqueeze(1), self.weight[(src + dst) % 7]).squeeze(1)
        return scatter(messages.to(x.dtype), dst, 0, len(x), "mean")


def edge_mlp():
    return nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.Tanh())


LAYERS = {
    "gated": lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH),
    "softmax": lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True, norm="layer"),
    "several": lambda: pyg.PNAConv(WIDTH, WIDTH, ["mean", "std"], ["linear"], torch.arange(9)),
    "indexed": Indexed,
    "product": lambda: pyg.EdgeConv(edge_mlp(), aggr="mean"),
    "typed": Typed,
}


def arguments():
    """With hubs at both ends, and nodes that have no edge."""
    edge_index = (torch.rand(2, EDGES) ** 4 * (NODES - 9)).long()
    return torch.randn(NODES, WIDTH).cuda(), edge_index.cuda()


def results(layer, x, edge_index, call=None, dtype=None):
    x = x.detach().requires_grad_()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        out = (layer if call is None else call)(x, edge_index)
    of_x, *others = torch.autograd.grad(out.float().sin().mean(), [x, *layer.parameters()])
    return out.detach(), of_x, torch.cat([each.flatten() for each in others])


@pytest.fixture(params=[*LAYERS, "product in blocks", "typed in blocks"])
def pair(request):
    """A layer, and its accelerated copy."""
    if "blocks" in request.param:
        request.getfixturevalue("small_blocks")
    theirs = LAYERS[request.param.split()[0]]().cuda()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a fused layer runs in plain PyTorch")
        yield theirs, ef.accelerate(copy.deepcopy(theirs))


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(None, marks=pytest.mark.sanitizer), torch.bfloat16, torch.float16],
    ids=str,
)
def test_within_twice_pytorchs_error_and_the_same_bits_again(pair, dtype):
    (theirs, ours), (x, edge_index) = pair, arguments()
    exact = results(copy.deepcopy(theirs).double(), x.double(), edge_index)
    plain, fused = (results(layer, x, edge_index, dtype=dtype) for layer in pair)
    assert all(each.startswith("fused") for each in ef.nn.fusion_report(ours).values())
    for mine, other, right in zip(fused, plain, exact, strict=True):
        assert mine.dtype == other.dtype
        assert (mine - right).norm() <= 2 * (other - right).norm() + 2e-7 * right.norm()
    assert_close(results(ours, x, edge_index, dtype=dtype), fused, rtol=0, atol=0)


def test_on_another_stream(pair):
    (_, ours), (x, edge_index), stream = pair, arguments(), torch.cuda.Stream()
    expected = results(ours, x, edge_index)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(20_000_000)  # a launch on the default stream would read the zeros
        actual = results(ours, late.copy_(x), edge_index)
    stream.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("edges_change", [False, True])
def test_a_captured_step(pair, edges_change):
    (_, ours), (_, edge_index), runs = pair, arguments(), []

    def step(x, edges=edge_index):
        runs.append(1)
        return results(ours, x, edges)

    captured = ef.capture(step)
    for _ in range(8):
        given = arguments()[: 1 + edges_change]
        expected = results(ours, *(*given, edge_index)[:2])
        assert_close(captured(*given), expected, rtol=1e-4, atol=1e-5)
    assert len(runs) < 8


def test_a_captured_step_counts_ids_from_the_end():
    @ef.accelerate
    def layer(x, edge_index):
        return scatter(x[edge_index[0]].tanh(), edge_index[1], dim_size=NODES)

    captured = ef.capture(layer)
    for step in range(8):
        x, edge_index = arguments()
        edge_index[0, ::2] -= NODES * (step > 4)
        expected = layer.__wrapped__(x, edge_index)
        assert_close(captured(x, edge_index), expected, rtol=1e-4, atol=1e-3)


def test_a_replay_draws_a_new_dropout_mask():
    x, (src, dst) = arguments()
    layer = ef.accelerate(lambda x: scatter(torch.dropout(x[src], 0.5, True), dst, dim_size=NODES))
    captured = ef.capture(layer)
    outputs = [captured(x).clone() for _ in range(8)]
    assert not torch.equal(*outputs[-2:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["indexed", "product"])
def test_compiled(name):
    torch._dynamo.reset()
    ours, given = ef.accelerate(LAYERS[name]().cuda()), arguments()
    compiled = torch.compile(ours, fullgraph=True)
    assert_close(results(ours, *given, compiled), results(ours, *given), rtol=1e-4, atol=1e-5)
