"""Decides, call by call, whether a step runs eagerly, is captured, or is replayed."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree as pytree

from edgefuse.cuda_graphs.batch import Batch, flatten
from edgefuse.cuda_graphs.capturing import on_stream
from edgefuse.cuda_graphs.errors import NOT_REPLAYED, CaptureError, HostRandomError, NewStateError
from edgefuse.cuda_graphs.optimizers import parameters_of
from edgefuse.cuda_graphs.pattern import History, Pattern, is_data
from edgefuse.cuda_graphs.recording import Arguments, Recording
from edgefuse.cuda_graphs.state.guards import Guards
from edgefuse.cuda_graphs.state.process import survey_of
from edgefuse.cuda_graphs.state.reach import Reference, without_other_threads
from edgefuse.cuda_graphs.state.survey import Survey
from edgefuse.graph import cache
from edgefuse.graph.capture import Addresses

if TYPE_CHECKING:
    from edgefuse.cuda_graphs.changing.padded_step import PaddedStep

P = ParamSpec("P")
R = TypeVar("R")

_RESTLESS_CALLS = 10
_MOST_MODES = 4
"""Enough for `train()` and `eval()`, with and without gradients to add to."""
_TRIES = 5
_MOST_ODD_BATCHES = 2
"""In a row, before the recordings for one size give their memory back."""
_EARLY_TRACES = 6
_CALLS_BETWEEN_LATE_TRACES = 1000


def capture(
    step: Callable[P, R], *, optimizer: Optimizer | None = None, warmup: int = 3
) -> Callable[P, R]:
    """Wraps a whole training step, so that it is replayed as a CUDA graph.

    The first `warmup` calls are real, eager steps. After them, tensor arguments are copied into
    static buffers, the step's Python code no longer runs, and its outputs are cloned. It is
    recorded again if a mode, or a tensor or graph that it reads, is replaced. Step a learning-rate
    scheduler outside. A step that does not use a GPU runs as it is.

    The arguments may change in size: tensors, containers of them, graphs, and PyG's `Data`, `Batch`
    and `HeteroData`. They are then padded, in a way that no result shows. Where that is not
    certain, the step runs eagerly, and one warning names the line.

    Raises:
        CaptureError: from the first call after the warm-up, if the arguments have kept their sizes
            and a replay would not repeat the step.
        IndexError: for an id that is out of range. It is a `ValueError` too.

    >>> step = ef.capture(lambda x: ef.aggregate(graph, x).sum())
    >>> totals = [step(x) for _ in range(5)]
    """
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}; pass it uncalled")
    if not isinstance(warmup, int) or warmup < 1:
        raise ValueError(f"warmup is {warmup!r}, but must be 1 or more: a first step creates state")
    if not torch.cuda.is_available():
        return step
    runner = Runner(step, optimizer, warmup)

    @functools.wraps(step)
    def captured(*args: P.args, **kwargs: P.kwargs) -> R:
        return runner.run((args, kwargs))

    return captured


class Runner:
    """With `on_cpu` it pads all the same, but records nothing. That is for tests."""

    def __init__(
        self,
        step: Callable[..., Any],
        optimizer: Optimizer | None,
        warmup: int,
        on_cpu: bool = False,
    ) -> None:
        self._step = step
        self._optimizers = [] if optimizer is None else [optimizer]
        self._warmup_left = warmup
        self._stream: torch.cuda.Stream | None = None
        self._uses_gpu = self._on_cpu = on_cpu
        self._history = History()
        self._recordings: list[Recording] = []
        """Of the step as it is, while its arguments keep their sizes."""
        self.padded: PaddedStep | None = None
        self._warmed_for = [Guards([])]
        """How things stood when the step last ran, in each mode. Only then is it safe to record."""
        self._conversions: cache.Uses = {}
        self._edited_arguments: set[int] = set()
        self._counters: list[Reference] = []
        self._changes_in_a_row = self._other_sizes_in_a_row = 0
        self._tries_left = _TRIES
        self._num_traces = self._calls_since_trace = self._misses_since_trace = 0
        self._has_warned = False

    def run(self, arguments: Arguments) -> Any:
        if self._warmup_left:
            return self._warm_up(arguments)
        if not self._uses_gpu:
            return self._step(*arguments[0], **arguments[1])
        self._calls_since_trace += 1
        if recording := self._loaded_recording(arguments):
            self._changes_in_a_row = 0
            return recording.replay(arguments)
        outputs = NOT_REPLAYED
        try:
            outputs = self._replay_or_record(arguments)
        except CaptureError as error:
            self._refuse(error)
        if outputs is NOT_REPLAYED:
            return self._run_eagerly(arguments)
        self._changes_in_a_row = 0
        return outputs

    def _loaded_recording(self, arguments: Arguments) -> Recording | None:
        fitting = [each for each in self._recordings if each.takes(arguments)]
        self._other_sizes_in_a_row = 0 if fitting else self._other_sizes_in_a_row + 1
        if self._other_sizes_in_a_row > _MOST_ODD_BATCHES:
            self._recordings.clear()
        for recording in fitting:
            if not recording.guards.broken() and recording.load(arguments):
                return recording
            if not recording.guards.are_for_another_mode():
                self._recordings.remove(recording)
        return None

    def _replay_or_record(self, arguments: Arguments) -> Any:
        batch = flatten(arguments)
        if self.padded and (outputs := self.padded.replay(batch)) is not NOT_REPLAYED:
            return outputs
        if not self._tries_left:
            return NOT_REPLAYED
        pattern = self._history.observe(batch)
        if all(broken := [guards.broken() for guards in self._warmed_for]):
            self._count_change(broken[0][0].name)
            self._note_run(self._warmed_for[0].renewed())
            return NOT_REPLAYED
        if self._on_cpu or self._num_traces or not self._history.is_fixed:
            return self._trace(batch, pattern) if self._is_time_to_trace() else NOT_REPLAYED
        try:
            return self._record(arguments).replay(arguments)
        except HostRandomError:
            raise
        except CaptureError as error:
            # A trace needs no wait for a boolean mask, or for a size that is read from a tensor.
            with contextlib.suppress(CaptureError):
                return self._trace(batch, pattern)
            self._num_traces = 0
            raise error

    def _record(self, arguments: Arguments) -> Recording:
        assert self._stream is not None
        del self._recordings[_MOST_MODES - 1 :]
        # Edges that changed once will again, so those are converted in every replay.
        current = {key: use for key, use in self._conversions.items() if cache.are_current([use])}
        setting = (self._optimizers, self._stream, current, self._edited_arguments)
        with _autocast_cache_off():
            recording = Recording(self._step, arguments, *setting)
        self._recordings.insert(0, recording)
        self._note_run(recording.guards)
        self._conversions = recording.conversions
        self._tries_left = _TRIES
        if not recording.load(arguments):
            raise RuntimeError("another thread changed an edge_index while the step was using it")
        return recording

    def _is_time_to_trace(self) -> bool:
        """A trace takes as long as many steps, so one odd batch gets none, and they grow rare."""
        self._misses_since_trace += 1
        if self._num_traces < _EARLY_TRACES:
            return not self._num_traces or self._misses_since_trace > 1
        if self.padded and self._misses_since_trace == _RESTLESS_CALLS:
            self._warn(self.padded.why_not)
        return self._calls_since_trace >= _CALLS_BETWEEN_LATE_TRACES

    def _trace(self, batch: Batch, pattern: Pattern) -> Any:
        from edgefuse.cuda_graphs.changing.padded_step import (
            PaddedStep,  # it imports PyTorch's compiler
        )

        device = self._stream.device if self._stream else torch.device("cpu")
        setting = (self._optimizers, self._counters, device, self._stream)
        self.padded = self.padded or PaddedStep(self._step, *setting)
        self._num_traces += 1
        self._calls_since_trace = self._misses_since_trace = 0
        with _autocast_cache_off():
            self._note_run(self.padded.add_trace(batch, pattern).guards)
        outputs = self.padded.replay(batch)
        self._tries_left = _TRIES
        return outputs

    def _refuse(self, error: CaptureError) -> None:
        """Another thread may have drawn the random numbers, and state is made only once."""
        is_beside_threads = isinstance(error, HostRandomError) and threading.active_count() > 1
        if self._history.is_fixed and not (is_beside_threads or self._num_traces):
            raise error
        if isinstance(error, NewStateError) and self._tries_left == _TRIES:
            self._tries_left = 2
        self._tries_left = (
            self._tries_left - 1 if is_beside_threads or isinstance(error, NewStateError) else 0
        )
        if not self._tries_left:
            self._warn(error.cause.replace("it ", "it, or another thread, ", is_beside_threads))

    def _note_run(self, guards: Guards) -> None:
        others = [each for each in self._warmed_for if each.are_for_another_mode()]
        self._warmed_for = [guards, *others][:_MOST_MODES]

    def _count_change(self, what: str) -> None:
        self._changes_in_a_row += 1
        if self._changes_in_a_row == _RESTLESS_CALLS:
            self._warn(f"{what} changes at every call, which a CUDA graph cannot follow")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the step runs eagerly, because {reason}", RuntimeWarning, stacklevel=2)

    def _warm_up(self, arguments: Arguments) -> Any:
        self._history.observe(flatten(arguments))
        leaves = pytree.tree_leaves(arguments)
        # A version does not show every edit, such as one through `.data`.
        before = {i: leaf.clone() for i, leaf in enumerate(leaves) if _is_dense_gpu_data(leaf)}
        start = Survey(self._step, []) if self._warmup_left == 1 else None
        outputs = self._run_eagerly(arguments)
        if start:
            self._counters = without_other_threads(start.changed_constants())
        self._edited_arguments |= {i for i, old in before.items() if _differ(old, leaves[i])}
        self._warmup_left -= 1
        if self._uses_gpu and not self._warmup_left:
            survey = survey_of(self._step, arguments, self._optimizers)
            self._note_run(survey.guards(Addresses([])).modes())
        return outputs

    def _run_eagerly(self, arguments: Arguments) -> Any:
        """On the stream that will be captured, since autograd remembers where it first ran."""
        if not (self._tries_left or self._recordings):
            return self._step(*arguments[0], **arguments[1])
        if self._stream is None and not self._on_cpu:
            leaves = [*flatten(arguments).leaves, *parameters_of(self._optimizers)]
            gpus = (leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda)
            self._stream = torch.cuda.Stream(next(gpus, None))
        device = self._stream.device if self._stream else None
        allocations = _count_allocations(device)
        notice = functools.partial(self._notice, threading.get_ident())
        with (
            register_optimizer_step_pre_hook(notice),
            on_stream(self._stream),
            _autocast_cache_off(),
            cache.listing_uses() as uses,
        ):
            outputs = self._step(*arguments[0], **arguments[1])
        self._conversions = {
            key: use for key, use in uses.items() if use.conversion.store.device == device
        }
        self._uses_gpu |= _count_allocations(device) > allocations
        return outputs

    def _notice(self, thread: int, optimizer: Optimizer, *_: Any) -> None:
        if thread == threading.get_ident() and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)


def _is_dense_gpu_data(leaf: Any) -> bool:
    return is_data(leaf) and leaf.is_cuda and leaf.layout == torch.strided


def _differ(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and not ((old == new) | (old.isnan() & new.isnan())).all()


def _count_allocations(device: torch.device | None) -> int:
    return torch.cuda.memory_stats(device).get("allocation.all.allocated", 0) if device else 0


@contextlib.contextmanager
def _autocast_cache_off() -> Iterator[None]:
    """A cached cast of a weight would be left out of the graph, and then be stale in a replay."""
    previous = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(previous)
