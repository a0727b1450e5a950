"""Keeps a size symbolic through `len(x)`, `int(batch.max())`, `float(n)` and `math.sqrt(n)`.

Python makes each of them give a plain number, which would tie a trace to one batch. So while a step
is traced, its functions load these names from twins that pass a symbol on, and do the same as the
originals with anything else. A function that is missed costs a replay, never a wrong result.
"""

import builtins
import contextlib
import dis
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from edgefuse.context import is_tracing_for_replay

_LIBRARIES = (
    "torch_geometric.",
    *(f"edgefuse.{each}" for each in ("nn", "ops", "graph.", "sampling", "harness")),
)
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_FLAG_BITS = int(sys.version_info >= (3, 11))
"""Since then, the lowest bit of the instruction's argument says that the global is to be called."""
_NUMBERS = (torch.SymInt, torch.SymFloat)


def _len(sized: Any, /) -> Any:
    method = getattr(type(sized), "__len__", None)
    return method(sized) if method and is_tracing_for_replay() else len(sized)


def _converter(kind: type, of_symbol: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_tracing_for_replay():
            return kind(*args, **kwargs)
        number = args[0].item() if isinstance(args[0], Tensor) else args[0]
        return of_symbol(number) if isinstance(number, _NUMBERS) else kind(number)

    return convert


def _isinstance(subject: Any, kinds: Any, /) -> bool:
    return isinstance(subject, kinds) or (
        isinstance(subject, _NUMBERS) and issubclass(subject.node.pytype, kinds)
    )


def _mathematical(original: Any, of_symbols: Callable[..., Any]) -> Callable[..., Any]:
    def twin(*args: Any) -> Any:
        is_symbolic = any(isinstance(each, _NUMBERS) for each in args)
        return of_symbols(*map(torch.sym_float, args)) if is_symbolic else original(*args)

    return twin


def _log(x: Any, base: Any = math.e) -> Any:
    log2 = _mathematical(math.log2, torch._sym_log2)  # type: ignore[attr-defined]
    return log2(x) / log2(base)


_MATH = {
    name: _mathematical(getattr(math, name), of_symbols)
    for name, of_symbols in {
        "sqrt": torch.sym_sqrt,
        "pow": pow,
        "log": _log,
        "log2": lambda x: _log(x, 2),
        "log10": lambda x: _log(x, 10),
    }.items()
}
_TWINS: dict[str, tuple[Any, Any]] = {
    "len": (len, _len),
    "int": (int, _converter(int, torch.sym_int)),
    "float": (float, _converter(float, torch.sym_float)),
    "isinstance": (isinstance, _isinstance),
    "math": (math, SimpleNamespace(**(vars(math) | _MATH))),
    **{name: (getattr(math, name), twin) for name, twin in _MATH.items()},
}


@contextlib.contextmanager
def keeping_sizes_symbolic(functions: Iterable[FunctionType]) -> Iterator[None]:
    """In these, and in PyG's and our own."""
    # They stay, since another thread may be inside a function when its code is put back.
    vars(builtins).update({_hidden(name): twin for name, (_, twin) in _TWINS.items()})
    originals = {function: function.__code__ for function in (*functions, *_library_functions())}
    try:
        for function, code in originals.items():
            function.__code__ = _with_twins(code, function.__globals__)
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _hidden(name: str) -> str:
    return f"<edgefuse {name}>"


def _library_functions() -> Iterator[FunctionType]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_LIBRARIES):
            members = list(vars(module).values())
            classes = [m for m in members if isinstance(m, type) and m.__module__ == name]
            for member in (*members, *(m for kind in classes for m in vars(kind).values())):
                if type(member) is property:
                    member = member.fget
                while type(member) in (FunctionType, staticmethod, classmethod):
                    if type(member) is FunctionType and member.__globals__ is vars(module):
                        yield member
                    member = getattr(member, "__wrapped__", None)


def _with_twins(code: CodeType, scope: dict[str, Any]) -> CodeType:
    constants = tuple(_with_twins(c, scope) if type(c) is CodeType else c for c in code.co_consts)
    if _TWINS.keys().isdisjoint(code.co_names):
        is_same = all(new is old for new, old in zip(constants, code.co_consts, strict=True))
        return code if is_same else code.replace(co_consts=constants)
    names, instructions = list(code.co_names), bytearray(code.co_code)
    for place in range(0, len(instructions), 2):
        if instructions[place] != _LOAD_GLOBAL or instructions[place - 2] == dis.EXTENDED_ARG:
            continue
        index, is_called = divmod(instructions[place + 1], 1 << _FLAG_BITS)
        original, _ = _TWINS.get(name := names[index], (None, None))
        # A type that is not called, as in `isinstance(n, int)`, must stay itself.
        is_swapped = original and (is_called or not isinstance(original, type))
        if is_swapped and scope.get(name, vars(builtins).get(name)) is original:
            names += [] if _hidden(name) in names else [_hidden(name)]
            if (argument := names.index(_hidden(name)) << _FLAG_BITS | is_called) < 256:
                instructions[place + 1] = argument
    return code.replace(co_consts=constants, co_names=tuple(names), co_code=bytes(instructions))
