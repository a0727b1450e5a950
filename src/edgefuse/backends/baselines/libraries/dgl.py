"""DGL's generalised SpMM, SDDMM and edge softmax, composed as its own layers compose them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from edgefuse.backends.arguments import Attention
from edgefuse.backends.base import Call, Scope
from edgefuse.backends.baselines.libraries.operators import (
    OperatorBackend,
    only_visible,
    run_as_is,
    visible_edges,
)
from edgefuse.backends.formulas import in_degrees, spread
from edgefuse.backends.torch_native import TorchNativeBackend
from edgefuse.graph import Graph
from edgefuse.library_imports import import_dgl
from edgefuse.native.kernels import SCORES

_ATTENTION_OPTIONS = ("bias", "edge_score", "dropout", "return_weights")


class DglBackend(OperatorBackend):
    name = "dgl"
    description = "DGL's SpMM, SDDMM and edge softmax"
    scope = Scope(
        {
            "aggregate": ("sum", "min", "max", "edge_weight", "norm"),
            "edge_dot": (),
            "edge_softmax": (),
            **dict.fromkeys(SCORES, _ATTENTION_OPTIONS),
        },
        devices=("cpu", "cuda"),
        dtypes=(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    )
    # DGL picks its kernel by the processor, and its kernels need not settle a tie alike.
    caveats = frozenset({"atomics", "half_sums", "ties", "own_dropout", "synchronises"})

    def unavailable_reason(self) -> str | None:
        try:
            import_dgl()
        except ImportError as error:
            return str(error)
        return None

    def unsupported_reason(self, call: Call) -> str | None:
        if reason := super().unsupported_reason(call):
            return reason
        if call.device.type == "cpu":
            return "DGL has no fp16 on the CPU" if call.dtype == torch.float16 else None
        dgl = import_dgl()
        try:
            dgl.graph(([0], [0])).to(call.device)
        except dgl.DGLError:
            return "this DGL was built without CUDA; install a CUDA build, or use the CPU"
        return None

    def reduce(self, graph: Graph, x: Tensor, weight: Tensor | None, reduce: str) -> Tensor:
        if weight is not None:
            weight = spread(only_visible(graph, weight).to(x.dtype), x)
        message = "copy_lhs" if weight is None else "mul"
        out = _ops().gspmm(_converted(graph), message, reduce, x, weight)
        if reduce in ("min", "max"):  # DGL leaves infinities there
            out = out.masked_fill(spread(in_degrees(graph) == 0, out), 0)
        return out

    def attend(
        self, graph: Graph, inputs: Attention, return_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        scores = _plus(graph, _scores(graph, inputs), inputs.bias)
        weights = _ops().edge_softmax(_converted(graph), scores.contiguous()).to(inputs.value.dtype)
        kept = torch.nn.functional.dropout(weights, inputs.dropout)
        out = _ops().u_mul_e_sum(_converted(graph), inputs.value, kept)
        return out, _with_hidden(graph, weights.squeeze(-1)) if return_weights else None

    def edge_dot(self, graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
        if not graph.num_edges or not x_src.numel():
            return TorchNativeBackend().edge_dot(graph, x_src, x_dst)
        return run_as_is(_edge_dot, graph, x_src, x_dst)

    def edge_softmax(self, graph: Graph, scores: Tensor) -> Tensor:
        return run_as_is(_edge_softmax, graph, scores) if scores.numel() else scores.clone()


def _scores(graph: Graph, inputs: Attention) -> Tensor:
    """[visible edges, H, 1]."""
    converted, query, key, value = _converted(graph), inputs.query, inputs.key, inputs.value
    if inputs.kind == "dot":
        return _ops().u_dot_v(converted, key, query) * inputs.constant
    if not SCORES[inputs.kind].is_separable:
        return _projected(
            leaky_relu(_ops().u_add_v(converted, value, query), inputs.constant), inputs.att
        )
    of_sources = _projected(value if key is None else key, inputs.att)
    if query is None:
        raw = _ops().copy_u(converted, of_sources)
    else:
        raw = _ops().u_add_v(converted, of_sources, _projected(query, inputs.query_att))
    return leaky_relu(_plus(graph, raw, inputs.edge_score), inputs.constant)


def _projected(x: Tensor, att: Tensor | None) -> Tensor:
    """[..., H, 1] from rows and their attention vector, or from scores that are given."""
    return x.unsqueeze(-1) if att is None else (x * att.to(x.dtype)).sum(-1, keepdim=True)


def _plus(graph: Graph, scores: Tensor, term: Tensor | None) -> Tensor:
    return scores if term is None else scores + only_visible(graph, term).unsqueeze(-1)


def _edge_dot(graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
    return _with_hidden(graph, _ops().u_dot_v(_converted(graph), x_src, x_dst).squeeze(-1))


def _edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    scores = only_visible(graph, scores).contiguous()
    return _with_hidden(graph, _ops().edge_softmax(_converted(graph), scores))


def _with_hidden(graph: Graph, values: Tensor) -> Tensor:
    """Values of the visible edges, with zeros put in for the others."""
    visible = visible_edges(graph)
    if visible is None:
        return values
    return values.new_zeros((graph.num_edges, *values.shape[1:])).index_copy(0, visible, values)


def _converted(graph: Graph) -> Any:
    def build() -> Any:
        edges = tuple(only_visible(graph, ids).int() for ids in graph.endpoints())
        sizes = {"src": graph.num_src, "dst": graph.num_dst}
        return import_dgl().heterograph({("src", "to", "dst"): edges}, sizes)

    return graph.derived("dgl", build)


@functools.cache
def _ops() -> Any:
    return import_dgl().ops
