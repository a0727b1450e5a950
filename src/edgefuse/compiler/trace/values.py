"""The values of a recording: real tensors, and the steps that have been put off.

Some are made for every call that is put off, so none is a named tuple, which is slow to make.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from edgefuse.compiler.ir import SHARED, Kind
from edgefuse.compiler.trace.ids import Ids, version_of
from edgefuse.compiler.trace.report import Report


@dataclasses.dataclass(eq=False, slots=True)
class Form:
    """A tensor apart from its data and its number of rows. Get one from `form_of`."""

    features: tuple[int, ...]
    """Its shape without the rows."""
    axis: int | None
    """The dimension of its rows, if it has any."""
    dtype: torch.dtype
    device: torch.device
    size: int
    """Of its features."""
    device_type: str

    def equals(self, other: "Form | None") -> bool:
        return self is other or (other is not None and _FIELDS(self) == _FIELDS(other))


_FIELDS = attrgetter("features", "axis", "dtype", "device")


@functools.lru_cache(maxsize=4096)
def form_of(
    features: tuple[int, ...], axis: int | None, dtype: torch.dtype, device: torch.device
) -> Form:
    """Equal forms are as a rule one object, which is a quick key."""
    return Form(features, axis, dtype, device, math.prod(features), device.type)


@dataclasses.dataclass(eq=False, slots=True)
class Rows:
    """What a pending value has a row for."""

    kind: Kind
    length: Any
    label: Hashable
    """Of that length."""
    edges: tuple[Ids, Any] | None = None
    """One of the id vectors along its edges, and the number of rows that this ranges over."""
    ids: Ids | None = None
    """What a table was reduced by."""

    @property
    def num_edges(self) -> Any:
        return self.edges[0].length if self.edges else 0


NO_ROWS = Rows(SHARED, None, None)
"""Of a constant fill, which suits any rows, and of repeated ids."""
Use = tuple["Value", Kind, int]
"""An operand, the rows that a step takes it to have, and their dimension."""


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    rule: tuple[Any, ...]
    operands: Sequence[Use]
    rows: Rows
    form: Form
    requires_grad: bool
    is_cut: bool
    """Whether an operand needs a gradient that this does not pass on."""
    reports: Sequence[Report]
    serial: int
    ids: tuple[Ids, Any] | None = None
    """What it gathers or scatters by, and the number of rows that those range over."""
    scalars: Sequence[float] = ()
    as_written: Callable[..., Tensor] | None = None
    """For a step that only moves data: PyTorch's own operation, given the operands."""
    product_at: str | None = None

    @property
    def axis(self) -> int:
        return self.form.axis or 0


class Owner(Protocol):
    def compute(self, values: list["Value"], is_captured: bool = False) -> None: ...


def _nothing() -> None:
    return None


@dataclasses.dataclass(eq=False)
class Value:
    """Pending while it has no `tensor`. The user's code then holds a `Deferred`, its handle."""

    requires_grad: bool = False
    # While it is pending.
    step: Step = None  # type: ignore[assignment]
    owner: Owner = None  # type: ignore[assignment]
    shape: tuple[Any, ...] = ()
    handle: Callable[[], Any] = _nothing
    base: "Value | None" = None
    """The pending value that it is a view of."""
    has_views: bool = False
    # Once it is real.
    tensor: Tensor | None = None
    version: int | None = None
    # For autograd. See links.py.
    anchor: Tensor | None = None
    frontier: Sequence["Value"] = ()
    is_tapped: bool = False
    has_left_its_anchor: bool = False

    def hold(self, tensor: Tensor) -> "Value":
        self.tensor, self.requires_grad = tensor, tensor.requires_grad
        self.version = version_of(tensor)
        return self

    def release(self) -> None:
        """Its handle is about to stand for another value."""
        self.handle = _nothing

    def forget_step(self) -> None:
        self.step = None  # type: ignore[assignment]

    @property
    def is_live(self) -> bool:
        """Whether it is pending, and the user's code may still ask for it."""
        return self.tensor is None and self.handle() is not None

    @property
    def is_fill(self) -> bool:
        return self.tensor is None and not self.step.operands

    @property
    def only_moves_data(self) -> bool:
        """Then a kernel has nothing to gain."""
        if self.tensor is not None:
            return True
        step = self.step
        return bool(step.as_written) and all(use[0].only_moves_data for use in step.operands)
