"""Every operation and option that a unit serves, against plain PyTorch in fp64, on small graphs.

A region may serve more than the call that is timed, so all of its unit is checked. Graphs, values
and the pairing of options with shapes are drawn anew for each candidate.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from edgefuse import ops
from edgefuse.backends import get_backend, use_backend
from edgefuse.graph import Graph
from edgefuse.harness.evolve.evaluation.builds import Builds, arrays_of, same_bits, tolerance_of
from edgefuse.harness.evolve.records import Rejection
from edgefuse.native import Unit
from edgefuse.ops.aggregate import gin_aggregate

Shape = tuple[int, int]  # heads, and the width of each
SHAPES = [(1, 1), (1, 7), (2, 16), (3, 20), (4, 32), (1, 64), (1, 300)]
UNSEEN_SHAPES = [(1, 3), (5, 9), (8, 8), (1, 47), (2, 96), (1, 256), (1, 523)]
# An error below this fraction of the largest value looks like rounding, not like a lost term.
_ROUNDING = 5e-3
# Scores in the hundreds show whether exp overflows. They also magnify every rounding this much.
_LARGE = 50


@dataclass(frozen=True)
class Check:
    op: Callable[..., Any]
    operands: dict[str, str]
    """The axes of each: S(ources), N (destinations), E(dges), H(eads), D, and F for H × D."""
    options: dict[str, Any] = field(default_factory=dict)
    values: str = "normal"  # or "tied", "large" or "non-finite"

    def adding(self, operands: dict[str, str], **options: Any) -> "Check":
        return replace(self, operands=self.operands | operands, options=self.options | options)

    def __str__(self) -> str:
        arguments = [*self.operands, *(f"{key}={value!r}" for key, value in self.options.items())]
        values = f" on {self.values} values" * (self.values != "normal")
        return f"{self.op.__name__}({', '.join(arguments)}){values}"


def gin_sum(graph: Graph, x: Tensor) -> Tensor:
    return gin_aggregate(graph, x, torch.full((1,), 0.25, device=x.device))


# Each score's operation, its operands, and its own per-edge operand.
_ATTENTIONS: dict[str | None, tuple[Callable[..., Any], dict[str, str], dict[str, str]]] = {
    "dot": (
        ops.dot_attention,
        {"query": "NHD", "key": "SHD", "value": "SHD"},
        {"edge_attr": "EHD"},
    ),
    "gatv2": (
        ops.gatv2_attention,
        {"x_src": "SHD", "x_dst": "NHD", "att": "HD"},
        {"edge_attr": "EHD"},
    ),
    "gat": (
        ops.gat_attention,
        {"x_src": "SHD", "x_dst": "NHD", "att_src": "HD", "att_dst": "HD"},
        {"edge_score": "EH"},
    ),
    "additive": (
        ops.additive_attention,
        {"score_src": "SH", "score_dst": "NH", "value": "SHD"},
        {"edge_score": "EH"},
    ),
}


def checks_of(unit: Unit, shapes: list[Shape]) -> list[tuple[Check, Shape]]:
    """The plainest call at every shape, and each other call at one."""
    if unit.family == "attention":
        op, operands, per_edge = _ATTENTIONS[unit.score]
        plain = [Check(op, operands)]
        extras = plain[0].adding({"bias": "EH"}, dropout=0.3, return_weights=True)
        others = [extras, plain[0].adding(per_edge), extras.adding(per_edge)]
        others += [replace(plain[0], values=values) for values in ("large", "non-finite")]
    else:
        plain = [Check(ops.aggregate, {"x": "SF"}, {"reduce": name}) for name in ("sum", "max")]
        others = [
            Check(gin_sum, {"x": "SF"}),
            Check(ops.edge_dot, {"x_src": "SHD", "x_dst": "NHD"}),
        ]
        others += [plain[0].adding({}, reduce="mean"), replace(plain[1], values="tied")]
        for reduce in ("sum", "min", "max"):
            bare = Check(ops.aggregate, {"x": "SHD"}, {"reduce": reduce})
            others += [
                replace(bare, values="non-finite"),
                bare.adding({}, norm="symmetric"),
                bare.adding({"edge_weight": "E"}),
                bare.adding({"edge_weight": "EH", "edge_attr": "EHD"}, activation="relu"),
            ]
    drawn = itertools.cycle(random.sample(shapes, len(shapes)))
    return [*itertools.product(plain, shapes), *zip(others, drawn, strict=False)]


def run_checks(builds: Builds, shapes: list[Shape]) -> None:
    """Raises the first `Rejection`."""
    # Two graphs of each size, to catch a candidate that caches by a graph's size.
    square = [_draw_graph(150, 150, builds.device).with_self_loops() for _ in range(2)]
    graphs = square + [_draw_graph(90, 260, builds.device) for _ in range(2)]
    graphs[1::2] = [graph.optimize() for graph in graphs[1::2]]
    for (check, shape), graph in zip(checks_of(builds.unit, shapes), itertools.cycle(graphs)):
        with use_backend(builds.unit.device, **_draw_settings(builds.unit.device)):
            _run_check(builds, check, shape, square[0] if check.op is gin_sum else graph)
    nothing = torch.zeros(2, 0, dtype=torch.long, device=builds.device)
    check, shape = checks_of(builds.unit, shapes)[1]
    _run_check(builds, check, shape, Graph.from_edge_index(nothing, (3, 5)))


def _draw_settings(backend: str) -> dict[str, Any]:
    """Launch settings that small graphs would never get by default.

    Left out are tiles, which bypass the kernel, and clusters, which only reorder its rows.
    """
    return {
        name: random.choice([value for value in values if value != "clustered"])
        for name, values in get_backend(backend).settings.items()
        if name != "tiles" and random.random() < 0.5
    }


def _draw_graph(num_src: int, num_dst: int, device: torch.device) -> Graph:
    """Rows of every length from none to a hub's, on both sides, with duplicate edges."""
    ends = torch.rand(2, 1100) ** 3 * torch.tensor([[num_src - 5], [num_dst - 5]])
    ends = torch.stack([torch.randperm(num_src)[ends[0].long()], ends[1].long()])
    return Graph.from_edge_index(ends.to(device), (num_src, num_dst))


def _run_check(builds: Builds, check: Check, shape: Shape, graph: Graph) -> None:
    doing = f"{check} at {shape[0]} × {shape[1]} in {builds.unit.name}"
    names = ["the output", *(["the weights"] if "return_weights" in check.options else [])]
    names += [f"the gradient of {name}" for name in check.operands]
    draw = functools.partial(_draw_inputs, check, shape, graph, builds.unit.dtype)
    call = functools.partial(_call, check, graph, builds.unit.dtype, random.getrandbits(32))

    inputs = draw()
    if random.random() < 0.3:  # rows that lie apart, as in a slice of a wider tensor
        inputs = [torch.stack([tensor, tensor], dim=1)[:, 0] for tensor in inputs]
    with builds.candidate_runs(doing):
        earlier = call(inputs)
    # New values at the same addresses, in the same shapes.
    for tensor, values in zip(inputs, draw(), strict=True):
        tensor.copy_(values)
    with use_backend("torch_native"):
        exact = call([tensor.double() for tensor in inputs])
    original = call(inputs)
    read_only = [*inputs, *arrays_of(graph)]
    before = [tensor.clone() for tensor in read_only]

    with builds.candidate_runs(doing):
        with _poisoned_buffers():
            poisoned = call(inputs)
        with _threads(3):
            usual = call(inputs)
    if not same_bits(read_only, before):
        raise Rejection("changed its inputs", f"in {doing}")
    slack = _LARGE if check.values == "large" else 1
    for results in (poisoned, usual):
        for name, got, stale, want, known in zip(
            names, results, earlier, exact, original, strict=False
        ):
            if fault := _fault(got, want, known, slack):
                if same_bits([got], [stale]) and got.nan_to_num().any():
                    raise Rejection("remembered result", f"{name} ignores new inputs, in {doing}")
                raise Rejection(fault.status, f"{name} {fault.reason}, in {doing}")
    if check.values != "non-finite" and not same_bits(poisoned, usual):
        raise Rejection("not repeatable", f"two calls gave different bits, in {doing}")


def _draw_inputs(
    check: Check, shape: Shape, graph: Graph, dtype: torch.dtype | None
) -> list[Tensor]:
    heads, width = shape
    sizes = {"S": graph.num_src, "N": graph.num_dst, "E": graph.num_edges, "H": heads, "D": width}
    inputs = []
    for axes in check.operands.values():
        values = torch.randn([sizes.get(axis, heads * width) for axis in axes])
        if axes == "HD":
            values *= width**-0.5
        elif check.values == "tied":
            values.round_()
        elif check.values == "large":
            values *= _LARGE**0.5 if "key" in check.operands else _LARGE
        elif check.values == "non-finite" and axes.startswith("S"):
            specials = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(4)
            values.view(-1)[torch.randperm(values.numel())[: len(specials)]] = specials
        inputs.append(values.to(graph.device, dtype))
    return inputs


def _call(
    check: Check, graph: Graph, dtype: torch.dtype | None, seed: int, inputs: list[Tensor]
) -> list[Tensor]:
    """The outputs, then the gradients. The seed fixes dropout and the outputs' own gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    if "dropout" in check.options:
        torch.manual_seed(seed)
    out = check.op(graph, **dict(zip(check.operands, leaves, strict=True)), **check.options)
    outputs = list(out) if isinstance(out, tuple) else [out]
    if check.values != "non-finite":
        generator = torch.Generator().manual_seed(seed)
        grads = [torch.randn(o.shape, generator=generator).to(dtype).to(o) for o in outputs]
        outputs += torch.autograd.grad(outputs, leaves, grads)
    return [each.detach() for each in outputs]


def _fault(got: Tensor, exact: Tensor, original: Tensor, slack: float) -> Rejection | None:
    """Attention's gradients magnify rounding, so twice the original's error is allowed on top."""
    tolerance = tolerance_of(got.dtype)
    got, exact, original = (tensor.cpu().double() for tensor in (got, exact, original))
    is_finite = exact.isfinite() & original.isfinite()
    is_same = (got == original) | (got.isnan() & original.isnan())
    if not torch.where(is_finite, got.isfinite(), is_same).all():
        return Rejection("wrong result", "has unwritten values, or mishandles NaN or infinity")
    if not is_finite.any():
        return None
    size, error, known = (
        float(each[is_finite].abs().max()) for each in (exact, got - exact, original - exact)
    )
    if error <= (allowed := slack * (tolerance * max(size, 1) + 2 * known)):
        return None
    return Rejection(
        "low precision" if error < _ROUNDING * size else "wrong result",
        f"is off by {error:.2g} from fp64, where {allowed:.2g} is allowed",
    )


@contextmanager
def _poisoned_buffers() -> Iterator[None]:
    """In this mode PyTorch fills each new tensor with NaN or the largest integer, also in C++."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)
