"""Under `torch.compile`, the fused calls become one operator, and the rest is the compiler's."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax

import edgefuse as ef

pytestmark = pytest.mark.slow


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x, edge_index):
        src, dst = edge_index
        q, k, v = self.project(x).view(len(x), 3, 2, -1).unbind(1)
        weight = softmax((q[dst] * k[src]).sum(-1) / q.size(-1) ** 0.5, dst, num_nodes=len(x))
        messages = (weight.unsqueeze(-1) * v[src]).view(len(src), -1) / len(src)
        return messages.new_zeros(x.shape).index_add_(0, dst, messages)


class Broken(pyg.ResGatedGraphConv):
    def forward(self, x, edge_index):
        torch._dynamo.graph_break()
        return super().forward(x, edge_index[:, edge_index[0] != edge_index[1]])


class Net(nn.Module):
    def __init__(self, make, checkpoints=False):
        super().__init__()
        self.layers, self.checkpoints = nn.ModuleList([make(), make()]), checkpoints

    def forward(self, x, edge_index):
        for layer in self.layers:
            out = (
                checkpoint(layer, x, edge_index, use_reentrant=False)
                if self.checkpoints
                else layer(x, edge_index)
            )
            x = x + out.tanh()
        return x


LAYERS = {
    "gated": lambda: pyg.ResGatedGraphConv(8, 8),
    "softmax": lambda: pyg.GENConv(8, 8, learn_t=True, norm="layer"),
    "several": lambda: pyg.PNAConv(8, 8, ["mean", "max"], ["attenuation"], torch.arange(5)),
    "looped": lambda: pyg.FeaStConv(8, 8, heads=2),
    "plain": Attention,
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def backend():
    """It keeps the operators of each graph that it is given."""

    def keep(module, _):
        backend.graphs.append([str(node.target) for node in module.graph.nodes])
        return make_boxed_func(module.forward)

    backend = aot_autograd(fw_compiler=keep)
    backend.graphs = []
    return backend


def assert_alike(theirs, compiled, nodes, edges):
    x, edge_index = torch.randn(nodes, 8, requires_grad=True), torch.randint(nodes, (2, edges))
    outputs = [model(x, edge_index) for model in (compiled, theirs)]
    grads = [
        torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])
        for out, model in zip(outputs, (compiled, theirs), strict=True)
    ]
    assert_close((outputs[0], grads[0]), (outputs[1], grads[1]), atol=1e-4, rtol=1e-4)


def assert_fused(operators):
    assert "edgefuse.edge_program.default" in operators
    assert not [name for name in operators if "scatter_" in name or "index_add" in name]


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_one_graph_with_our_operator(layer, dynamic, backend):
    theirs = Net(LAYERS[layer])
    ours = ef.accelerate(copy.deepcopy(theirs))
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in [(11, 50), (17, 90), (20, 20)] if dynamic else [(11, 50), (11, 50)]:
        assert_alike(theirs, compiled, *size)
    assert len(backend.graphs) == 2  # forward and backward
    for operators in backend.graphs:
        assert_fused(operators)


def test_inductor():
    theirs = Net(Attention)
    assert_alike(
        theirs, torch.compile(ef.accelerate(copy.deepcopy(theirs)), fullgraph=True), 11, 50
    )


@pytest.mark.usefixtures("no_kernels")
def test_after_a_graph_break(backend):
    theirs = Net(lambda: Broken(8, 8))
    assert_alike(
        theirs, torch.compile(ef.accelerate(copy.deepcopy(theirs)), backend=backend), 11, 50
    )
    assert_fused([name for operators in backend.graphs for name in operators])


@pytest.mark.usefixtures("no_kernels")
def test_in_a_checkpoint(backend):
    theirs = Net(LAYERS["gated"], checkpoints=True)
    compiled = torch.compile(ef.accelerate(copy.deepcopy(theirs)), backend=backend, fullgraph=True)
    assert_alike(theirs, compiled, 11, 50)
    assert_fused(backend.graphs[0])


@pytest.mark.usefixtures("no_kernels")
def test_a_compiled_function_within_a_fused_layer():
    theirs = Net(LAYERS["gated"])
    ours = ef.accelerate(copy.deepcopy(theirs))
    for layer in ours.layers:
        layer.act = torch.compile(layer.act, backend="aot_eager")
    assert_alike(theirs, ours, 11, 50)


def test_opcheck_passes_for_the_operator():
    calls = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.edgefuse.edge_program.default:
                calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, args))
            return op(*args, **(kwargs or {}))

    layer = ef.accelerate(pyg.GENConv(8, 8, learn_t=True))
    with Listing():
        layer(torch.randn(9, 8, requires_grad=True), torch.randint(9, (2, 40))).sum().backward()
    assert len(calls) == 2
    for args in calls:
        torch.library.opcheck(torch.ops.edgefuse.edge_program.default, args)


@pytest.mark.parametrize("write", ["scatter", "edit"])
def test_a_write_to_a_value_that_was_put_off_is_seen(write):
    """As when a model pools its nodes after a fused layer."""

    def function(x, edge_index, batch):
        src, dst = edge_index
        h = x.new_zeros(x.shape).index_add_(0, dst, (x[src] - x[dst]).tanh())
        if write == "edit":
            later = h[src]
            h[:, 0] = 1
            return h + x.new_zeros(x.shape).index_add_(0, dst, later)
        counts = x.new_zeros(3)
        counts.scatter_add_(0, batch, x.new_ones(len(x)))
        return pyg.global_add_pool(h.sort(0).values, batch, 3) / counts[:, None]

    torch.compiler.reset()
    arguments = torch.randn(9, 8), torch.randint(9, (2, 40)), torch.arange(9) // 3
    compiled = torch.compile(ef.accelerate(function), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*arguments), function(*arguments))
