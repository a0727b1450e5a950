"""Names the kernels that were generated for a model after the lines of its source."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch_geometric.nn import MessagePassing

from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.program import Program
from edgefuse.compiler.trace.pending import LISTENERS, Launch
from edgefuse.compiler.trace.report import users_line
from edgefuse.nn._watched import is_watched

PREFIX = "generated: "


class Attribution:
    """Layers that compute the same share their kernels, whose label then names them all."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._running: list[nn.Module] = []
        self._places: dict[Program, dict[str, None]] = {}
        self._labelled: list[Executable] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile even a small graph is fused, as it is in a replay."""
        with ExitStack() as stack:
            for module in filter(is_watched, self._model.modules()):
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            LISTENERS.append(self._note)
            try:
                yield
            finally:
                LISTENERS.remove(self._note)
                for executable in self._labelled:
                    executable.label = None

    def label_kernels(self) -> None:
        """Call it after a whole step, when the backward passes are known too."""
        for program, places in self._places.items():
            backward = [executable for executable, _ in program._backward.values()]
            for direction, executables in (("forward", [program.forward]), ("backward", backward)):
                for whole in executables:
                    for part, _ in whole.parts():
                        part.label = f"{PREFIX}{'; '.join(places)}, {direction}"
                        self._labelled.append(part)

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _note(self, launch: Launch) -> None:
        place = users_line()
        # Within an outer fused module, the work that is launched may be an earlier layer's.
        if len(self._running) == 1:
            place = f"{_definition(self._running[0])} via {place}"
        self._places.setdefault(launch.program, {})[place] = None


def _definition(layer: nn.Module) -> str:
    """Of the method that has its per-edge work."""
    kind: Any = layer._unwatched_class
    has_message = isinstance(layer, MessagePassing) and kind.message is not MessagePassing.message
    method = inspect.unwrap(kind.message if has_message else kind.forward)
    code = method.__code__
    return f"{method.__qualname__} at {Path(code.co_filename).name}:{code.co_firstlineno}"
