"""The one description of each kernel call, and of the plan that it is given.

The registered operator's schema and fake (ops/primitive.py), the binding's checks and results
(native/bindings.py) and the build unit all follow from it.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple


class Plan(ctypes.Structure):
    """One direction of a graph as CSR, with its work items. C++ gets the address of this struct.

    `Rows` in csrc/common/rows.h and `Windows` in csrc/common/arguments.h explain the fields.
    """

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("items", "offsets", "neighbours", "edges")),
        *((name, ctypes.c_void_p) for name in ("inverse_degree", "inverse_sqrt_degree")),
        *((name, ctypes.c_int64) for name in ("num_rows", "num_columns", "num_edges", "num_items")),
        *((name, ctypes.c_int64) for name in ("chunk", "hides_edges", "device")),
        *((name, ctypes.c_int64) for name in ("strip_bytes", "blocks_per_sm", "rounds")),
        ("num_spans", ctypes.c_int64),
        ("spans", ctypes.c_void_p),
        *((name, ctypes.c_void_p) for name in ("pieces", "window_rows")),
        *((name, ctypes.c_void_p) for name in ("tile_sources", "tile_bitmaps")),
        *((name, ctypes.c_int64) for name in ("num_pieces", "num_split_pieces", "team_shift")),
    )


class Array(NamedTuple):
    """A tensor argument or result. Its rows are measured against the call's [N, H, D] features."""

    rows: Literal["num_src", "num_dst", "num_edges", "one"]
    row: Literal["features", "heads", "weights", "statistics", "operand", "scalar"] = "features"
    """[H, D]; [H]; one value or [H]; [H, 2]; a score's query or key; one value."""
    dtype: Literal["features", "float32", "int32", "int64"] = "features"
    optional: bool = False


class Result(NamedTuple):
    array: Array | str
    """Or the name of the input whose gradient it is."""
    when: Callable[[Mapping[str, Any]], bool] | None = None
    """Given the options. Otherwise it is None."""


class Kernel(NamedTuple):
    name: str
    family: str | None
    """Its sources are csrc/<device>/<family> and csrc/bindings/<family>_binding.cpp."""
    features: str
    """The input that sets H, D and the dtype."""
    inputs: Mapping[str, Array]
    results: Mapping[str, Result]
    options: Mapping[str, str] = {}
    """Their types in a schema. Native code gets the bools and floats."""
    numbers: tuple[str, ...] = ()
    """Further integers and addresses for native code, which the backend works out."""

    def wanted_results(self, options: Mapping[str, Any]) -> list[bool]:
        return [result.when is None or result.when(options) for result in self.results.values()]

    @property
    def native_options(self) -> list[str]:
        return [name for name, kind in self.options.items() if kind in ("bool", "float")]


class Score(NamedTuple):
    struct: str
    """In csrc/common/scores.h."""
    has_scalar_operands: bool = False
    """Its query and key are one fp32 number a head, not rows of features."""
    is_separable: bool = False
    """Before its activation, it is one number of the source plus one of the destination."""


SCORES = {
    "dot": Score("DotScore"),
    "gat": Score("GatScore", is_separable=True),
    "gatv2": Score("GatV2Score"),
    "additive": Score("AdditiveScore", has_scalar_operands=True, is_separable=True),
}
REDUCTIONS = ("sum", "max", "min")
"""In the order of `Reduce` in csrc/common/extremes.h."""

_SOURCES, _DESTINATIONS, _EDGES = Array("num_src"), Array("num_dst"), Array("num_edges")
_ATTR = Array("num_edges", optional=True)
_WEIGHT = Array("num_edges", "weights", "float32", optional=True)
_ARGMAX = Array("num_dst", dtype="int32", optional=True)
_EDGE_HEADS = Array("num_edges", "heads", "float32", optional=True)
_STATISTICS = Array("num_dst", "statistics", "float32")
_PARAMETER = Array("one", dtype="float32", optional=True)
_MESSAGE_OPTIONS = {"relu": "bool", "norm": "int[]"}
_SCALES = ("src_scale", "dst_scale")

AGGREGATE = Kernel(
    "aggregate",
    "aggregate",
    features="x",
    inputs={
        "x": _SOURCES,
        "weight": _WEIGHT,
        "attr": _ATTR,
        "own_offset": Array("one", "scalar", "float32", optional=True),
    },
    options=_MESSAGE_OPTIONS | {"reduce": "str"},
    numbers=(*_SCALES, "reduction"),
    results={
        "out": Result(_DESTINATIONS),
        "argmax": Result(_ARGMAX, when=lambda options: options["reduce"] != "sum"),
    },
)
AGGREGATE_BACKWARD = Kernel(
    "aggregate_backward",
    "aggregate",
    features="grad",
    inputs={
        "x": Array("num_src", optional=True),
        "weight": _WEIGHT,
        "attr": _ATTR,
        "argmax": _ARGMAX,
        "grad": _DESTINATIONS,
    },
    options=_MESSAGE_OPTIONS | {"of_attr": "bool"},
    numbers=_SCALES,
    results={
        "grad_x": Result(_SOURCES),
        "grad_attr": Result(_EDGES, when=lambda options: options["of_attr"]),
    },
)
EDGE_DOT = Kernel(
    "edge_dot",
    "aggregate",
    features="x_src",
    inputs={"x_src": _SOURCES, "x_dst": _DESTINATIONS, "attr": _ATTR, "argmax": _ARGMAX},
    options=_MESSAGE_OPTIONS,
    numbers=_SCALES,
    results={"dots": Result(_EDGE_HEADS)},
)
EDGE_SUM = Kernel(
    "edge_sum", "aggregate", "values", {"values": _EDGES}, {"out": Result(_DESTINATIONS)}
)
GATHER = Kernel("gather", None, "x", {"x": _DESTINATIONS}, {"out": Result(_EDGES)})
EDGE_SOFTMAX = Kernel(
    "edge_softmax", "softmax", "scores", {"scores": _EDGES}, {"weights": Result(_EDGES)}
)
EDGE_SOFTMAX_BACKWARD = Kernel(
    "edge_softmax_backward",
    "softmax",
    features="weights",
    inputs={"weights": _EDGES, "grad": _EDGES},
    results={"grad_scores": Result(_EDGES)},
)

_ATTENDED = {
    "query": Array("num_dst", "operand", optional=True),
    "key": Array("num_src", "operand", optional=True),
    "value": _SOURCES,
    "att": _PARAMETER,
    "query_att": _PARAMETER,
    "attr": _ATTR,
    "edge_score": _EDGE_HEADS,
    "bias": _EDGE_HEADS,
}
_SEED = {"seed": Array("one", "scalar", "int64", optional=True)}
_SCORE_OPTIONS = {"kind": "str", "constant": "float", "dropout": "float"}


def _is_wanted(index: int) -> Callable[[Mapping[str, Any]], bool]:
    return lambda options: options["wanted"][index]


ATTENTION = Kernel(
    "attention",
    "attention",
    features="value",
    inputs=_ATTENDED | _SEED,
    options=_SCORE_OPTIONS | {"return_scores": "bool"},
    results={
        "out": Result(_DESTINATIONS),
        "stats": Result(_STATISTICS),
        "scores": Result(_EDGE_HEADS, when=lambda options: options["return_scores"]),
    },
)
ATTENTION_BACKWARD = Kernel(
    "attention_backward",
    "attention",
    features="value",
    inputs=_ATTENDED
    | _SEED
    | {"out": _DESTINATIONS, "stats": _STATISTICS, "grad_out": _DESTINATIONS}
    | {"grad_scores": _EDGE_HEADS},
    # If `joined`, the query is the value, and the value's gradient holds both.
    options=_SCORE_OPTIONS | {"wanted": "bool[]", "joined": "bool"},
    numbers=("source_positions",),
    results={f"grad_{name}": Result(name, _is_wanted(i)) for i, name in enumerate(_ATTENDED)},
)

KERNELS = (
    *(AGGREGATE, AGGREGATE_BACKWARD, EDGE_DOT, EDGE_SUM),
    *(EDGE_SOFTMAX, EDGE_SOFTMAX_BACKWARD, ATTENTION, ATTENTION_BACKWARD),
)
