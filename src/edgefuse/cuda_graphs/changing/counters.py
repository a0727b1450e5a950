"""Integers that a step itself changes in Python, as when it accumulates over four calls."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from edgefuse.cuda_graphs.padding.sizes import Sizes, evaluate, names_in
from edgefuse.cuda_graphs.padding.tracer import Tracer, hint, symbol_of
from edgefuse.cuda_graphs.state.reach import Reference


@dataclasses.dataclass
class Counter:
    place: Reference
    matters: bool = False
    """Whether some trace depends on it. If not, it only counts how often the Python has run."""


class TracedCounters:
    """In a trace each is a symbol, so a branch on it becomes a condition like any other."""

    def __init__(self, counters: Sequence[Counter], tracer: Tracer) -> None:
        self._counters = [each for each in counters if type(each.place.current()) is int]
        self._symbols = [tracer.symbol(each.place.current(), False) for each in self._counters]
        self._names = [symbol_of(symbol).name for symbol in self._symbols]
        self._ends: list[Any] = []

    def sizes(self) -> dict[str, int]:
        pairs = zip(self._names, self._counters, strict=True)
        return {name: counter.place.current() for name, counter in pairs}

    @contextlib.contextmanager
    def as_symbols(self) -> Iterator[None]:
        """Afterwards they are what the step has made of them, or as before if it has failed."""
        self._assign(self._symbols)
        try:
            yield
            self._ends = [counter.place.current() for counter in self._counters]
        finally:
            self._assign(list(map(hint, self._ends or self._symbols)))

    def rewind(self) -> None:
        self._assign(list(map(hint, self._symbols)))

    def finish(self, tracer: Tracer, used: set[str]) -> None:
        """After `rewind`. `used` has the symbols that the trace depends on."""
        ends, self._ends = self._ends, list(map(tracer.expression, self._ends))
        for name, end in zip(self._names, self._ends, strict=True):
            if others := names_in(end) - {name}:  # it adds up sizes, or follows another counter
                used = used | others | {name}
        for name, counter, end in zip(self._names, self._counters, ends, strict=True):
            counter.matters |= name in used
            if not counter.matters:  # or else the replay will count this call
                counter.place.assign(hint(end))

    def advance(self, sizes: Sizes) -> None:
        """After a replay."""
        for counter, end in zip(self._counters, self._ends, strict=True):
            if counter.matters:
                counter.place.assign(evaluate(end, sizes))

    def _assign(self, values: Sequence[Any]) -> None:
        for counter, value in zip(self._counters, values, strict=True):
            counter.place.assign(value)
