"""Replays a step whose arguments change in size: finds a trace that holds, or makes one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from edgefuse.cuda_graphs.batch import Batch
from edgefuse.cuda_graphs.changing.capacities import Recordings
from edgefuse.cuda_graphs.changing.counters import Counter
from edgefuse.cuda_graphs.changing.trace import Trace
from edgefuse.cuda_graphs.errors import NOT_REPLAYED, CaptureError, explain
from edgefuse.cuda_graphs.padding.checks import bad_id, check_ids
from edgefuse.cuda_graphs.pattern import Pattern
from edgefuse.cuda_graphs.state.reach import Reference
from edgefuse.graph import cache

MOST_TRACES = 6


class PaddedStep:
    def __init__(
        self,
        step: Callable[..., Any],
        optimizers: Sequence[Optimizer],
        counters: Sequence[Reference],
        device: torch.device,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self._step, self._optimizers, self._device = step, optimizers, device
        self._counters = list(map(Counter, counters))
        self.traces: list[Trace] = []
        """The latest to be used comes first."""
        self.recordings = Recordings(stream)
        self.why_not = "its arguments keep changing in more than their sizes"
        """Of the latest batch that no trace held for."""

    def add_trace(self, batch: Batch, pattern: Pattern) -> Trace:
        trace = Trace(self._step, batch, pattern, self._optimizers, self._counters, self._device)
        for old in self.traces[MOST_TRACES - 1 :]:
            self._drop(old)
        self.traces.insert(0, trace)
        return trace

    def replay(self, batch: Batch) -> Any:
        """The step's outputs, or NOT_REPLAYED if it has done nothing."""
        for trace in list(self.traces):
            if (sizes := trace.pattern.sizes_if_it_fits(batch)) is None:
                continue
            if broken := trace.guards.broken():
                self.why_not = f"{broken[0].name} keeps changing"
                if not all(guard.is_mode for guard in broken):
                    self._drop(trace)
                continue
            outputs = self._replay(trace, batch, trace.named(sizes))
            if outputs is not NOT_REPLAYED:
                self.traces.sort(key=lambda each: each is not trace)
                return outputs
        return NOT_REPLAYED

    @torch.no_grad()
    def _replay(self, trace: Trace, batch: Batch, given: dict[str, int]) -> Any:
        program, tensors = trace.program, [batch.leaves[place] for place in trace.places]
        if self._is_broken(trace.on_arguments.broken(given)):
            return NOT_REPLAYED
        # The checks wait for the GPU, so all else goes first, for the values that they last read.
        guess = {**trace.latest_sizes, **given}
        is_likely = not trace.on_reads.broken(guess) and (
            program.checks is None or not program.tape.reads or self.recordings.find(trace, guess)
        )
        trace.load_state()
        recording = self._load(trace, tensors, guess) if is_likely else None
        assert program.checks is not None
        sizes, extremes = program.checks.run(
            dict(zip(program.arguments, tensors, strict=True)), given
        )
        if self._is_broken(trace.on_reads.broken(sizes)):
            return NOT_REPLAYED
        check_ids(extremes, sizes)
        if recording is None or sizes != guess:
            del recording  # or its pool would outlive a growth
            recording = self._load(trace, tensors, sizes)
        if not cache.are_current(recording.conversions):
            del recording
            self.recordings.convert_in_replays(trace)
            recording = self._load(trace, tensors, sizes)
        trace.latest_sizes = sizes
        results = recording.replay()
        if results.faults:
            flags = torch.stack(list(results.faults.values())).tolist()
            if any(flags):
                raise bad_id(list(results.faults)[flags.index(True)], sizes)
        # Autograd must know that the weights changed, or an older graph would use them unawares.
        torch.autograd.graph.increment_version(program.written)
        trace.counters.advance(sizes)
        return trace.effects.deliver(batch, results.tensors, sizes)

    def _load(self, trace: Trace, tensors: Sequence[torch.Tensor], sizes: Any) -> Any:
        try:
            recording = self.recordings.get(trace, tensors, sizes)
        except Exception as error:
            self._drop(trace)
            if isinstance(error, (CaptureError, torch.OutOfMemoryError)):
                raise
            raise explain(error) from error
        recording.load(tensors, sizes)
        return recording

    def _is_broken(self, line: str | None) -> bool:
        if line is not None:
            self.why_not = f"what it does at {line or 'some line'} differs from batch to batch"
        return line is not None

    def _drop(self, trace: Trace) -> None:
        self.traces.remove(trace)
        self.recordings.forget(trace)
