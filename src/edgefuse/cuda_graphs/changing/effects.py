"""What a traced step leaves behind in Python: its outputs, gradients, attributes and edits."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.batch import Batch
from edgefuse.cuda_graphs.errors import CaptureError
from edgefuse.cuda_graphs.padding.sizes import Sizes, evaluate, is_symbolic
from edgefuse.cuda_graphs.padding.tape import Value
from edgefuse.cuda_graphs.padding.tracer import Tracer
from edgefuse.cuda_graphs.pattern import Withheld
from edgefuse.cuda_graphs.state.reach import Reference
from edgefuse.cuda_graphs.state.survey import TRACED, holds_traced
from edgefuse.graph import Graph


class Effects:
    """`arguments` and `trained` go by their places among a batch's leaves."""

    def __init__(
        self,
        tracer: Tracer,
        outputs: Batch,
        assignments: list[tuple[Reference, Any]],
        arguments: dict[int, Value],
        trained: dict[int, Any],
    ) -> None:
        def on_tape(item: Any) -> Any:
            return tracer.value_of(item) if isinstance(item, Tensor) else tracer.expression(item)

        _check_outputs(outputs)
        self._outputs, self._results = outputs, list(map(on_tape, outputs.leaves))
        self._assignments: list[tuple[Reference, Any]] = []
        self._new_gradients: dict[Value, Tensor] = {}
        """Outside the recordings' shared memory, since they outlast the next replay."""
        for reference, new in assignments:
            item = on_tape(new) if isinstance(new, TRACED) else new
            if type(item) is Value and isinstance(reference.parent, Tensor):
                buffer = torch.empty_like(reference.parent, dtype=item.dtype)
                item = self._new_gradients.setdefault(item, buffer)
            self._assignments.append((reference, item))
        self._gradients = {k: on_tape(x.grad) for k, x in trained.items() if x.grad is not None}
        self._edited = {k: value for k, value in arguments.items() if value.memory.writers}

        items = [*self._results, *(item for _, item in self._assignments)]
        items += [*self._gradients.values(), *self._edited.values()]
        self._delivered = [each for each in items if type(each) is Value]
        self.numbers = list(filter(is_symbolic, items))
        self.values = [*self._delivered, *self._new_gradients]

    def keep(self, tensors: dict[Value, Tensor]) -> dict[Value, Tensor]:
        """At the end of a recording: stores the gradients, and returns what `deliver` needs."""
        if gradients := self._new_gradients:
            torch._foreach_copy_(list(gradients.values()), [tensors[value] for value in gradients])
        return {value: tensors[value] for value in self._delivered}

    def deliver(self, batch: Batch, tensors: dict[Value, Tensor], sizes: Sizes) -> Any:
        """After a replay: does in Python what the step would, and returns its outputs."""

        def real(item: Any) -> Any:
            if type(item) is not Value:
                return evaluate(item, sizes)
            return item.trimmed(tensors[item], sizes).clone()

        for place, value in self._edited.items():
            batch.leaves[place].detach().copy_(value.trimmed(tensors[value], sizes))
        for place, value in self._gradients.items():
            batch.leaves[place].grad = real(value)
        for reference, item in self._assignments:
            reference.assign(item if isinstance(item, Tensor) else real(item))
        return self._outputs.rebuilt(list(map(real, self._results)))


def _check_outputs(outputs: Batch) -> None:
    graphs = [leaf for leaf in outputs.leaves if type(leaf) is Graph]
    for leaf in (*graphs, *(outputs.leaves[k] for k in outputs.innermost())):
        if type(leaf) in (Graph, Withheld) or (not isinstance(leaf, TRACED) and holds_traced(leaf)):
            raise CaptureError(f"it returns a {type(leaf).__name__}; return tensors instead")
