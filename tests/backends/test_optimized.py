"""The paths that only large or optimized graphs take: spans, and edge values by position."""

import itertools

import pytest
import torch
from support import conformance
from support.conformance import CASES, Case, check
from support.graphs import KINDS, communities

import edgefuse as ef
from edgefuse.backends import get_backend
from edgefuse.backends.arguments import Messages
from edgefuse.backends.fused import settings
from edgefuse.backends.fused.plans import schedule_for

gpu = pytest.mark.gpu
CLUSTERED = communities(512, 32, 10)._replace(loops=True, chunks=(8, 8), optimized=True)


@pytest.fixture
def _small_graphs_count_as_large(monkeypatch):
    monkeypatch.setattr("edgefuse.graph.graph.FEWEST_EDGES", 0)
    monkeypatch.setattr(settings, "maps_positions", lambda _: True)


@gpu
@pytest.mark.usefixtures("_small_graphs_count_as_large")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_case_on_an_optimized_graph(case):
    graph = CLUSTERED.graph("cuda")
    assert (
        schedule_for(get_backend("cuda"), graph, "sum", torch.empty(0, 8).cuda()).spans is not None
    )
    for shape, dtype in [
        ((4, 32), torch.bfloat16),
        ((1, 100), torch.bfloat16),
        ((3, 5), torch.float32),
    ]:
        check(case, "cuda", "cuda", CLUSTERED, *shape, dtype)
    with ef.use_backend("cuda", strip_bytes=128):
        for shape in [(3, 16), (2, 300), (1, 22)]:
            check(
                case, "cuda", "cuda", KINDS["hubs"]._replace(optimized=True), *shape, torch.float32
            )


@gpu
@pytest.mark.sanitizer
@pytest.mark.usefixtures("_small_graphs_count_as_large")
@pytest.mark.parametrize("name", ["sum_matrix", "max", "gatv2"])
def test_spans_with_several_rounds(name, monkeypatch):
    monkeypatch.setattr(settings, "sm_count", lambda _: 2)
    with ef.use_backend("cuda", schedule="clustered"):
        check(CASES[name], "cuda", "cuda", CLUSTERED, 4, 32, torch.float32)


@gpu
@pytest.mark.parametrize("name", ["sum_matrix", "max", "dot", "gat", "gatv2"])
def test_a_large_graph_repeats_its_bits_and_never_waits(name):
    topology, case = communities(2**15, 256, 20)._replace(chunks=(8, 8)), CASES[name]
    graph, again = (topology.graph("cuda").optimize() for _ in range(2))
    assert graph._locality().ranks is not None
    inputs = conformance.make_inputs(case, graph, 4, 32, torch.float32)

    def step(graph, backend):
        (out,) = conformance.run(case, graph, inputs, backend)
        return out, *torch.autograd.grad(out, list(inputs.values()), out.detach())

    want, first = step(graph, "torch_native"), step(graph, "cuda")
    for got, expected in zip(first, want, strict=True):
        conformance.assert_close(got, expected.cpu(), 1e-4, name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [step(again, "cuda") for _ in range(30)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(all(map(torch.equal, first, repeat)) for repeat in repeats)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", conformance.COMPLETE["cuda"])
def test_the_quick_extremes_pick_the_argmax_of_the_full_rule(reduce, weighted, dtype):
    topology = KINDS["hubs"]._replace(chunks=(8, 8))
    values = torch.tensor([0, -0.0, 1, 1, -2, 3, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    draws = torch.rand(30, 64, generator=torch.Generator().manual_seed(0))
    x = values[(draws * torch.arange(64).div(7).clamp(1, 9)).long()]  # more kinds in later columns
    weight = torch.arange(420.0) % 4 - 1  # a zero turns an infinity into NaN

    def reduced(device):
        messages = Messages(x.to(device), weight.to(device) if weighted else None)
        return get_backend(device).aggregate(topology.graph(device), messages, reduce)

    want, got = reduced("cpu"), reduced("cuda")
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


@gpu
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_gathered_gradient_of_a_weighted_max(kind):
    case = CASES["max_weights"]._replace(options={"reduce": "max"})
    check(case, "cuda", "cuda", KINDS[kind], 2, 20, torch.float32)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("options", [{"norm": "symmetric"}, {}], ids=["scales", "weights"])
def test_sums_with_one_factor(options):
    case = Case("aggregate", {"x": "SD"} | ({} if options else {"edge_weight": "E"}), options)
    for kind, width in itertools.product(["hubs", "sparse"], [16, 64, 300]):
        for dtype in (torch.float32, torch.bfloat16):
            check(case, "cuda", "cuda", KINDS[kind], 1, width, dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ["hubs", "sparse"])  # merged rows, and empty ones
@pytest.mark.parametrize("shape", [(4, 32), (1, 4), (2, 300), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gat_with_one_tensor_at_both_ends(kind, shape, dtype, device):
    graph = KINDS[kind]._replace(chunks=(8, 8)).graph(device)
    inputs = conformance.make_inputs(CASES["gat"], graph, *shape, dtype)
    x, vectors = inputs["x_src"], (inputs["att_src"], inputs["att_dst"])

    def gradients(x_dst):
        out = ef.gat_attention(graph, x, x_dst, *vectors, backend=device)
        return torch.autograd.grad(out, (x, *vectors), out.detach().cos())

    torch.testing.assert_close(gradients(x), gradients(x.clone()), rtol=0, atol=0)
    # The same memory is not the same tensor.
    assert torch.equal(gradients(x.detach())[0], gradients(x.detach().clone())[0])
