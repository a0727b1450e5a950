"""One run of a tape on padded tensors: what the rules work with.

Along each padded dimension the real entries come first, and at least one more follows. Padding may
hold anything, also NaN or an id that is out of range, so a rule that would read it fills it first.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import sympy
import torch
from torch import Tensor

from edgefuse.cuda_graphs.errors import NoRuleError
from edgefuse.cuda_graphs.padding.counted_rows import CountedRows
from edgefuse.cuda_graphs.padding.sizes import (
    Size,
    Sizes,
    capacity_of,
    evaluate,
    formula,
    is_symbolic,
    plain,
)
from edgefuse.cuda_graphs.padding.tape import Call, Tape, Value, mapped

_MOST_NUMBERS = 512


class Numbers:
    """The true sizes on the device, and what the step has computed from them in Python."""

    def __init__(self, device: torch.device) -> None:
        self.on_device = torch.zeros(_MOST_NUMBERS, dtype=torch.int64, device=device)
        self._host = numpy.zeros(_MOST_NUMBERS, numpy.int64)
        self._slots: dict[Any, int] = {}
        self._sizes: Sizes = {}

    def slot(self, number: Any) -> int:
        if number not in self._slots:
            self._slots[number] = len(self._slots)
            self._evaluate = formula(*self._slots)
            self._views = [
                self._host if n.is_integer else self._host.view(float) for n in self._slots
            ]
            self._upload()
        return self._slots[number]

    def update(self, sizes: Sizes) -> None:
        if sizes != self._sizes:
            self._sizes = sizes
            if self._slots:
                self._upload()

    def _upload(self) -> None:
        for slot, number in enumerate(self._evaluate(self._sizes)):
            self._views[slot][slot] = number
        # CUDA takes a copy of pageable memory at once, so the next update cannot overtake this one.
        self.on_device.copy_(torch.from_numpy(self._host), non_blocking=True)


class IdUse(NamedTuple):
    """Ids that must lie in a table of `size` rows. Negative ones may count from its end."""

    value: Value
    row: int | None
    """Of an `edge_index` whose rows have different tables."""
    position: int
    size: Size
    wraps: bool
    line: str

    def ids_in(self, tensor: Tensor) -> Tensor:
        """Without the copies that a broadcast over features makes."""
        tensor = tensor if self.row is None else tensor.narrow(0, self.row, 1)
        for dim, stride in enumerate(self.value.strides):
            if not stride and dim not in self.value.padded_dims:
                tensor = tensor.narrow(dim, 0, min(tensor.shape[dim], 1))
        return tensor


@dataclasses.dataclass(eq=False)
class Padded:
    frame: "Frame"
    value: Value
    data: Tensor
    is_window: bool = False
    """Its padding is another tensor's real entries, as in `x[:n]`, and must not be written to."""
    source: "tuple[Padded, Callable[[Tensor], Tensor]] | None" = None
    """Of a transpose or an alias, which then shares the work of filling."""
    _filled: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.value.shape

    def padded(self, dims: Iterable[int] | None = None) -> tuple[int, ...]:
        """Which of `dims` are. By default, of all."""
        chosen = self.value.padded_dims
        if dims is None or not chosen:
            return chosen
        return tuple(sorted({dim % len(self.shape) for dim in dims}.intersection(chosen)))

    def mask(self, dims: Iterable[int] | None = None) -> Tensor:
        """True for the real entries. It broadcasts."""
        masks = [self.along(dim, self.frame.mask(self.shape[dim])) for dim in self.padded(dims)]
        return math.prod(masks[1:], start=masks[0])

    def along(self, dim: int, vector: Tensor) -> Tensor:
        return vector[(slice(None), *[None] * (len(self.shape) - 1 - dim % len(self.shape)))]

    def filled(self, fill: Any, dims: Iterable[int] | None = None) -> Tensor:
        """With `fill` in its padding along `dims`. It selects, since 0 times NaN is not 0."""
        if not (chosen := self.padded(dims)):
            return self.data
        if self.source and chosen == self.value.padded_dims:
            return self.source[1](self.source[0].filled(fill))
        key = (fill, chosen, self.frame.version(self.value))
        if key not in self._filled:
            rows = self.counted() if fill == 0 and not self.is_window else None
            if rows and not rows.is_small() and self.data.is_contiguous():
                self._filled[key] = rows.zero_padding()
            else:
                constant = self.frame.constant(fill, self.data.dtype)
                self._filled[key] = torch.where(self.mask(chosen), self.data, constant)
        return self._filled[key]

    def counted(self) -> CountedRows | None:
        """For our kernels, if only its rows are padded."""
        if self.padded() != (0,):
            return None
        return CountedRows.of(self.data, lambda: self.frame.number(self.shape[0]))

    def take(self, dim: int, positions: Tensor) -> Tensor:
        """Positions that are out of range give any entry."""
        return self.data.index_select(dim, positions.clamp(0, self.data.shape[dim] - 1))


class Frame:
    def __init__(self, tape: Tape, numbers: Numbers, counts: Tensor, capacities: Sizes) -> None:
        """`counts` stands for `numbers.on_device`."""
        self.device = counts.device
        self.id_uses: list[IdUse] = []
        """Those that can be checked before the run."""
        self.faults: dict[IdUse, Tensor] = {}
        """The others, each with a flag that the run sets for a bad id."""
        self.conditions: dict[Any, str] = {}
        """What the rules take the sizes to fulfil, each with its line."""
        self.tape, self._numbers, self._counts, self._capacities = tape, numbers, counts, capacities
        self._known: dict[Hashable, Any] = {}
        self.position = 0

    def capacity(self, size: Size) -> Any:
        return evaluate(capacity_of(size), self._capacities)

    def number(self, number: Any) -> Any:
        """Its true value: a Python number, or else an int64 or fp64 scalar on the device."""
        if not is_symbolic(number):
            return number
        counts = self._counts if number.is_integer else self._counts.view(torch.float64)
        return counts[self._numbers.slot(number)]

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def constant(self, number: Any, dtype: torch.dtype) -> Tensor:
        key = (number, dtype)
        return self.once(key, lambda: torch.full((), number, dtype=dtype, device=self.device))

    def positions(self, size: Size) -> Tensor:
        key = (Frame.positions, size)
        return self.once(key, lambda: torch.arange(self.capacity(size), device=self.device))

    def mask(self, size: Size) -> Tensor:
        return self.once((Frame.mask, size), lambda: self.positions(size) < self.number(size))

    def version(self, value: Value) -> int:
        return sum(call.position < self.position for call in value.memory.writers)

    def ids(self, ids: Padded, use: IdUse, spare: int = 0, is_checked: bool = True) -> Tensor:
        """Safe to read and write through. Padded ids point at padded rows, or else at `spare`."""
        compact = use.ids_in(ids.data)
        lengths = [size for size in ids.shape if is_symbolic(size)]
        key = (
            ids.value.place,
            *lengths,
            self.version(ids.value),
            use.row,
            use.size,
            use.wraps,
            is_checked,
        )
        safe = self.once((*key, spare), lambda: self._safe(ids, use, key, spare, is_checked))
        shape = ids.data.shape if use.row is None else (1, *ids.data.shape[1:])
        return safe.reshape(compact.shape).expand(shape)

    def _safe(self, ids: Padded, use: IdUse, key: Hashable, spare: int, is_checked: bool) -> Tensor:
        safe = use.ids_in(ids.data)
        dims = ids.padded()
        if is_checked:
            self.once(key, lambda: self._check(use, safe, ids.mask(dims) if dims else None))
            safe = safe.remainder(self.number(plain(sympy.Max(use.size, 1))))
        if not dims:
            return safe
        if is_symbolic(use.size):
            rows = ids.along(dims[0], self._spare_rows(ids.shape[dims[0]], use.size))
        else:
            rows = self.constant(spare, safe.dtype)
        return torch.where(ids.mask(dims), safe, rows.to(safe.dtype))

    def _spare_rows(self, length: Size, size: Size) -> Tensor:
        """Spread out, so that no row becomes a hub, and in order, so that sorted ids stay so."""

        def compute() -> Tensor:
            rows = self.positions(length) * self.capacity(size) // self.capacity(length)
            return torch.maximum(rows, self.number(size))

        return self.once((Frame._spare_rows, length, size), compute)

    def _check(self, use: IdUse, ids: Tensor, mask: Tensor | None) -> None:
        if self.tape.slice(use.value, use.position) is not None:
            self.id_uses.append(use)
            return
        size = self.number(use.size)
        is_bad = (ids >= size) | (ids < (-size if use.wraps else 0))
        self.faults[use] = (is_bad if mask is None else is_bad & mask).any()


class Site:
    """A call as its rule sees it: `site["dim"]` is an argument, with a `Padded` for a tensor."""

    def __init__(self, frame: Frame, call: Call, arguments: dict[str, Any]) -> None:
        self.frame, self.call, self.op, self.arguments = frame, call, call.op, arguments

    def __getitem__(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        declared = (each for each in self.op._schema.arguments if each.name == name)
        return next((each.default_value for each in declared), None)

    @property
    def result(self) -> Value:
        """The first."""
        return self.call.results[0] or self.call.written[0]

    def capacities(self, shape: Sequence[Size] | None = None) -> list[Any]:
        """By default of the result."""
        return list(map(self.frame.capacity, self.result.shape if shape is None else shape))

    def run(self, op: Any = None, /, **replaced: Any) -> Any:
        """The operation on the padded data. A rule must say what a symbolic number stands for."""
        kept = {k: mapped(self._data, v) for k, v in self.arguments.items() if k not in replaced}
        return (op or self.op)(**kept, **replaced)

    def ids(self, ids: Padded, size: Size, spare: int = 0, wraps: bool = False) -> Tensor:
        """PyTorch itself notices an id beyond a table, unless that is padded."""
        use = IdUse(ids.value, None, self.call.position, size, wraps, self.call.line)
        is_checked = is_symbolic(size) or spare > 0
        return (
            self.frame.ids(ids, use, spare, is_checked) if is_checked or ids.padded() else ids.data
        )

    def copied(self, view: Tensor) -> Tensor:
        """For a view that has become a copy, which would miss a later write."""
        if any(call.position > self.call.position for call in self.result.memory.writers):
            raise self.refusal()
        return view

    def refusal(self) -> NoRuleError:
        return NoRuleError(self.op, self.call.line)

    def _data(self, item: Any) -> Any:
        if is_symbolic(item):
            raise self.refusal()
        return item.data if isinstance(item, Padded) else item
