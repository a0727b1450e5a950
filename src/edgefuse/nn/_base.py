"""What every layer shares: deciding whether a call can be fused, and falling back to PyG if not.

The checks run on every call, so they read plain attributes only. `nn.Module` finds sub-modules
and parameters through a slow `__getattr__`; the layers go to `_modules` and `_parameters`.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, MessagePassing, aggr

from edgefuse.compiler.trace.deferred import Deferred, computed
from edgefuse.context import is_exporting_to_onnx, is_intercepted, is_tracing
from edgefuse.graph import Graph
from edgefuse.graph.cache import find
from edgefuse.nn._edges import Edges, GraphSize, as_pyg_arguments, resolve
from edgefuse.nn._patches import GENERATED, GLOBAL_HOOKS, StockCode, helpers_of, is_pygs, original
from edgefuse.nn._scripting import swap_class_while_scripting
from edgefuse.nn._watched import call_fused
from edgefuse.ops.graph_part import GraphPart

# PyG's generated code star-imports the module of every class that a layer inherits from. Each of
# those modules sets `__all__`, or its helpers would shadow PyG's own.
__all__ = ["FusedLayer"]

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
}
_AGGREGATION_CODE = [
    *((kind, "forward") for kind in _REDUCTIONS),
    *((aggr.Aggregation, "reduce"), (aggr.Aggregation, "__call__"), (aggr.base, "scatter")),
]
# The steps of PyG's message passing. A fused call runs none of them.
_STEPS = (
    *("message", "aggregate", "update", "edge_update", "message_and_aggregate"),
    *("_collect", "_lift", "_index_select", *GENERATED),
)
REPLACEMENTS: dict[type, type] = {}
"""Our layer for each of PyG's."""
_LIBRARIES = ("torch_geometric.", "edgefuse.")
_PLAIN_TENSORS = (Tensor, Parameter)
_LINEAR_FORWARD = original(Linear, "forward")


def plain_parameters(*linears: Module) -> list[tuple[Tensor, Tensor | None]] | None:
    """Each one's weight and bias, unless one is lazy, hooked, patched, parametrised or wrapped.

    Only then can nobody tell that a layer reads the weights, and does not call the module.
    """
    if Linear.forward is not _LINEAR_FORWARD or any(GLOBAL_HOOKS):
        return None
    found: list[tuple[Tensor, Tensor | None]] = []
    for linear in linears:
        if (
            type(linear) is not Linear
            or linear._forward_pre_hooks
            or linear._forward_hooks
            or linear._backward_pre_hooks
            or linear._backward_hooks
            or "forward" in linear.__dict__
            or type(weight := linear._parameters.get("weight")) is not Parameter
        ):
            return None
        found.append((weight, linear._parameters["bias"]))
    return found


class FusedLayer(MessagePassing):
    """Mixed in ahead of a PyG layer, which keeps its constructor and its state.

    A layer overrides only `forward`, so that `accelerate` can convert one by swapping its class.
    Each repeats its parent's `propagate` and `edge_updater` type comments: PyG looks them up by
    class name, and so never reaches a parent of the same name.
    """

    _pyg_class: ClassVar[type[MessagePassing]]
    _stock_code: ClassVar[StockCode]
    _multiplies_sparse: ClassVar[bool]
    # Attention layers fuse only a sum, and only over features of shape [nodes, channels].
    _is_attention: ClassVar[bool] = False
    _takes_pairs: ClassVar[bool] = True

    _last_fallback: str | None = None
    _optimizes = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if FusedLayer in cls.__bases__:
            cls._pyg_class = cls.__bases__[-1]
            REPLACEMENTS[cls._pyg_class] = cls
            cls._multiplies_sparse = "message_and_aggregate" in vars(cls._pyg_class)
        others = [(cls._pyg_class, "forward"), *helpers_of(cls._pyg_class), *_AGGREGATION_CODE]
        places = [(cls, step, cls._pyg_class) for step in _STEPS]
        cls._stock_code = StockCode([*places, *((owner, name, owner) for owner, name in others)])

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        # PyG generates `propagate` for each class and keeps the inherited one for explainers. In
        # a subclass that is the parent's generated code, which ignores edge masks. So generate it
        # on PyG's class, and inherit both versions from there.
        if FusedLayer in type(self).__bases__:
            twin = object.__new__(self._pyg_class)
            vars(twin).update(vars(self))
            twin._set_jittable_templates(raise_on_error)
        else:
            super()._set_jittable_templates(raise_on_error)

    def __prepare_scriptable__(self) -> MessagePassing:
        """TorchScript cannot call the kernels, so it compiles PyG's layer."""
        if FusedLayer not in type(self).__bases__:
            raise RuntimeError(
                f"TorchScript cannot compile {type(self).__name__}, a subclass of an edgefuse "
                f"layer; derive it from torch_geometric.nn.{self._pyg_class.__name__} instead"
            )
        self._give_state_to_pyg()
        swap_class_while_scripting(self, self._pyg_class)
        return self

    def _take_state_from_pyg(self) -> None:
        """After a swap of the class, for a layer that keeps some state in a form of its own."""

    def _give_state_to_pyg(self) -> None:
        """Before the swap back."""

    def _reduction(self) -> str:
        return _REDUCTIONS[type(self._modules["aggr_module"])]

    def _graph(
        self, edge_index: Edges, x_src: Tensor, x_dst: Tensor | None, size: GraphSize = None
    ) -> tuple[Graph, Tensor | None]:
        """The graph, as given and whatever the layer's flow, and a sparse adjacency's values."""
        is_eager, values = not is_intercepted(), None
        counts = (x_src.shape[-2], (x_src if x_dst is None else x_dst).shape[-2])
        is_usual = is_eager and size is None
        if (
            is_usual
            and type(edge_index) is Tensor
            and edge_index.layout is torch.strided
            and (edge_index.is_cuda or edge_index.is_cpu)
        ):
            found = find([edge_index], counts)
            graph = found.graph = found.graph or Graph(found.store)
        elif (
            is_usual
            and type(edge_index) is Graph
            and counts == (edge_index.num_src, edge_index.num_dst)
        ):
            graph = edge_index
        else:
            graph, values = resolve(edge_index, x_src, x_dst, size)
        if self._optimizes and is_eager and type(graph) is Graph:
            store = graph._store
            if not (store.is_optimized or store.is_short_lived):
                graph.optimize()
        return graph, values

    def _along_flow(self, graph: Graph) -> Graph:
        return graph if self.flow == "source_to_target" else graph.reversed()

    def _why_layer_unfused(self) -> str | None:
        """Why every call to this layer, as it is set up now, has to go to PyG."""
        if self._explain:
            return "an explainer has set `explain`"
        if self._decomposed_layers > 1:
            return "decomposed_layers is above 1"
        code = self._stock_code
        # The compiler takes the long way, and so guards on each function.
        is_quick = not torch.compiler.is_dynamo_compiling()
        is_known = is_quick and list(map(getattr, code.owners, code.names)) == code.passed
        if not is_known and (step := code.replaced()):
            definer = next((kind for kind in type(self).__mro__ if step in vars(kind)), FusedLayer)
            is_patch = step == "forward" or definer.__module__.startswith(_LIBRARIES)
            return (
                f"`{step}` is patched" if is_patch else f"{type(self).__name__} overrides `{step}`"
            )
        attributes = self.__dict__
        for step in _STEPS:  # explainers leave PyG's own `propagate` behind
            if step in attributes and not (
                step in GENERATED and is_pygs(getattr(attributes[step], "__func__", None))
            ):
                return f"`{step}` is replaced on this layer"
        aggregation = self._modules.get("aggr_module")
        reduction = _REDUCTIONS.get(type(aggregation))
        if reduction is None or (self._is_attention and reduction != "sum"):
            return f"aggr={self.aggr!r} has no fused kernel in this layer"
        if "forward" in aggregation.__dict__ or "reduce" in aggregation.__dict__:
            return "the aggregation module is patched"
        if (
            self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or self._message_and_aggregate_forward_pre_hooks
            or self._message_and_aggregate_forward_hooks
            or self._edge_update_forward_pre_hooks
            or self._edge_update_forward_hooks
            or aggregation._forward_pre_hooks
            or aggregation._forward_hooks
            or aggregation._backward_pre_hooks
            or aggregation._backward_hooks
        ):
            return "a message-passing hook is registered"
        return None

    def _why_unfused(self, x: Any, edge_index: Any) -> str | None:
        """Why this call has to go to PyG; None if it can be fused."""
        if not torch.compiler.is_compiling():
            if torch.jit.is_tracing():
                return "torch.jit.trace is running"
            if self._last_fallback is not None:
                self._last_fallback = None
        elif is_exporting_to_onnx():
            return "it is being exported to ONNX"
        if any(GLOBAL_HOOKS) and not isinstance(edge_index, GraphPart):
            return "a hook is registered on all modules, and so on the aggregation module"
        is_usual = (
            type(x) is Tensor
            and x.dim() == 2
            and x.is_floating_point()
            and self.node_dim in (0, -2)
            and (
                type(edge_index) is Graph
                or (type(edge_index) is Tensor and edge_index.layout == torch.strided)
            )
        )
        return self._why_layer_unfused() or (
            None if is_usual else self._why_features(x) or self._why_edges(edge_index)
        )

    def _why_features(self, x: Any) -> str | None:
        if not isinstance(x, Tensor):
            if not (self._takes_pairs and isinstance(x, (tuple, list)) and len(x) == 2):
                return f"x is a {type(x).__name__}"
            x, x_dst = x
            if not isinstance(x, Tensor):
                return f"x[0] is a {type(x).__name__}"
            # Most of PyG's layers then size their output by x[0], yet gather from x[0] too.
            if self.flow != "source_to_target" and (x_dst is None or x_dst.shape != x.shape):
                return "the flow is reversed on a bipartite graph"
        if type(x) is Deferred:  # from a fused module around this layer
            x = computed(x)
        if type(x) not in _PLAIN_TENSORS and not is_tracing():
            return f"x is a {type(x).__name__}"
        if not x.is_floating_point():
            return f"x has dtype {x.dtype}"
        dims = x.dim()
        if dims == 2 and self.node_dim in (0, -2):
            return None
        if dims > 2 and self.node_dim == -2 and not self._is_attention:
            return None
        return f"x has {dims} dimensions and node_dim is {self.node_dim}"

    def _why_edges(self, edge_index: Any) -> str | None:
        if isinstance(edge_index, Graph):
            return None
        if type(edge_index) not in (*_PLAIN_TENSORS, EdgeIndex) and not (
            isinstance(edge_index, Tensor) and is_tracing()
        ):
            return f"edge_index is a {type(edge_index).__name__}"
        if edge_index.layout == torch.strided:
            return None
        if edge_index.dim() != 2:
            return "the sparse adjacency is batched or holds vectors"
        if self.flow != "source_to_target":
            return "the flow is reversed on a sparse adjacency"
        return self._why_sparse()

    def _why_sparse(self) -> str | None:
        """Where PyG's result for a sparse adjacency is not that of its entries as edges."""
        if not self._multiplies_sparse:
            return None
        if not self.fuse:
            return "aggr is a module and the adjacency is sparse"
        if ("sum" if self.aggr == "add" else self.aggr) != self._reduction():
            return "aggr and aggr_module differ, and the adjacency is sparse"
        return None

    def _fall_back(self, reason: str, x: Any, edge_index: Any, *args: Any) -> Any:
        if isinstance(edge_index, GraphPart):
            raise NotImplementedError(
                f"{type(self).__name__} cannot run on a partitioned graph, because the call "
                f"would go to PyG, which fetches no rows from other ranks: {reason}"
            )
        if not torch.compiler.is_compiling():
            self._last_fallback = reason
        arguments = (self, x, *as_pyg_arguments(edge_index, *args))
        if self._compiler_takes(reason):
            return call_fused(self, self._pyg_class.forward, *arguments)
        return self._pyg_class.forward(*arguments)

    def _compiler_takes(self, reason: str) -> bool:
        """A layer that computes something else than its kernel does can still be fused."""
        return reason.startswith(("aggr=", f"{type(self).__name__} overrides"))
