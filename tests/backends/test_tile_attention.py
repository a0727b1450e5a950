"""Half-precision dot attention on tensor cores in the `cuda` backend."""

import pytest
import torch
from support import conformance
from support.conformance import CASES, check
from support.graphs import KINDS, WINDOWED, communities

import edgefuse as ef

pytestmark = pytest.mark.gpu
DOT, HALVES = CASES["dot"], [torch.bfloat16, torch.float16]


def step(graph, inputs, tiles, grad_scale=1.0):
    with ef.use_backend("cuda", tiles=tiles):
        (out,) = conformance.run(DOT, graph, inputs)
    (grad,) = conformance.projection([out])
    return out, *torch.autograd.grad(out, list(inputs.values()), grad * grad_scale)


@pytest.mark.parametrize("kind", KINDS | WINDOWED)
@pytest.mark.parametrize("dtype", HALVES)
def test_results_and_gradients(kind, dtype):
    with ef.use_backend("cuda", tiles=True):
        for shape in [(1, 1), (4, 32), (3, 47), (2, 128), (1, 130)]:
            check(DOT, "cuda", "cuda", (KINDS | WINDOWED)[kind], *shape, dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("reverse", [False, True])
def test_split_windows_and_rows_with_gaps(reverse):
    def with_gaps(x):
        return torch.cat([x, x], 1)[:, : x.size(1)]

    topology = WINDOWED["split_windows"]._replace(reverse=reverse)
    with ef.use_backend("cuda", tiles=True):
        for shape in [(2, 24), (1, 72)]:
            check(DOT, "cuda", "cuda", topology, *shape, torch.bfloat16, arrange=with_gaps)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.op == DOT.op])
def test_every_option_keeps_its_meaning(name):
    with ef.use_backend("cuda", tiles=True):
        check(CASES[name], "cuda", "cuda", KINDS["hubs"], 2, 32, torch.bfloat16)


@pytest.mark.parametrize("grad_scale", [2.0**-10, 1.0, 2.0**10])
@pytest.mark.parametrize("dtype", HALVES)
def test_auto_takes_them_on_a_dense_graph_and_is_as_exact_as_gathers(dtype, grad_scale):
    graph = communities(2**13, 128, 60).graph("cuda").optimize()
    inputs = conformance.make_inputs(DOT, graph, 2, 32, dtype)
    wide = {name: x.detach().float().requires_grad_() for name, x in inputs.items()}
    tiled, again, gathered, exact = (
        step(graph, given, tiles, grad_scale)
        for given, tiles in [(inputs, "auto"), (inputs, True), (inputs, False), (wide, False)]
    )
    for ours, repeated, theirs, want in zip(tiled, again, gathered, exact, strict=True):
        assert torch.equal(ours, repeated)
        assert not torch.equal(ours, theirs)
        assert (ours - want).norm() <= 1.05 * (theirs - want).norm()


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", DOT.tensors)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_follows_the_edges_alone(name, value):
    graph = KINDS["sparse"].graph("cuda")
    inputs = conformance.make_inputs(DOT, graph, 2, 5, torch.float16)
    with torch.no_grad():
        inputs[name][graph.endpoints()[name == "query"][0]] = value
    want = step(graph, inputs, False)
    assert 0 < want[0].isfinite().float().mean() < 1
    torch.testing.assert_close(step(graph, inputs, True), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_are_gathered(sign):
    graph = WINDOWED["split_windows"].graph("cuda")
    inputs = conformance.make_inputs(DOT, graph, 2, 32, torch.bfloat16)
    with torch.no_grad():
        inputs["query"][:, :, 0], inputs["key"][:, :, 0] = 200 * sign, 200
    want = step(graph, inputs, False)
    torch.testing.assert_close(step(graph, inputs, True), want, rtol=0, atol=0)


def test_a_replay_goes_back_to_the_tiles_after_a_nan():
    graph = WINDOWED["split_windows"].graph("cuda")
    inputs = conformance.make_inputs(DOT, graph, 2, 32, torch.bfloat16)
    query, key, value = (x.detach() for x in inputs.values())
    sound = value.clone()
    with ef.use_backend("cuda", tiles=True):
        want = ef.dot_attention(graph, query, key, value)
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            out = ef.dot_attention(graph, query, key, value)
    value[graph.endpoints()[0].max()] = torch.nan
    recording.replay()
    assert 0 < out[:, 0, 0].isnan().sum() < 10
    value.copy_(sound)
    recording.replay()
    assert torch.equal(out, want)
