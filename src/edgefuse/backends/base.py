"""What a backend provides."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from edgefuse.backends.arguments import Attention, Messages
from edgefuse.graph import Graph
from edgefuse.native.kernels import Kernel

T = TypeVar("T")


class BackendError(RuntimeError):
    """A backend is unknown, or cannot run a call. The message gives the reason."""


def outside_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """For a call into a library, which no tracer can see. Only `torch.compile` can step aside."""
    if not torch.compiler.is_dynamo_compiling():
        raise BackendError("this backend cannot be traced or exported; use 'auto'")
    return torch.compiler.disable(function)


class Call(NamedTuple):
    """What a backend is told in order to accept or decline an operation."""

    op: str
    """A kind of attention, or "aggregate", "edge_dot" or "edge_softmax" itself."""
    device: torch.device
    dtype: torch.dtype
    options: tuple[str, ...] = ()
    """The reduction, and the names of the optional arguments that are in use."""


class Scope(NamedTuple):
    """The calls that a backend takes, on a machine where it is available."""

    operations: Mapping[str, Collection[str]]
    """For each `Call.op`, the options that it may come with."""
    devices: Collection[str] = ("cuda",)
    dtypes: Collection[torch.dtype] = (torch.float32, torch.bfloat16, torch.float16)

    def refusal(self, call: Call) -> str | None:
        if call.op not in self.operations:
            return f"it has only {', '.join(self.operations)}"
        if missing := [name for name in call.options if name not in self.operations[call.op]]:
            return f"it does not take {', '.join(missing)}"
        if call.device.type not in self.devices:
            return f"it runs on {' and '.join(self.devices)}, but the tensors are on {call.device}"
        if call.dtype not in self.dtypes:
            return f"it takes {', '.join(map(str, self.dtypes))}, not {call.dtype}"
        return None


AnyBackend = TypeVar("AnyBackend", bound="_Base")


class _Base:
    name: str
    description: str
    scope: Scope | None = None
    """None for a backend that has every operation and option."""
    caveats: frozenset[str] = frozenset()
    """The rules that it does not keep, which the conformance suite then leaves out:

    - "atomics": results on a GPU may differ in the last bits between runs
    - "forward_only": it has no backward pass
    - "half_sums": bf16 and fp16 are not accumulated in fp32
    - "half_weights": each edge's weight is rounded to bf16 or fp16 before it is multiplied
    - "tf32": the factors of fp32 products are rounded to 10 bits
    - "ties": of tied minima or maxima, others than the first may get the gradient, or a share
    - "own_dropout": the mask is not the one in `backends/dropout.py`
    - "spreads_nan": a NaN or an infinity may also reach rows that are not its neighbours
    - "synchronises": it may wait for the GPU
    """
    settings: Mapping[str, tuple[Any, ...]] = MappingProxyType({})
    """The allowed values of each setting, its default first. They change speed, not meaning."""
    chosen: Mapping[str, Any] = MappingProxyType({})
    """What `use_backend` has set."""

    def setting(self, name: str) -> Any:
        return self.chosen.get(name, self.settings[name][0])

    def with_settings(self: AnyBackend, settings: Mapping[str, Any]) -> AnyBackend:
        """A copy, so that no other thread, and no backward pass still to come, sees the change."""
        twin = copy.copy(self)
        twin.chosen = {**self.chosen, **settings}
        return twin

    def unavailable_reason(self) -> str | None:
        """Why it cannot run on this machine at all, with the remedy."""
        return None

    def unsupported_reason(self, call: Call) -> str | None:
        return None if self.scope is None else self.scope.refusal(call)


class Backend(_Base):
    """A backend whose results PyTorch's autograd can differentiate as they are."""

    def aggregate(self, graph: Graph, messages: Messages, reduce: str) -> Tensor:
        """`reduce` is "sum", "min" or "max"; a mean comes as a sum with a norm."""
        raise NotImplementedError

    def attention(
        self, graph: Graph, inputs: Attention, return_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def edge_dot(self, graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
        raise NotImplementedError

    def edge_softmax(self, graph: Graph, scores: Tensor) -> Tensor:
        """`scores` is [E, H]."""
        raise NotImplementedError


class KernelBackend(_Base):
    """A backend of forward and backward kernels. `edgefuse.ops` adds autograd and compilation.

    Results are new, contiguous tensors. Those with one number an edge and head are fp32.
    """

    def aggregate(
        self, graph: Graph, messages: Messages, reduce: str
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and for min and max the int32 id of each winning edge (-1 if none)."""
        raise NotImplementedError

    def aggregate_backward(
        self, graph: Graph, messages: Messages, argmax: Tensor | None, grad: Tensor, of_attr: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of x and, if asked, of attr. Without relu, neither of the two is read."""
        raise NotImplementedError

    def edge_sum(self, graph: Graph, values: Tensor) -> Tensor:
        """[E, F] summed by destination."""
        raise NotImplementedError

    def edge_dot(
        self, graph: Graph, messages: Messages, x_dst: Tensor, argmax: Tensor | None
    ) -> Tensor:
        """Each unweighted message times its destination's row, over the columns that it won."""
        raise NotImplementedError

    def edge_softmax(self, graph: Graph, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def edge_softmax_backward(self, graph: Graph, weights: Tensor, grad: Tensor) -> Tensor:
        raise NotImplementedError

    def attention(
        self, graph: Graph, inputs: Attention, return_scores: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The result, the softmax's [num_dst, H, 2] statistics, and if asked the scores."""
        raise NotImplementedError

    def attention_backward(
        self,
        graph: Graph,
        inputs: Attention,
        out: Tensor,
        stats: Tensor,
        grad_out: Tensor,
        grad_scores: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        """For each tensor of `inputs` before the seed, its gradient if `wanted`, else None."""
        raise NotImplementedError

    def joins_gradients(self, inputs: Attention) -> bool:
        """Whether `attention_backward` takes `joined=True` where the query is the value."""
        return False

    def bind(
        self, kernel: Kernel, graph: Graph, features: Tensor, options: tuple[Any, ...]
    ) -> Callable[..., Any] | None:
        """Optionally, a quicker way than the method: a function of the kernel's inputs alone.

        It is kept with the graph, so it must not refer to it, and serves every later call with
        these options and features of this shape and dtype, on the current stream.
        """
        return None
