"""Repeatability, half precision, ties, non-finite values, dropout and very large inputs."""

import itertools
import math

import pytest
import torch
from support import conformance
from support.conformance import CASES, gradients
from support.graphs import KINDS, Topology, random_edges

import edgefuse as ef
from edgefuse.backends import record_backends

BASE_EDGES = [[0, 2], [1, 1]]


def graph_of(edges, num_nodes, device):
    return ef.Graph.from_edge_index(torch.tensor(edges, device=device), num_nodes)


def star(leaves, device):
    sources = torch.arange(leaves, device=device)
    return ef.Graph.from_edge_index(torch.stack([sources, sources * 0]), (leaves, 1))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN
    yield
    torch.use_deterministic_algorithms(False)


def all_bits(case, graph, inputs):
    outputs = conformance.run(case, graph, inputs)
    return (*outputs, *gradients(outputs, inputs))


@pytest.mark.parametrize("name", CASES)
def test_same_bits_on_every_run_and_every_build_of_the_graph(name, device):
    case = CASES[name]
    num_edges = 100_000 if device == "cuda" else 12_000  # enough for blocks to finish in any order
    topology = Topology(random_edges(900, 900, num_edges, skew=4), 900, 900)
    for dtype in (torch.float32, torch.float64):
        inputs = conformance.make_inputs(case, topology.graph(device), 2, 16, dtype)
        first = all_bits(case, topology.graph(device), inputs)
        for _ in range(3):
            assert all(map(torch.equal, first, all_bits(case, topology.graph(device), inputs)))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "dot", "gat", "gatv2", "additive"])
def test_same_bits_twenty_times_on_a_real_graph(name, device, shared_data):
    import numpy as np

    with np.load(shared_data / "graphs" / "github.npz") as arrays:
        csr = [torch.from_numpy(arrays[key]).to(device) for key in ("indptr", "indices")]
    graph, case = ef.Graph.from_csr(*csr), CASES[name]
    inputs = conformance.make_inputs(case, graph, 1, 8, torch.float32)
    first = all_bits(case, graph, inputs)
    assert all(all(map(torch.equal, first, all_bits(case, graph, inputs))) for _ in range(19))


@pytest.mark.parametrize("name", CASES)
def test_cpu_bits_do_not_depend_on_the_thread_count(name):
    """The other tests may have one thread, so every case is here."""
    topology = Topology(random_edges(900, 900, 12_000, skew=4), 900, 900)
    inputs = conformance.make_inputs(CASES[name], topology.graph("cpu"), 2, 40, torch.float32)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(all_bits(CASES[name], topology.graph("cpu"), inputs))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", CASES)
def test_every_element_is_written(name, device):
    for kind in ("sparse", "added_loops", "no_edges", "no_sources", "no_destinations"):
        conformance.check(CASES[name], device, device, KINDS[kind], 3, 5, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_fp32(dtype, device):
    ones = torch.ones(3000, 4, dtype=dtype, device=device)
    out = ef.aggregate(star(3000, device), ones)
    assert torch.equal(out, torch.full_like(out, 3000))
    assert ef.aggregate(star(3000, device), ones * 1024, "mean").unique().item() == 1024


def test_a_hub_with_millions_of_neighbours(device):
    leaves = 3_000_000
    graph = star(leaves, device)
    x = (torch.arange(leaves, device=device) % 5).float().view(-1, 1, 1).requires_grad_()
    assert ef.aggregate(graph, x).item() == 2 * leaves
    assert torch.autograd.grad(ef.aggregate(graph, x, "max"), x)[0].nonzero()[:, 0].tolist() == [4]
    out = ef.dot_attention(graph, x.new_ones(1, 1, 1), x, x)
    weights = torch.arange(5.0).softmax(0)
    assert out.item() == pytest.approx(float(weights @ torch.arange(5.0)), rel=1e-4)
    assert torch.autograd.grad(out, x)[0].double().sum().item() == pytest.approx(1, rel=1e-3)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    rows = 8_700_000
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    graph = graph_of([[rows - 1], [0]], (rows, 1), "cuda")
    x = torch.zeros(rows, 256, dtype=torch.float16, device="cuda")
    x[-1] = 3
    x.requires_grad_()
    att = torch.ones(4, 64, device="cuda")
    for operation in (
        lambda: ef.aggregate(graph, x),
        lambda: ef.aggregate(graph, x, "max"),
        lambda: ef.gat_attention(graph, x.view(rows, 4, 64), None, att, None),
    ):
        out = operation()
        (grad,) = torch.autograd.grad(out.sum(), x)
        assert out.unique().tolist() == [3]
        assert grad[-1].unique().tolist() == [1]
        assert not grad[:-1].any()


@pytest.mark.parametrize("backend", ["auto", "torch_native"])
@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("copies", [1, 100])
def test_a_tie_sends_the_gradient_to_the_first_edge(copies, reduce, backend, device):
    graph = graph_of([[2, 0, 1] * copies, [0, 0, 0] * copies], 3, device)
    x = torch.tensor([[5.0, 0.0], [5.0, 0.0], [5.0, -0.0]], device=device, requires_grad=True)
    ef.aggregate(graph, x, reduce, backend=backend).sum().backward()
    assert x.grad.tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.parametrize("backend", ["auto", "torch_native"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "mean",
        "max",
        "min",
        "sum_relu",
        "dot",
        "gat",
        "gatv2",
        "additive",
        "edge_dot",
        "edge_softmax_heads",
    ],
)
def test_non_finite_values_spread_as_in_pytorch(name, bad, backend, device):
    case, topology = CASES[name], KINDS["hubs"]
    graph = topology.graph(device)
    for poisoned in case.tensors:
        inputs = conformance.make_inputs(case, graph, 2, 5, torch.float32)
        inputs[poisoned].data[min(17, len(inputs[poisoned]) - 1)].view(-1)[0] = bad
        (got,) = conformance.run(case, graph, inputs, backend)
        (want,) = conformance.run_oracle(
            case, topology.oracle(), conformance.in_fp64(inputs), device, 2
        )
        torch.testing.assert_close(got.cpu(), want.float(), equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("slope", [0.2, 0.0, 1.0, -0.5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gatv2_in_half_precision_keeps_ties_and_infinities(slope, dtype, device):
    case = CASES["gatv2"]._replace(options={"negative_slope": slope})
    topology = KINDS["hubs"]
    inputs = conformance.make_inputs(case, topology.graph(device), 2, 32, dtype)
    for name in ("x_src", "x_dst"):  # many sums are then zero, where the derivative is the slope
        inputs[name].data.round_()
    wide = conformance.in_fp64(inputs)
    got = conformance.gradients(conformance.run(case, topology.graph(device), inputs), inputs)
    want = conformance.run_oracle(case, topology.oracle(), wide, device, 2)
    for ours, exact in zip(got, conformance.gradients(want, wide), strict=True):
        conformance.assert_close(ours, exact, 2 * torch.finfo(dtype).eps, "gradient")

    for poisoned, bad, sign in itertools.product(
        ["x_src", "x_dst"], [math.nan, math.inf, -math.inf], [1, -1]
    ):
        inputs = conformance.make_inputs(case, topology.graph(device), 2, 32, dtype)
        inputs[poisoned].data[17, 0, 0], inputs["att"].data[0, 0] = bad, sign
        (got,) = conformance.run(case, topology.graph(device), inputs)
        wide = conformance.in_fp64(inputs)
        (want,) = conformance.run_oracle(case, topology.oracle(), wide, device, 2)
        torch.testing.assert_close(got.cpu(), want.to(dtype), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk", [2**16, 2**17])
def test_the_argmax_of_halves_in_a_very_long_chunk(chunk):
    winners = torch.tensor([0, 255, 256, 2**15, 2**16 - 1, 2**16, 2**16 + 1, 2**17 - 1]).cuda()
    x = torch.zeros(2**17, 8, dtype=torch.bfloat16, device="cuda")
    x[winners, torch.arange(8)] = 1
    out = ef.aggregate(star(2**17, "cuda")._with_chunks(chunk, chunk), x.requires_grad_(), "max")
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], x)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("first_nan", [0, 15, 16, 40])
def test_the_first_nan_wins_its_column_and_leaves_the_others_alone(first_nan, reduce, device):
    x = torch.randn(50, 56, generator=torch.Generator().manual_seed(0))
    x[[first_nan, 45], 9::23] = math.nan
    x[20, 3], x[21, 3] = math.inf, -math.inf  # their sum is NaN, and neither is
    values, argmax = getattr(x, reduce)(0, keepdim=True)
    x = x.to(device).requires_grad_()
    out = ef.aggregate(star(50, device), x, reduce)
    (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    torch.testing.assert_close(out.cpu(), values, rtol=0, atol=0, equal_nan=True)
    assert argmax[0, 9] == first_nan
    assert torch.equal(grad.cpu(), torch.zeros(50, 56).scatter(0, argmax, 1))


@pytest.mark.parametrize("offset", [1e4, -1e4, 3e12])
def test_large_scores(offset, device):
    graph = graph_of(BASE_EDGES, 3, device)
    key = torch.tensor([offset, 0, offset + 1], device=device).view(3, 1, 1).requires_grad_()
    value = torch.tensor([1.0, 2, 4], device=device).view(3, 1, 1).requires_grad_()
    out = ef.dot_attention(graph, torch.ones_like(key), key, value, scale=0.75)
    grad_key, grad_value = torch.autograd.grad(out.sum(), (key, value))
    last = torch.sigmoid(0.75 * (key[2] - key[0])).item()
    assert out.flatten().tolist() == pytest.approx([0, 1 + 3 * last, 0], rel=1e-5)
    assert grad_value.flatten().tolist() == pytest.approx([1 - last, 0, last], rel=1e-5)
    assert grad_key[2].item() == pytest.approx(0.75 * 3 * last * (1 - last), rel=1e-4)


def test_a_bias_of_minus_infinity_masks_an_edge(device):
    graph = star(200, device)
    x = torch.randn(200, 1, 4, device=device, requires_grad=True)
    bias = torch.full((200, 1), -math.inf, device=device)
    bias[150] = 0
    out = ef.dot_attention(graph, x[:1], x, x, bias=bias)
    torch.testing.assert_close(out[0], x[150])
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


def test_second_derivative_of_a_squared_sum(device):
    x = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
    loss = ef.aggregate(graph_of(BASE_EDGES, 3, device), x).square().sum()
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    assert first.tolist() == [10, 0, 10]
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [4, 0, 4]


def dropout_mask(device, probability, edges=20_000, heads=4):
    """Read off the result: each destination has one edge, of weight and value 1."""
    ids = torch.arange(edges, device=device)
    graph = ef.Graph.from_edge_index(torch.stack([ids, ids]), edges)
    ones = torch.ones(edges, heads, 1, device=device)
    return ef.dot_attention(graph, ones, ones, ones, dropout=probability).squeeze(-1)


def test_dropout_is_unbiased_independent_and_seeded(device):
    torch.manual_seed(0)
    first, second = dropout_mask(device, 0.25), dropout_mask(device, 0.25)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.006)
    # Between heads, between calls, and between an edge and the next.
    series = torch.cat([first[1:], second[1:], first[:-1]], dim=1).T
    assert (series.corrcoef() - torch.eye(12, device=device)).abs().max() < 0.03
    torch.manual_seed(0)
    assert torch.equal(dropout_mask(device, 0.25), first)
    assert not dropout_mask(device, 1.0).any()


@pytest.mark.parametrize("name", ["sum_head_weights", "dot", "gat_extras", "gatv2", "edge_dot"])
def test_autocast_changes_nothing(name, device):
    graph = KINDS["hubs"].graph(device)
    inputs = conformance.make_inputs(CASES[name], graph, 2, 5, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        mixed = all_bits(CASES[name], graph, inputs)
    assert all(map(torch.equal, mixed, all_bits(CASES[name], graph, inputs)))


def test_mixed_dtypes(device):
    graph = KINDS["dense"].graph(device)
    half = torch.randn(9, 2, 8, device=device, dtype=torch.bfloat16)
    att = torch.randn(2, 8, device=device, requires_grad=True)
    out = ef.gatv2_attention(graph, half, half, att)
    assert out.dtype == torch.bfloat16
    assert torch.autograd.grad(out.sum(), att)[0].dtype == torch.float32
    wide = half.float()
    assert torch.equal(
        ef.dot_attention(graph, half, wide, half), ef.dot_attention(graph, wide, wide, wide)
    )
    with record_backends() as ran:
        assert ef.gatv2_attention(graph, half, half, att.double()).dtype == torch.float64
    assert ran == {"torch_native"}
