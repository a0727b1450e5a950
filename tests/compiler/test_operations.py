"""Each operation that fuses, in generated kernels, against PyTorch: at kinks and extremes too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric.utils import scatter, softmax

import edgefuse as ef

pytestmark = pytest.mark.slow
SPECIAL = [
    0.0,
    1e-40,
    1e-20,
    1e-4,
    0.5,
    1,
    2,
    3,
    6,
    19.5,
    21,
    87,
    88.6,
    89,
    104,
    1e30,
    math.inf,
    math.nan,
]
ELEMENTWISE = {
    **{
        name: getattr(torch, name)
        for name in ("exp", "expm1", "log", "log1p", "log2", "log10", "exp2")
    },
    **{
        name: getattr(torch, name)
        for name in ("sqrt", "rsqrt", "reciprocal", "square", "abs", "sign")
    },
    **{
        name: getattr(torch, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh")
    },
    **{name: getattr(torch, name) for name in ("cosh", "tanh", "sigmoid", "erf", "floor", "ceil")},
    **{
        name: getattr(F, name)
        for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "silu")
    },
    **{name: getattr(F, name) for name in ("softplus", "mish", "gelu", "logsigmoid", "softsign")},
    **{name: getattr(F, name) for name in ("hardtanh", "hardsigmoid", "hardswish", "tanhshrink")},
    **{name: getattr(F, name) for name in ("hardshrink", "softshrink")},
    **{name: getattr(torch, name) for name in ("asinh", "acosh", "atanh", "sinc")},
    **{name: getattr(torch, name) for name in ("round", "trunc", "frac")},
    "round_halves": lambda x: (x * 0.5).round(),
    "logaddexp": lambda x: torch.logaddexp(x, -x) + torch.logaddexp(x, x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min": lambda x: x.clamp(min=0),
    "maximum": lambda x: torch.maximum(x, -x),
    "minimum": lambda x: torch.minimum(x, x.new_ones(())),
    "pow": lambda x: x**1.5,
    "rpow": lambda x: 2**x,
    "cube": lambda x: x**3,
    "nan_to_num": lambda x: x.nan_to_num(),
    "threshold": lambda x: F.threshold(x, 0.5, 2.0),
    "logic": lambda x: torch.where((x > 0) & ~(x >= 3) | x.isnan(), x, 7.0),
    "half": lambda x: x.half().float(),
    "bfloat16": lambda x: x.bfloat16().float(),
}


def on_edges(function, table, ids):
    fused = ef.accelerate(lambda x: function(x[ids] * 1))
    result = fused(table)
    assert ef.nn.fusion_report(fused) == {"": "fused"}
    return result


def everything(x):
    return torch.stack([function(x) for function in ELEMENTWISE.values()], dim=1)


def by_name(stacked):
    return dict(zip(ELEMENTWISE, stacked.unbind(1), strict=True))


def test_elementwise_values():
    x = torch.cat([torch.tensor(SPECIAL), torch.randn(2030).exp() * torch.rand(2030) * 3])
    x = torch.cat([x, -x]).view(-1, 16)
    ids = torch.arange(len(x))
    actual, expected = by_name(on_edges(everything, x, ids)), by_name(everything(x))
    expected["gelu"] = F.gelu(x.double()).float()  # the vectorised one makes infinity a NaN
    assert_close(actual, expected, rtol=2e-6, atol=1e-6, equal_nan=True)
    for name in ("exp", "expm1", "log1p", "tanh", "sigmoid", "erf", "half", "bfloat16"):
        assert_close(actual[name], expected[name], rtol=1e-6, atol=1e-37, equal_nan=True)


def test_elementwise_gradients():
    x = torch.tensor([0, 0.25, 0.5, 1, 2, 3, 6, 25], dtype=torch.float64)
    x = torch.cat([x, -x]).expand(2, len(ELEMENTWISE), -1).clone().requires_grad_()

    def each_on_its_own(x):
        return torch.stack([f(x[:, k]).double() for k, f in enumerate(ELEMENTWISE.values())], dim=1)

    outputs = on_edges(each_on_its_own, x, torch.arange(2)), each_on_its_own(x)
    actual, expected = (by_name(torch.autograd.grad(out.sum(), x)[0]) for out in outputs)
    assert_close(actual, expected, equal_nan=True)


OVER_FEATURES = {
    "normalize": lambda x: F.normalize(x, dim=-1),
    "norms": lambda x: x.norm(dim=1) + x.norm(p=1, dim=1) + x.norm(p=math.inf, dim=1),
    "statistics": lambda x: x.var(-1) + x.std(-1, correction=0) + x.amin(-1),
    "rms_norm": lambda x: F.rms_norm(x, [6], eps=0.1),
    "cosine": lambda x: F.cosine_similarity(x[:, 0], x[:, 1] + 1),
    "slices": lambda x: torch.cat([x[..., ::2], x[..., 1:2].repeat(1, 1, 2), *x.chunk(2, -1)], -1),
    "matrices": lambda x: x @ x.transpose(1, 2),
    "einsum": lambda x: torch.einsum("ehc,ehc->eh", x, x.flip(-1)),
    "batch_norm": lambda x: F.batch_norm(x, x.new_tensor([1, 2, 3, 4]), x.new_tensor([2, 3, 4, 5])),
    "max": lambda x: x.relu().max(-1).values + x.min(dim=-1)[0] * x.floor().max(-1)[1].to(x),
    "cross": lambda x: torch.cross(x[..., :3], x[:, :1, 3:].expand(-1, 4, -1), dim=-1),
    "merged": lambda x: torch.stack([x, -x]).transpose(1, 2).sin().sum(0).permute(1, 2, 0),
    "by_head": lambda x: torch.einsum(
        "ehc,hcd->ehd", x, torch.arange(48).view(4, 6, 2).to(x.dtype)
    ),
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.1, 0.2, 0.3, 0.4])),
    "high_norms": lambda x: x.norm(p=3, dim=1) + x.relu().norm(p=2.5, dim=1),
    "distance": lambda x: F.pairwise_distance(x, x.flip(1)) + F.pairwise_distance(x, -x, p=1),
    "prod": lambda x: x.prod(1) + x.relu().prod(-1, keepdim=True).sum(1),
    "logsumexp": lambda x: (x * 400).logsumexp((1, 2)) + x.logsumexp(1).sum(1),
    "group_norm": lambda x: F.group_norm(x, 2, x.new_tensor([1, 2, 3, 4]), x.new_tensor([4] * 4)),
    "group_norm_flat": lambda x: F.group_norm(x.flatten(1), 3),
    "glu": lambda x: F.glu(F.glu(x), 1),
    "roll": lambda x: x.roll(2, -1) * x.roll((1, -7), (1, 2)),
    "pad": lambda x: F.pad(x, (2, -1), value=0.5).sum(1, True) * F.pad(x, (0, 1, 1, 0)),
    "crop": lambda x: F.pad(x, (-1, -2)) * F.pad(x, (0, 0))[..., :3],
    "baddbmm": lambda x: torch.baddbmm(x[..., :1], x, x.transpose(1, 2), beta=0.5, alpha=2),
}


@pytest.mark.parametrize("name", OVER_FEATURES)
def test_operations_over_features(name):
    x, ids = torch.randn(5, 4, 6, dtype=torch.float64), torch.randint(5, (30,))
    x[0] = 0
    outputs = on_edges(OVER_FEATURES[name], x.requires_grad_(), ids), OVER_FEATURES[name](x[ids])
    assert_close(*[(out, torch.autograd.grad(out.sin().sum(), x)) for out in outputs])


ACROSS_EDGES = {
    "roll": lambda x: x.roll(2, 0),
    "flat_roll": lambda x: x.roll(24),
    "pad": lambda x: F.pad(x, (0, 0, 0, 0, 2, -2)),
    "glu": lambda x: F.glu(x, 0),
    "prod": lambda x: x.prod(0),
    "logsumexp": lambda x: x.logsumexp((0, 1)),
    "group_norm": lambda x: F.group_norm(x.permute(1, 2, 0), 2),
}


@pytest.mark.filterwarnings("ignore:.*fused nothing")
@pytest.mark.parametrize("name", ACROSS_EDGES)
def test_the_same_operations_across_edges_are_not_taken_for_row_wise(name):
    x, ids, function = torch.randn(5, 4, 6), torch.randint(5, (30,)), ACROSS_EDGES[name]
    assert_close(ef.accelerate(lambda: function(x[ids] * 1))(), function(x[ids]))


def test_logsumexp_of_what_is_not_finite():
    x = torch.cartesian_prod(*[torch.tensor([-math.inf, 1, math.inf, math.nan])] * 2)
    for function in (lambda x: x.logsumexp(1), lambda x: torch.logaddexp(*x.unbind(1))):
        assert_close(on_edges(function, x, torch.arange(len(x))), function(x), equal_nan=True)


def periodic_forces(positions, src, dst):
    """Each pair pushes its two ends apart, at their nearest images in a box."""
    offset = positions[dst] - positions[src]
    offset = offset - 3 * (offset / 3).round()
    force = offset * offset.norm(dim=1, keepdim=True).sinc()
    return torch.zeros_like(positions).index_add_(0, dst, force).index_add_(0, src, force, alpha=-1)


def test_forces_in_a_periodic_box_and_their_second_derivatives():
    # On a lattice, many offsets are exactly half the box.
    positions = torch.cartesian_prod(*[torch.arange(6, dtype=torch.float64) / 2] * 2)
    src = torch.randint(36, (200,))
    dst = (src + torch.randint(1, 36, (200,))) % 36
    fused, results = ef.accelerate(periodic_forces), []
    for function in (fused, periodic_forces):
        out = function(positions.requires_grad_(), src, dst)
        (first,) = torch.autograd.grad(out.sin().sum(), positions, create_graph=True)
        results.append((out, first, torch.autograd.grad(first.sin().sum(), positions)))
    assert_close(*results)
    assert ef.nn.fusion_report(fused) == {"": "fused"}


def hub_graph():
    edge_index = torch.randint(39, (2, 3000))
    edge_index[1, :2000] = 3
    edge_index[0, 1000:] = 5
    return edge_index[:, torch.randperm(3000)]


def reductions(x, edge_index):
    src, dst = edge_index
    messages = (x[src] * x[dst]).relu()  # so with many ties
    parts = [scatter(messages, dst, dim_size=40, reduce=how) for how in ("mean", "min", "max")]
    parts.append(scatter(softmax(x[src] * 30, dst, num_nodes=40) * messages, dst, dim_size=40))
    return torch.cat(parts, dim=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_reductions_on_hubs_with_ties_and_an_empty_row(dtype):
    x, edge_index = (torch.randn(40, 7) * 2).round().div(2), hub_graph()
    results = []
    for function, kind in [(ef.accelerate(reductions), dtype), (reductions, torch.float64)]:
        leaf = x.to(kind).requires_grad_()
        out = function(leaf, edge_index)
        assert out.dtype == kind
        results.append([each.double() for each in (out, *torch.autograd.grad(out.sum(), leaf))])
    eps = max(torch.finfo(dtype).eps, 2e-5)
    assert_close(*results, rtol=eps, atol=10 * eps)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_reductions_pass_on_what_is_not_finite(special):
    x, edge_index = torch.randn(40, 7), hub_graph()
    x[7, :3] = x[5, 2:5] = x[:, 6] = special
    actual, expected = ef.accelerate(reductions)(x, edge_index), reductions(x.double(), edge_index)
    assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_the_same_bits_with_any_number_of_threads():
    x, scale, edge_index = (
        torch.randn(40, 7, requires_grad=True),
        torch.randn(7, requires_grad=True),
        hub_graph(),
    )
    fused = ef.accelerate(
        lambda: scatter((x[edge_index[0]] * scale).tanh(), edge_index[1], dim_size=40)
    )
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append((out := fused(), torch.autograd.grad(out.sin().sum(), [x, scale])))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_dropout_draws_for_each_edge_and_both_passes_see_one_mask():
    x, src, dst = (
        torch.ones(50, 32, requires_grad=True),
        torch.randint(50, (4000,)),
        torch.randint(50, (4000,)),
    )

    @ef.accelerate
    def layer():
        kept = F.dropout(x[src], 0.25)
        return scatter(kept, dst, dim_size=50).cumsum(0), kept

    (sums, kept), (_, again) = layer(), layer()
    assert_close(kept.unique(), torch.tensor([0, 4 / 3]))
    assert abs((kept == 0).float().mean() - 0.25) < 0.01
    assert abs((kept != again).float().mean() - 2 * 0.25 * 0.75) < 0.01
    assert len(kept[src == 0].unique(dim=0)) > 50
    assert_close(sums, scatter(kept, dst, dim_size=50).cumsum(0))
    (grad,) = torch.autograd.grad(sums[-1].sum(), x)
    assert_close(grad, scatter(kept, src, dim_size=50), rtol=1e-5, atol=1e-4)
