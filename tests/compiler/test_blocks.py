"""Products on edges run over blocks: with the same results, and in memory that is bounded."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.largest_tensor import LargestTensor
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.nn.models.schnet import InteractionBlock
from torch_geometric.utils import scatter, softmax

import edgefuse as ef
from edgefuse.compiler.codegen import blocks

pytestmark = [pytest.mark.usefixtures("small_blocks"), pytest.mark.slow]
NODES, EDGES, WIDTH = 11, 400, 24


def mlp(first, last=WIDTH):
    return nn.Sequential(nn.Linear(first, WIDTH), nn.SiLU(), nn.Linear(WIDTH, last))


class Filter(nn.Module):
    """SchNet: the products begin before any gather."""

    def __init__(self):
        super().__init__()
        self.block = InteractionBlock(WIDTH, 20, WIDTH, cutoff=5.0)

    def forward(self, x, edge_index, pos):
        length = (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=1)
        basis = torch.exp(-((length[:, None] - torch.linspace(0, 3, 20).to(x.dtype)) ** 2))
        return self.block(x, edge_index, length, basis)


class Equivariant(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.push = mlp(2 * WIDTH + 1), mlp(WIDTH, 1)

    def forward(self, x, edge_index, pos):
        src, dst = edge_index
        offset = pos[dst] - pos[src]
        messages = self.message(torch.cat([x[dst], x[src], offset.square().sum(1, True)], 1)).tanh()
        moved = pos + scatter(offset * self.push(messages), dst, dim_size=len(x), reduce="mean")
        return scatter(messages, dst, dim_size=len(x)) + moved.sum(1, True)


class Attending(nn.Module):
    """A maximum, and a softmax of scores that follow products, need several sweeps."""

    def __init__(self):
        super().__init__()
        self.message = mlp(2 * WIDTH)

    def forward(self, x, edge_index, pos):
        src, dst = edge_index
        messages = self.message(torch.cat([x[dst], x[src]], 1)).relu()
        weights = softmax(messages.mean(1, keepdim=True), dst, num_nodes=len(x))
        largest = scatter(messages, src, dim_size=len(x), reduce="max")
        return scatter(weights * messages, dst, dim_size=len(x)) + largest


class OwnMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.NNConv(WIDTH, 200, mlp(3, WIDTH * 200))
        self.register_buffer("features", torch.randn(EDGES, 3))

    def forward(self, x, edge_index, pos):
        return self.conv(x, edge_index, self.features) * pos[:, :1]


class ByType(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x, edge_index, pos):
        src, dst = edge_index
        messages = torch.einsum("ei,eoi->eo", x[src], self.weight[(src + dst) % 3]).tanh()
        return scatter(messages * pos[src, :1], dst, dim_size=len(x))


def inputs(dtype=torch.float64):
    src = torch.randint(NODES - 1, (EDGES,))
    edge_index = torch.stack([src, (src + torch.randint(1, 5, (EDGES,))) % (NODES - 1)])
    return torch.randn(NODES, WIDTH, dtype=dtype), edge_index, torch.randn(NODES, 3, dtype=dtype)


def trained_on_forces(layer, x, edge_index, pos):
    pos = pos.clone().requires_grad_()
    energy = layer(x, edge_index, pos).sin().sum()
    (forces,) = torch.autograd.grad(energy, pos, create_graph=True, materialize_grads=True)
    loss = energy + forces.square().sum()
    return energy, forces, torch.autograd.grad(loss, list(layer.parameters()))


@pytest.mark.parametrize("kind", [Filter, Equivariant, Attending, OwnMatrices, ByType])
def test_forces_train_and_no_wide_value_is_stored_for_every_edge(kind, monkeypatch):
    width = WIDTH * 200 if kind is OwnMatrices else WIDTH
    monkeypatch.setitem(blocks.BLOCK_FEATURES, "cpu", 64 * width)
    theirs, arguments, saved = kind().double(), inputs(), []
    ours = ef.accelerate(copy.deepcopy(theirs))
    assert_close(trained_on_forces(ours, *arguments), trained_on_forces(theirs, *arguments))
    assert set(ef.nn.fusion_report(ours).values()) == {"fused"}

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = ours(*arguments)
    assert all(each.numel() < EDGES * WIDTH for each in saved if EDGES in each.shape)
    with LargestTensor(EDGES, sees_kernels=True) as largest:
        out.sum().backward()
    assert largest.size < EDGES * WIDTH


@pytest.mark.parametrize("kind", [Filter, Equivariant, ByType])
@pytest.mark.usefixtures("no_kernels")
def test_autocast_errs_at_most_twice_as_much_as_pytorch(kind):
    theirs, arguments = kind(), inputs(torch.float32)

    def run(layer, *arguments):
        out = layer(*arguments)
        gradients = torch.autograd.grad(out.square().mean(), list(layer.parameters()))
        return out, torch.cat([each.flatten() for each in gradients])

    x, edge_index, pos = arguments
    exact = run(copy.deepcopy(theirs).double(), x.double(), edge_index, pos.double())
    with torch.autocast("cpu", torch.bfloat16):
        plain, fused = run(theirs, *arguments), run(ef.accelerate(theirs), *arguments)
    for ours, other, right in zip(fused, plain, exact, strict=True):
        assert ours.dtype == other.dtype
        assert (ours - right).norm() <= 2 * (other - right).norm()


def test_the_same_bits_on_every_run_and_under_torch_compile():
    layer, arguments = ef.accelerate(Equivariant()), inputs(torch.float32)

    def run(call):
        out = call(*arguments)
        return out, torch.autograd.grad(out.sum(), list(layer.parameters()))

    assert "for each block of edges" in ef.explain(layer, *arguments)
    assert_close(run(layer), run(layer), rtol=0, atol=0)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(run(compiled), run(layer), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("spread", "width", "size"),
    [(20, 8, 128), (2000, 8, 8192), (2000, 512, 128)],
    ids=["local", "scattered", "wide_edges"],
)
def test_a_gpus_blocks_grow_only_where_they_would_mostly_copy_rows(spread, width, size):
    dst = torch.arange(2000).repeat_interleave(30)
    graph = ef.Graph.from_edge_index(
        torch.stack([(dst + torch.randint_like(dst, spread)) % 2000, dst]), 2000
    )
    assert blocks._grown([graph, graph.reversed()], blocks.Blocking((0,), width, 8), 128) == size


def test_a_dropout_mask_does_not_depend_on_the_blocks(monkeypatch):
    (x, (src, dst), _), network, results = inputs(), mlp(WIDTH).double(), []

    @ef.accelerate
    def layer(x):
        return scatter(network(F.dropout(x[src] * x[dst])).tanh(), dst, dim_size=NODES)

    for fewest in (0, EDGES):
        monkeypatch.setattr(blocks, "_FEWEST_BLOCKS", fewest)
        torch.manual_seed(1)
        out = layer(x.requires_grad_())
        results.append((out, torch.autograd.grad(out.sum(), [x, *network.parameters()])))
    assert_close(*results)


@pytest.mark.usefixtures("no_kernels")
def test_the_blocks_follow_ids_that_are_edited():
    theirs, (x, edge_index, pos) = ByType().double(), inputs()
    ours = ef.accelerate(copy.deepcopy(theirs))
    for _ in range(2):
        assert_close(ours(x, edge_index, pos), theirs(x, edge_index, pos))
        edge_index.numpy()[1] = edge_index.numpy()[1, ::-1].copy()


@pytest.mark.usefixtures("no_kernels")
def test_a_new_state_of_the_edges_is_computed_once():
    (x, (src, dst), _), on_edges, on_nodes = inputs(), mlp(2 * WIDTH).double(), mlp(WIDTH).double()

    def layer(x, state):
        state = state + on_edges(torch.cat([state, x[src] * x[dst]], 1))
        return on_nodes(scatter(state, dst, dim_size=NODES)), state

    state = torch.randn(EDGES, WIDTH, dtype=x.dtype)
    assert_close(ef.accelerate(layer)(x, state), layer(x, state))
    with torch.no_grad():
        assert ef.explain(layer, x, state).count("a matrix product on the edges") == 2


@pytest.mark.usefixtures("no_kernels")
def test_an_encoder_of_edges_that_meets_no_gather():
    (_, edge_index, _), encoder = inputs(), mlp(3).double()

    def layer(edge_index, features):
        hidden = encoder[0](features)
        out = F.batch_norm(encoder[2](hidden.tanh()), None, None, training=True)
        return out, torch.autograd.grad(out.sin().sum(), [hidden, *encoder.parameters()])

    features = torch.randn(EDGES, 3, dtype=torch.float64)
    with pytest.warns(UserWarning, match="fused nothing"):
        assert_close(ef.accelerate(layer)(edge_index, features), layer(edge_index, features))


@pytest.mark.usefixtures("no_kernels")
def test_our_own_layers_within_a_fused_module_take_what_is_put_off():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(3, 20)
            self.convs = nn.ModuleList([pyg.GINEConv(mlp(WIDTH), edge_dim=20)])
            for kind in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv):
                self.convs.append(kind(WIDTH, WIDTH, edge_dim=3))

        def forward(self, x, edge_index, pos):
            features = pos.detach().repeat(40, 1)[:EDGES]
            x = self.convs[0](x, edge_index, self.encoder(features))
            for conv in self.convs[1:]:
                x = conv(x, edge_index, features) * pos[:, :1]
                x = scatter(x[edge_index[0]].tanh(), edge_index[1], 0, NODES, "mean")
            return x

    theirs, arguments = Net().double(), inputs()
    ours = ef.accelerate(copy.deepcopy(theirs))
    assert_close(trained_on_forces(ours, *arguments), trained_on_forces(theirs, *arguments))
    arguments, results = inputs(torch.float32), []
    for layer in (ours.float(), theirs.float()):
        out = layer(*arguments)
        results.append((out, torch.autograd.grad(out.mean(), list(layer.parameters()))))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert all(each.startswith("fused") for each in ef.nn.fusion_report(ours).values())
