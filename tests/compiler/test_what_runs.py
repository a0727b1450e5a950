"""The passes that a layer becomes, what it keeps, and what it tells its author."""

import re

import pytest
import torch
from support.largest_tensor import LargestTensor
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter

import edgefuse as ef
from edgefuse.compiler.trace import pending, steps, watch

NODES, EDGES, WIDTH = 30, 500, 32
pytestmark = pytest.mark.usefixtures("no_kernels")
FUSED_WHOLE = {
    "gated": lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH),
    "softmax": lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True),
    "several": lambda: pyg.PNAConv(
        WIDTH, WIDTH, ["mean", "min", "max", "std"], ["attenuation"], torch.arange(9), towers=2
    ),
    "difference": lambda: pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU())),
    "last product": lambda: pyg.EdgeConv(
        pyg.MLP([2 * WIDTH, WIDTH, WIDTH], norm=None), aggr="mean"
    ),
    "another aggr": lambda: pyg.SAGEConv(WIDTH, WIDTH, aggr=["std", "softmax"]),
    "reversed": lambda: pyg.FiLMConv(WIDTH, WIDTH, flow="target_to_source"),
}


@pytest.fixture
def arguments():
    return torch.randn(NODES, WIDTH, requires_grad=True), torch.randint(NODES, (2, EDGES))


def passes(text):
    """The lines of the forward and of the backward pass."""
    return [
        part.strip().splitlines()
        for part in re.search(r"(?s)Forward:(.*?)Backward:(.*?)\n\n", text).groups()
    ]


@pytest.mark.parametrize("layer", FUSED_WHOLE)
def test_one_pass_forward_and_nothing_kept_for_an_edge(layer, arguments):
    layer, saved = FUSED_WHOLE[layer](), []
    text = ef.explain(layer, *arguments)
    assert ef.nn.fusion_report(layer) == {"": "fused"}
    assert sum("over the edges" in line for line in passes(text)[0]) == 1
    assert "as written, 0 fused" in text
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        layer(*arguments)
    assert saved
    assert not [shape for shape in saved if EDGES in shape]
    with LargestTensor(EDGES) as largest:
        layer(*arguments).sum().backward()
    assert largest.size == 0


def test_explain_shows_the_passes_the_bytes_and_the_source(arguments):
    layer = pyg.GENConv(WIDTH, WIDTH, learn_t=True, norm="batch")
    state, random_state = (
        {k: v.clone() for k, v in layer.state_dict().items()},
        torch.get_rng_state(),
    )
    text = ef.explain(layer, *arguments)
    forward, backward = passes(text)
    assert "max[32], online softmax[32], online softmax[32]" in forward[0]
    assert sum("over the edges" in line for line in backward) == 1
    assert f"saves {10 * EDGES * WIDTH * 4:,} bytes" in text
    assert "struct Kernel" in text
    torch.testing.assert_close(layer.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_product_with_edge_features_is_split_three_ways(arguments):
    text = ef.explain(pyg.CGConv(WIDTH, 16), *arguments, torch.randn(EDGES, 16))
    products = sorted(line.strip() for line in passes(text)[0] if "product" in line)
    assert products == [
        *["a matrix product on the edges, 16 x 32"] * 2,
        *["a matrix product on the nodes, 32 x 32"] * 4,
    ]


def test_the_report_names_the_line_and_the_operation(arguments):
    class Sorting(nn.Module):
        def forward(self, x, edge_index):
            messages = x[edge_index[0]] * x[edge_index[1]]
            ranked = messages.sort(dim=1).values
            return scatter(ranked * x[edge_index[0]], edge_index[1], dim_size=len(x))

    model = nn.ModuleList([Sorting()])
    assert ef.nn.fusion_report(model) == {"0": "PyG: not converted; call edgefuse.accelerate"}
    assert ef.nn.fusion_report(ef.accelerate(model)) == {"0": "PyG: not called yet"}
    model[0](*arguments)
    line = Sorting.forward.__code__.co_firstlineno + 2
    assert ef.nn.fusion_report(model) == {
        "0": f"fused, except for `sort` at test_what_runs.py:{line}"
    }


@pytest.mark.parametrize(
    "gather",
    [
        lambda x, ids: torch.index_select(x, 0, ids),
        lambda x, ids: torch.index_select(input=x, dim=-2, index=ids.int()),
        lambda x, ids: torch.gather(x, 0, ids[:, None].expand(-1, WIDTH)),
        lambda x, ids: x.gather(0, ids[:, None].repeat(1, WIDTH)),
        lambda x, ids: x[..., ids, :],
        lambda x, ids: x.T[:, ids].T,
        lambda x, ids: x.repeat(1, 2)[ids, WIDTH:],
        lambda x, ids: nn.functional.embedding(ids, x),
    ],
)
def test_spellings_of_a_gather(gather, arguments):
    def layer(x, edge_index):
        return torch.index_add(x, 0, edge_index[1], gather(x, edge_index[0]).tanh())

    with LargestTensor(EDGES) as largest:
        out = ef.accelerate(layer)(*arguments)
    assert largest.size == 0
    torch.testing.assert_close(out, layer(*arguments))


def test_a_small_graph_runs_as_written_unless_fusion_is_asked_for(arguments, monkeypatch):
    monkeypatch.setattr(watch, "FEWEST_EDGES", {"cpu": EDGES + 1})
    layer, (x, edge_index) = ef.accelerate(FUSED_WHOLE["gated"]()), arguments

    def is_fused(*given):
        layer(*given)
        return ef.nn.fusion_report(layer) == {"": "fused"}

    with pytest.warns(UserWarning, match="a graph this small is faster as written"):
        assert not is_fused(x, edge_index)
    assert is_fused(x, edge_index.repeat(1, 2))
    assert "struct Kernel" in ef.explain(layer, x, edge_index)
    with ef.use_backend("cpu"):
        assert is_fused(x, edge_index)
    torch.use_deterministic_algorithms(True)
    try:
        assert is_fused(x, edge_index)
    finally:
        torch.use_deterministic_algorithms(False)

    monkeypatch.setattr(watch, "_MOST_UNFUSED_FEATURES", EDGES * WIDTH * 4)
    assert not is_fused(x, edge_index)
    typed = ef.accelerate(pyg.RGATConv(WIDTH, WIDTH, 3))
    with LargestTensor(EDGES) as largest:
        typed(x, edge_index, edge_index[0] % 3)
    assert largest.size < EDGES * WIDTH * WIDTH


class Stateful(pyg.MessagePassing):
    """No argument of `propagate` has the number of nodes."""

    def forward(self, x, edge_index):
        state = nn.functional.batch_norm(x[edge_index[0]].tanh(), None, None, training=True)
        return self.propagate(edge_index, state=state)

    def message(self, state):
        return state


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("are_many", [False, True])
def test_many_stored_messages_are_summed_without_atomics(
    are_many, is_compiled, arguments, monkeypatch
):
    launches, layer = [], ef.accelerate(Stateful())
    monkeypatch.setattr(steps, "MANY_MESSAGES", {"cpu": EDGES + (not are_many)})
    monkeypatch.setattr(pending, "LISTENERS", [launches.append])
    torch._dynamo.reset()
    results = []
    for each in (torch.compile(layer, backend="aot_eager") if is_compiled else layer, Stateful()):
        out = each(*arguments)
        results.append((out, torch.autograd.grad(out.sin().sum(), arguments[0])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    outputs = [node.op for launch in launches for node, _ in launch.program.outputs]
    assert ("segment_sum" in outputs or "add" in outputs) == are_many


def test_a_choice_of_columns_is_no_gather():
    columns, programs = torch.tensor([3, 1, 2]), []

    def layer(x, edge_index):
        hidden = x[:, columns].tanh()
        return scatter(hidden[edge_index[0]].sin(), edge_index[1], dim_size=len(x))

    for size in (NODES, NODES + 5):
        text = ef.explain(layer, torch.randn(size, WIDTH), torch.randint(size, (2, EDGES)))
        programs.append(text.partition("simplified")[2])
    assert programs[0] == programs[1]


def test_modules_that_scatter_nothing_keep_their_class():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.LEConv(4, 4)

        def forward(self, x, edge_index, batch):
            return pyg.global_mean_pool(self.conv(x, edge_index), batch).softmax(-1)

    assert type(ef.accelerate(Net())) is Net
