"""One captured run of a step, with the buffers that its replays read and write."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from edgefuse.compiler.trace.ids import storage_of
from edgefuse.cuda_graphs.capturing import capturing
from edgefuse.cuda_graphs.errors import CaptureError, explain
from edgefuse.cuda_graphs.optimizers import (
    LearningRates,
    parameters_of,
)
from edgefuse.cuda_graphs.pattern import is_data, is_same
from edgefuse.cuda_graphs.state.memory import hold_all_tensors
from edgefuse.cuda_graphs.state.process import no_host_random, survey_of
from edgefuse.graph import cache
from edgefuse.graph.checks import check_bounds
from edgefuse.graph.store import outside_inference_mode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Recording:
    def __init__(
        self,
        step: Callable[..., Any],
        arguments: Arguments,
        optimizers: Sequence[Optimizer],
        stream: torch.cuda.Stream,
        conversions: cache.Uses,
        edited: Collection[int],
    ) -> None:
        """`conversions` must be current. `edited` lists the arguments that eager steps changed."""
        self._device = stream.device
        leaves, self._structure = pytree.tree_flatten(arguments)
        self._inputs = [self._static_copy(leaf) if is_data(leaf) else leaf for leaf in leaves]
        buffers = {i: leaf._version for i, leaf in enumerate(self._inputs) if is_data(leaf)}
        self._rates = LearningRates(optimizers, self._device)
        self._parameters = parameters_of(optimizers)
        self._graph = torch.cuda.CUDAGraph()

        args, kwargs = pytree.tree_unflatten(self._inputs, self._structure)
        survey = survey_of(step, [leaf for leaf in leaves if not is_data(leaf)], optimizers)
        tensors = hold_all_tensors(survey.tensors)
        try:
            with (
                capturing(self._graph, stream) as capture,
                self._rates.in_use(),
                cache.offering(conversions, capture) as self.conversions,
                no_host_random(),
            ):
                self._outputs = pytree.tree_map_only(Tensor, Tensor.detach, step(*args, **kwargs))
                self._check_outputs()
                touched = capture.addresses()
        except Exception as error:
            survey.undo()
            if isinstance(error, (CaptureError, torch.OutOfMemoryError)):
                raise
            raise explain(error) from error
        # A reused conversion stands for ids that the recording therefore need not read.
        touched.add(array for use in self.conversions.values() for array in use.arrays)
        self.guards = survey.guards(touched)
        self._gradients = survey.gradients(touched)
        self._assignments = survey.undo()
        self._held = [each for each in tensors if touched.touch(each[1])]
        self._edited = [
            i
            for i, version in buffers.items()
            if i in edited or self._inputs[i]._version != version
        ]
        unedited = {storage_of(self._inputs[i]) for i in buffers if i not in self._edited}
        self._bounds = [each for each in capture.asserted if storage_of(each.values) in unedited]
        capture.asserted.clear()

    def takes(self, arguments: Arguments) -> bool:
        leaves, structure = pytree.tree_flatten(arguments)
        return structure == self._structure and all(map(_can_stand_for, self._inputs, leaves))

    def load(self, arguments: Arguments) -> bool:
        """Gets a replay ready. False if an `edge_index` no longer holds the recorded edges."""
        for static, leaf in zip(self._inputs, pytree.tree_leaves(arguments), strict=True):
            if is_data(static):
                static.copy_(leaf)
        self._gradients.load()
        self._rates.upload()
        # Last, because these wait for the GPU, which is then idle until the replay starts.
        check_bounds(*self._bounds)
        return cache.are_current(list(self.conversions.values()))

    def replay(self, arguments: Arguments) -> Any:
        self._graph.replay()
        if self._edited:
            leaves = pytree.tree_leaves(arguments)
            for position in self._edited:
                leaves[position].copy_(self._inputs[position])
        for reference, value in self._assignments:
            reference.assign(value)
        # Autograd must know that the weights changed, or an older graph would use them unawares.
        torch.autograd.graph.increment_version(self._parameters)
        return pytree.tree_map_only(Tensor, Tensor.clone, self._outputs)

    def _static_copy(self, tensor: Tensor) -> Tensor:
        if tensor.device != self._device:
            raise CaptureError(f"a tensor argument is on {tensor.device}, not on {self._device}")
        return outside_inference_mode(tensor.clone)

    def _check_outputs(self) -> None:
        for output in pytree.tree_leaves(self._outputs):
            if isinstance(output, Tensor) and output.device != self._device:
                raise CaptureError(f"it returns a tensor on {output.device}, not on {self._device}")


def _can_stand_for(static: Any, given: Any) -> bool:
    if is_data(static) and is_data(given):
        return (given.shape, given.dtype) == (static.shape, static.dtype)
    return is_same(static, given)
