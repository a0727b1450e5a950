"""The error for a user's mistake, and the wording that such errors share."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch


class InputError(ValueError):
    """A flag, file or setting cannot be used. Commands print it as one line, with no traceback."""


@contextmanager
def blame(place: object, kind: type[ValueError] = InputError) -> Iterator[None]:
    """Put the name of a file or key in front of an ``InputError`` raised inside."""
    try:
        yield
    except InputError as error:
        raise kind(f"{place}: {error}") from error


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """Name the choice nearest to ``wrong``, or list them all if none is near."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(wrong).lower(), names, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def require_choice(what: str, name: str, choices: Collection[str]) -> str:
    if name not in choices:
        raise InputError(f"unknown {what} {name!r}; {suggest(name, choices)}")
    return name


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError, and so does CUDA outside PyTorch's.
    signs = ("DefaultCPUAllocator", "CUDA error: out of memory")
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)
