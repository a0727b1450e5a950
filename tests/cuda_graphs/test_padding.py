"""Whatever a model is made of, padding changes none of its results."""

import os

import pytest
import torch
import torch.nn.functional as F
from support.random_steps import LAYERS, LOSSES, Model, random_model
from support.replays import WIDTH, assert_padding_never_shows, molecules, replayed
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.cuda_graphs.padding import counted_rows

pytestmark = pytest.mark.filterwarnings("ignore:edgefuse.accelerate has fused nothing")
NUM_MODELS = int(os.environ.get("EDGEFUSE_TEST_STEPS", "6"))
PASS_MESSAGES = ["gcn", "sage", "sage max", "gat", "gatv2", "transformer", "gine", "gen"]
PASS_MESSAGES += ["edge conv", "edge mlp", "indexed attention", "with loops"]
PLAIN = [name for name in LAYERS if name not in PASS_MESSAGES]


def batches(device, dtype=torch.float64, first=0):
    """The sixth outgrows the first capacity, and the seventh is far below it."""
    counts = [4, 6, 3, 5, 4, 14, 2, 5]
    return [molecules(first + k, device, count, dtype) for k, count in enumerate(counts)]


def accelerated(model):
    for part in model.layers:
        part.function = ef.accelerate(part.function)
    return ef.accelerate(model)


@pytest.mark.parametrize(("place", "loss"), enumerate(LOSSES))
def test_every_layer_and_every_loss(place, loss, device):
    torch.manual_seed(place)
    model = Model(PLAIN[place :: len(LOSSES)], loss)
    assert_padding_never_shows(model.double(), batches(device), device)


@pytest.mark.parametrize("name", PASS_MESSAGES)
def test_our_kernels(name, device):
    torch.manual_seed(0)
    model = accelerated(Model([name], "squared"))
    runner = assert_padding_never_shows(
        model, batches(device, torch.float32), device, tolerance=1e-4
    )
    assert any(
        call.op.namespace == "edgefuse" for call in runner.padded.traces[0].program.tape.calls
    )


@pytest.mark.parametrize("seed", range(NUM_MODELS))
def test_random_models(seed, device):
    model = random_model(seed).double()
    given = [molecules(100 * seed + k, device) for k in range(10)]
    # A second trace follows if two sizes have been equal by chance.
    assert_padding_never_shows(
        accelerated(model) if seed % 2 else model, given, device, most_runs=8
    )


class FixedNodes(torch.nn.Module):
    """As in a simulation, only the edges change. No node is left over for the padded ones."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).square().mean()


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(WIDTH, WIDTH, aggr="max"),
        lambda: pyg.GATv2Conv(WIDTH, WIDTH),
        lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True),
    ],
    ids=["max", "attention", "generated"],
)
def test_new_edges_between_the_same_nodes(make, is_accelerated, device):
    torch.manual_seed(0)
    model = FixedNodes(ef.accelerate(make()) if is_accelerated else make())
    given = [
        (torch.randn(20, WIDTH).to(device), torch.randint(20, (2, 30 + 7 * k)).to(device))
        for k in range(7)
    ]
    assert_padding_never_shows(model, given, device, tolerance=1e-4)


class Forces(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = accelerated(Model(["edge mlp"], "squared"))

    def forward(self, batch):
        batch.x.requires_grad_()
        (forces,) = torch.autograd.grad(self.energy(batch)[0], batch.x, create_graph=True)
        return F.l1_loss(forces, batch.x.detach().sin()), forces


def test_second_derivatives(device):
    assert_padding_never_shows(Forces().double(), batches(device), device)


def test_ids_that_follow_from_batch_norm_do_not_run_it_twice(device):
    model = Model(["batch norm", "sorted"], "squared").double()
    assert_padding_never_shows(model, batches(device), device)


def test_dropout_draws_anew_and_keeps_its_mean(device):
    step = replayed(lambda x: F.dropout(x, 0.5).mean(), device)
    means = torch.stack([step(torch.ones(4000 + k, device=device)) for k in range(20)])
    assert len(means.unique()) == 20
    assert (means - 1).abs().max() < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_count_is_not_rounded_to_half_precision(dtype, device):
    def step(x):
        return x / len(x), x.mean(), F.mse_loss(x, x * 0.5)

    captured = replayed(step, device)
    for length in range(4091, 4100):
        x = torch.arange(length, device=device).remainder(16).to(dtype)
        torch.testing.assert_close(
            captured(x)[0], step(x)[0], atol=0, rtol=torch.finfo(dtype).eps / 2
        )
        torch.testing.assert_close(captured(x), step(x))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "is_affine"), [(13, True), (128, False)])
def test_the_kernels_that_count_rows(width, is_affine, dtype):
    def loop(wrap, table_dtype):
        torch.manual_seed(0)
        norm = torch.nn.BatchNorm1d(width, affine=is_affine).cuda()
        table = torch.zeros(5, width, device="cuda", dtype=table_dtype, requires_grad=True)

        def step(x, weights, ids):
            out = norm(x.requires_grad_())
            total = ((out + F.embedding(ids, table).to(dtype)) * weights).sum()
            of_table, *rest = torch.autograd.grad(total, [table, x, *norm.parameters()])
            return out, weights.sum(0), of_table.to(dtype), rest

        step = wrap(step)
        given = [torch.randn(2, n, width).cuda().to(dtype) for n in (9, 50, 30, 1500, 2, 1100)]
        found = [step(x + 10, weights, torch.randint(4, (len(x),)).cuda()) for x, weights in given]
        return found, norm.state_dict()

    tolerance = 1e-3 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    found = loop(lambda step: replayed(step, "cuda"), dtype)
    expected = loop(lambda step: step, torch.float32)  # PyTorch would round after every term
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert counted_rows.load(dtype, torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_batches_have_their_padding_zeroed_in_place(dtype):
    def step(x, first):
        return x[:first].T @ x[:first], x.T @ x, x.sum(0), x.amax(0), x

    captured = replayed(step, "cuda")
    for length in (20_000, 20_003, 19_000, 20_001, 18_001, 30_000):
        x = torch.randint(-2, 0, (length, 7), device="cuda").to(dtype)
        torch.testing.assert_close(
            captured(x, length - 900 - length % 7), step(x, length - 900 - length % 7)
        )
    assert len(captured.runner.padded.traces) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_sorted", [False, True])
def test_plans_of_every_size_in_a_replay(is_sorted):
    def step(x, edge_index):
        out = ef.aggregate(ef.Graph.from_edge_index(edge_index, len(x)), x.requires_grad_())
        return out, torch.autograd.grad(out, x, out)

    captured = replayed(step, "cuda")
    for n in (100, 110, 120, 130, 3000, 6000, 15_000):
        x, edge_index = torch.randn(n, 3).cuda(), torch.randint(n, (2, 2 * n + 1)).cuda()
        edge_index = edge_index.sort().values if is_sorted else edge_index
        torch.testing.assert_close(captured(x.clone(), edge_index), step(x, edge_index))
