"""What the host must know before a replay: the integers that the step reads, and that ids are good.

The few operations behind them run on the batch as it came, with one read-back for all. The host
queues them while the previous replay still runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.errors import BadIdError
from edgefuse.cuda_graphs.padding.frame import IdUse
from edgefuse.cuda_graphs.padding.sizes import Sizes, evaluate, names_in
from edgefuse.cuda_graphs.padding.tape import Call, Read, Tape, Value, flat, run_as_traced

Extremes = list[tuple[IdUse, int]]


class Checks:
    def __init__(self, tape: Tape, id_uses: Sequence[IdUse], device: torch.device) -> None:
        asked: list[Read | IdUse] = [*tape.reads, *id_uses]
        calls = {call for each in asked for call in tape.slice(each.value, each.position) or ()}
        self._events = sorted([*asked, *calls], key=lambda e: (e.position, isinstance(e, Call)))
        self._names = {call: names_in(*flat(call.as_traced.values())) for call in calls}
        used = {*(each.value for each in asked), *(v for call in calls for v in call.inputs)}
        self._outside = {value: tensor for value, tensor in tape.outside.items() if value in used}
        self._device = device

    def run(self, arguments: dict[Value, Tensor], given: Sizes) -> tuple[Sizes, Extremes]:
        """The sizes with those that were read, and the lowest and the highest of each use's ids."""
        sizes, extremes = dict(given), Extremes()
        if not self._events:
            return sizes, extremes
        tensors = self._outside | arguments
        waiting: list[tuple[Any, Tensor]] = []

        def read_back() -> None:
            numbers = torch.stack([each for _, each in waiting]).tolist() if waiting else []
            for (event, _), number in zip(waiting, numbers, strict=True):
                if type(event) is Read:
                    sizes[event.name] = int(number)
                else:
                    extremes.append((event, number))
            waiting.clear()

        with torch.no_grad(), torch._C._DisableAutocast():
            for event in self._events:
                if isinstance(event, Call):
                    if not self._names[event] <= sizes.keys():
                        read_back()
                    run_as_traced(event, tensors, sizes)
                elif isinstance(event, Read):
                    waiting.append((event, tensors[event.value].to(self._device).view(())))
                elif (ids := event.ids_in(tensors[event.value])).numel():
                    waiting += [(event, each) for each in torch.aminmax(ids.to(self._device))]
            read_back()
        return sizes, extremes


def check_ids(extremes: Extremes, sizes: Sizes) -> None:
    for use, found in extremes:
        size = evaluate(use.size, sizes)
        if not -size * use.wraps <= found < size:
            raise bad_id(use, sizes, found)


def bad_id(use: IdUse, sizes: Sizes, found: int | str = "a value") -> BadIdError:
    allowed = f"the allowed range [0, {evaluate(use.size, sizes) - 1}]"
    return BadIdError(f"the ids that {use.line} uses hold {found}, outside {allowed}")
