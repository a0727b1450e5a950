"""Compiles a padded step with Inductor, masks included, once for all capacities."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from edgefuse.cuda_graphs.padding.sizes import Size, Sizes, evaluate
from edgefuse.cuda_graphs.padding.tracer import new_symbol


def options_of(functions: Iterable[Any]) -> dict[str, Any] | None:
    """Those that `torch.compile` was given for one of these; None if it has not used Inductor."""
    for function in functions:
        if (read := vars(function).get("get_compiler_config")) and (given := read()):
            defaults = torch._inductor.config.get_config_copy()
            changed = {key: value for key, value in given.items() if value != defaults[key]}
            return changed | {"triton.cudagraphs": False}
    return None


class Compiled:
    """`function(tensors, capacities)`. The first tensors have these shapes, and the rest stay."""

    def __init__(
        self,
        function: Callable[[Sequence[Tensor], Sizes], list[Tensor]],
        examples: Sequence[Tensor],
        shapes: Sequence[tuple[Size, ...]],
        capacities: Sizes,
        options: dict[str, Any],
    ) -> None:
        from torch._inductor.compile_fx import compile_fx  # a slow import

        self._names, self._shapes = list(capacities), ShapeEnv()
        fakes = FakeTensorMode(shape_env=self._shapes)
        symbols = {k: new_symbol(self._shapes, k, v, is_size=True) for k, v in capacities.items()}
        inputs: list[Any] = list(symbols.values())
        for k, example in enumerate(examples):
            if k < len(shapes) and shapes[k] != example.shape:
                with fakes:
                    shape = [evaluate(size, symbols) for size in shapes[k]]
                    inputs.append(torch.empty(shape, dtype=example.dtype, device=example.device))
            else:
                inputs.append(fakes.from_tensor(example, static_shapes=True))

        def flat(*given: Any) -> list[Tensor]:
            return function(given[len(symbols) :], dict(zip(symbols, given, strict=False)))

        module = make_fx(flat, tracing_mode="symbolic")(*inputs)
        vars(module).pop("shape_env", None)  # Inductor's cache could not pickle it
        with tracing(TracingContext(fakes)):
            self._run: Any = compile_fx(module, inputs, config_patches=options)
        self._guards = self._shapes.produce_guards_expression(list(symbols.values()))

    def takes(self, capacities: Sizes) -> bool:
        """Inductor may have assumed, say, that offsets fit in 32 bits."""
        numbers = [capacities[name] for name in self._names]
        return not self._guards or self._shapes.evaluate_guards_expression(self._guards, numbers)

    def __call__(self, tensors: Sequence[Any], capacities: Sizes) -> list[Tensor]:
        return list(self._run(*(capacities[name] for name in self._names), *tensors))
