"""The gradient of min and max where a GPU scatters it, with sums in fixed point."""

import pytest
import torch
from support.conformance import CASES, check
from support.graphs import KINDS, Topology, random_edges

import edgefuse as ef
from edgefuse.backends.fused import settings

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=[10, 0], ids=["in shared memory", "in L2"])
def _scattered(request, monkeypatch):
    monkeypatch.setattr(settings, "scatters_to_argmax", lambda *_: True)
    monkeypatch.setattr(settings, "SHARED_SCATTER_BLOCKS", request.param)


@pytest.mark.sanitizer
def test_shapes_views_and_weights():
    several_tiles = Topology(random_edges(150, 1100, 4000, skew=2), 150, 1101)
    weighted = CASES["max_weights"]._replace(options={"reduce": "max"})
    check(CASES["max"], "cuda", "cuda", several_tiles, 3, 47, torch.float32)
    check(CASES["max"], "cuda", "cuda", several_tiles._replace(reverse=True), 1, 7, torch.bfloat16)
    check(weighted, "cuda", "cuda", KINDS["added_loops"], 2, 16, torch.float16)


def gradient(graph, x, grad):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ef.aggregate(graph, x, "max"), x, grad)[0]


def test_each_sum_is_rounded_once_at_any_scale_and_in_any_order():
    """It takes several strips, and several blocks for a column."""
    count, generator = 60_000, torch.Generator("cuda").manual_seed(0)
    graph = Topology(random_edges(count, count, 10 * count, skew=2), count, count).graph("cuda")
    x, grad = torch.rand(2, count, 400, device="cuda", generator=generator)
    grad = grad * 10 ** torch.empty(count, 1, device="cuda").uniform_(-36, 34, generator=generator)
    first = gradient(graph, x, grad)
    want = gradient(graph, x.double(), grad.double())
    torch.testing.assert_close(first.double(), want, rtol=2**-23, atol=0)
    assert all(torch.equal(first, gradient(graph, x, grad)) for _ in range(5))


def test_infinities_nans_and_subnormals():
    inf, nan, tiny, huge = torch.inf, torch.nan, 2.0**-149, 2.0**127
    terms = [
        (inf, 1),
        (-inf, 1),
        (inf, -inf),
        (nan, 1),
        (tiny, tiny),
        (huge, huge),
        (-3, 3),
        (-3, 1),
    ]
    graph = ef.Graph.from_edge_index(torch.tensor([[0, 0, 1], [0, 1, 2]]).cuda(), (2, 3))
    grad = torch.cat([torch.tensor(terms).T, torch.ones(1, len(terms))]).cuda()
    want = torch.stack([grad[0] + grad[1], grad[2]])
    got = gradient(graph, torch.zeros_like(want), grad)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
