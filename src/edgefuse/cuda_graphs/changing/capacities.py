"""The recordings of a step's traces, each at some capacities, all in one memory pool."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.cuda_graphs.capturing import capturing, on_stream
from edgefuse.cuda_graphs.changing.trace import Trace
from edgefuse.cuda_graphs.errors import CaptureError
from edgefuse.cuda_graphs.padding.program import Results
from edgefuse.cuda_graphs.padding.sizes import Sizes, capacity_of, evaluate
from edgefuse.graph import cache

MOST_CAPACITIES = 12
"""Of one trace."""
_MOST_WASTE = 1.5
"""A recording fits a batch well if it does at most this many times the batch's work."""
RECORDING_WORK = 2**34
"""About what a GPU gets through while one recording is made. See `Program.work`."""


class PaddedRecording:
    """With no stream it records nothing, and runs the program each time, as on the CPU."""

    def __init__(self, trace: Trace, capacities: Sizes, buffers: Sequence[Tensor]) -> None:
        self.trace, self.capacities = trace, capacities
        self.work, self._rooms = trace.program.work(capacities), trace.program.rooms(capacities)
        shapes = _shapes(trace, capacities)
        self.inputs = [b[: math.prod(s)].view(s) for b, s in zip(buffers, shapes, strict=True)]
        self.wasted = 0
        """The work on padding in batches that it fitted badly, since a smaller one was made."""
        self.conversions: list[cache.Use] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def fits(self, lengths: Sequence[int]) -> bool:
        return all(map(operator.lt, lengths, self._rooms))

    def record(self, stream: torch.cuda.Stream, pool: object, offered: cache.Uses) -> object:
        """Returns the memory pool, which is a new one in the place of None."""
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, stream, pool) as capture, cache.offering(offered, capture) as taken:
            self._results = self._run()
        self._graph, self.conversions = graph, list(taken.values())
        return graph.pool()

    def load(self, tensors: Sequence[Tensor], sizes: Sizes) -> None:
        program = self.trace.program
        for buffer, value, tensor in zip(self.inputs, program.arguments, tensors, strict=True):
            value.trimmed(buffer, sizes).copy_(tensor)
        program.numbers.update(sizes)

    def replay(self) -> Results:
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._results

    def _run(self) -> Results:
        tensors, faults = self.trace.program.run(self.inputs, self.capacities)
        return Results(self.trace.effects.keep(tensors), faults)


@dataclasses.dataclass
class _Shelf:
    """Of one trace. Its recordings share the buffers of the largest."""

    largest: Sizes
    buffers: list[Tensor]
    conversions: cache.Uses
    recordings: list[PaddedRecording] = dataclasses.field(default_factory=list)


class Recordings:
    """Only one runs at a time, and its results are copied at once, so they can share memory.

    A pool can split its blocks but not join them. So the largest is recorded first, and a batch
    that outgrows it starts a new pool.
    """

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._pool: object = None
        self._shelves: dict[Trace, _Shelf] = {}

    def __len__(self) -> int:
        return sum(len(shelf.recordings) for shelf in self._shelves.values())

    def find(self, trace: Trace, sizes: Sizes) -> PaddedRecording | None:
        """The smallest that fits."""
        shelf, lengths = self._shelves.get(trace), trace.program.lengths(sizes)
        return next((r for r in shelf.recordings if r.fits(lengths)), None) if shelf else None

    def get(self, trace: Trace, tensors: Sequence[Tensor], sizes: Sizes) -> PaddedRecording:
        """One that fits well. If a new one has to be rehearsed, that is on these arguments."""
        if (found := self.find(trace, sizes)) is None:
            self._grow(trace, trace.program.capacities_for(sizes))
            found = self._record(trace, self._shelves[trace].largest, tensors, sizes)
            if not found.fits(trace.program.lengths(sizes)):
                raise CaptureError("one of its sizes does not grow with the batch")
        smaller = self._smaller_capacities(found, sizes)
        return self._record(trace, smaller, tensors, sizes) if smaller else found

    def _smaller_capacities(self, recording: PaddedRecording, sizes: Sizes) -> Sizes | None:
        """Once the padding has cost as much as a new recording would."""
        program = recording.trace.program
        is_full = len(self._shelves[recording.trace].recordings) >= MOST_CAPACITIES
        if is_full or recording.work <= _MOST_WASTE * (work := program.work(sizes)):
            return None
        recording.wasted += recording.work - work
        if recording.wasted < RECORDING_WORK:
            return None
        rounded = program.capacities_for(sizes)
        wanted = {name: min(size, recording.capacities[name]) for name, size in rounded.items()}
        fits = all(map(operator.lt, program.lengths(sizes), program.rooms(wanted)))
        if not fits or _MOST_WASTE**0.5 * program.work(wanted) > recording.work:
            return None
        recording.wasted = 0
        return wanted

    def _grow(self, trace: Trace, wanted: Sizes) -> None:
        shelf = self._shelves.get(trace)
        largest = {k: max(size, shelf.largest[k] if shelf else 0) for k, size in wanted.items()}
        if shelf is None or largest != shelf.largest:
            conversions = shelf.conversions if shelf else {}
            del shelf
            self.clear()
            self.forget(trace)
            self._shelves[trace] = _Shelf(largest, _new_buffers(trace, largest), conversions)

    def forget(self, trace: Trace) -> None:
        self._shelves.pop(trace, None)
        if not len(self):
            self._pool = None

    def convert_in_replays(self, trace: Trace) -> None:
        """For closed-over edges that have changed, and so will again."""
        self._shelves[trace].conversions = {}
        self.clear()

    def clear(self) -> None:
        for shelf in self._shelves.values():
            shelf.recordings.clear()
        self._pool = None

    def _record(
        self, trace: Trace, capacities: Sizes, tensors: Sequence[Tensor], sizes: Sizes
    ) -> PaddedRecording:
        shelf = self._shelves[trace]
        recording = PaddedRecording(trace, capacities, shelf.buffers)
        if not trace.program.is_rehearsed_for(capacities):
            recording.load(tensors, sizes)
            with on_stream(self._stream), cache.listing_uses() as shelf.conversions:
                trace.program.rehearse(recording.inputs, capacities)
            trace.note_rehearsal()
        if self._stream is not None:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.clear)
                self._pool = recording.record(self._stream, self._pool, shelf.conversions)
                on_failure.pop_all()
        shelf.recordings = sorted([*shelf.recordings, recording], key=lambda each: each.work)
        return recording


def _shapes(trace: Trace, capacities: Sizes) -> list[list[int]]:
    values = trace.program.arguments
    return [[evaluate(capacity_of(size), capacities) for size in each.shape] for each in values]


def _new_buffers(trace: Trace, capacities: Sizes) -> list[Tensor]:
    program = trace.program
    return [
        torch.zeros(math.prod(shape), dtype=value.dtype, device=program.device)
        for value, shape in zip(program.arguments, _shapes(trace, capacities), strict=True)
    ]
