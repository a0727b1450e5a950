"""Reads the tuner's winners, and finds the one that fits a call. docs/tuning.md has the format.

Each winner is a JSON file of its own, published by a rename, so that readers need no lock and a
damaged file costs one winner. The folder is read once in a process.
"""

import contextlib
import functools
import math
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse import context
from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.graph.capture import current_capture
from edgefuse.native import DTYPES
from edgefuse.native.kernels import REDUCTIONS
from edgefuse.native.toolchain import cache_dir
from edgefuse.stored import parse_json

FORMAT_VERSION = 1
KERNEL_REVISION = 1
"""Raise it when the kernels change so much that earlier winners no longer hold."""

_CPU: dict[str, tuple[Any, ...]] = {"chunk_size": ("auto", 16, 32, 64, 128, 256, 512, 1024)}
_GPU: dict[str, tuple[Any, ...]] = _CPU | {
    "strip_bytes": ("auto", 128, 256, 512, 1024),
    "schedule": ("auto", "strided", "spans", "clustered"),
    "block_work": ("auto", 0.25, 0.5, 2, 4),
    "tiles": ("auto", False, True),
}
TUNABLE = {"cpu": _CPU, "cuda": _GPU}
"""The settings of our native backends, each with its default first."""
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPES}
_NO_SETTINGS: Mapping[str, Any] = MappingProxyType({})
_SIZE_FACTOR = 1.25
_LARGEST_FILE = 2**16


class Statistics(NamedTuple):
    """Of a graph without its self-loops, so that adding or hiding them changes nothing."""

    num_src: int
    num_dst: int
    num_edges: int
    max_in_degree: int
    max_out_degree: int
    in_degree_by_edge: int
    """The mean length of the row that an edge is in. Hubs raise it above the mean degree."""
    out_degree_by_edge: int

    def reversed(self) -> "Statistics":
        return Statistics(*(self[place] for place in (1, 0, 2, 4, 3, 6, 5)))

    def distance(self, other: "Statistics") -> float:
        """The widest gap between the two, where 1 is the most that still counts as alike."""
        return max(
            abs(math.log((mine + 1) / (theirs + 1), factor))
            for mine, theirs, factor in zip(self, other, _ALIKE_WITHIN, strict=True)
        )


_ALIKE_WITHIN = (*[_SIZE_FACTOR] * 3, 2.0, 2.0, 1.5, 1.5)


class Winner(NamedTuple):
    card: str
    backend: str
    op: str
    dtype: str
    heads: int
    width: int
    graph: Statistics
    mode: str
    """"forward" or "train". One that was timed with its backward pass also serves the reverse."""
    settings: Mapping[str, Any]
    tuned_at: str


class Store(NamedTuple):
    winners: list[Winner]
    ignored: dict[Path, str]
    """The files that cannot be used, each with the reason."""


# By backend, op, dtype and row shape: each winner, with its graph in the direction that it fits.
_Index = dict[tuple[Any, ...], list[tuple[Statistics, Winner]]]
_index: _Index | None = None
OBSERVERS: list[Callable[[str, Graph, str, Tensor], None]] = []
"""Are shown each look-up, so that the tuner learns what a model runs."""


def stored_settings(backend: str, graph: Graph, op: str, like: Tensor) -> Mapping[str, Any]:
    """The settings that won for `op` on rows `like` these and a graph like this one; often none.

    It reads from the device only if a winner fits the graph's sizes, and then once for the graph.
    """
    for observer in OBSERVERS:
        observer(backend, graph, op, like)
    if not (index := _load_index() if _index is None else _index):
        return _NO_SETTINGS
    row = (like.size(1),) if like.dim() == 2 else row_shape(op, like.size(1), like.size(2))
    # Min runs the kernels of max, and is stored under its name.
    found = index.get((backend, "max" if op == "min" else op, DTYPE_NAMES.get(like.dtype), row), ())
    near = [each for each in found if _has_sizes_near(graph, each[0])]
    near = [each for each in near if each[1].card == card_name(graph.device)]
    if not near or graph._is_traced() or (statistics := statistics_of(graph)) is None:
        return _NO_SETTINGS
    tuned_on, best = min(near, key=lambda each: statistics.distance(each[0]))
    return best.settings if statistics.distance(tuned_on) <= 1 else _NO_SETTINGS


def _has_sizes_near(graph: Graph, tuned_on: Statistics) -> bool:
    def is_near(size: int, least: int, most: int) -> bool:
        return int(least / _SIZE_FACTOR) <= size <= most * _SIZE_FACTOR

    sources, destinations, edges = tuned_on[:3]
    with_loops = edges + min(sources, destinations)
    return (
        is_near(graph.num_src, sources, sources)
        and is_near(graph.num_dst, destinations, destinations)
        and is_near(graph._store.edge_index.size(1), edges, with_loops)
    )


def row_shape(op: str, heads: int, width: int) -> tuple[int, ...]:
    """A reduction treats its heads as one wide row."""
    return (heads * width,) if op in REDUCTIONS else (heads, width)


def statistics_of(graph: Graph) -> Statistics | None:
    """Shared by all the views of a graph. None under a capture, unless they are already known."""
    store = graph._store

    def measure() -> Statistics | None:
        if current_capture(store.device) is not None:
            return None
        src, dst = store.edge_index
        counted = (src != dst).int()
        figures = []
        for ids, count in ((dst, store.num_dst), (src, store.num_src)):
            degrees = counted.new_zeros(max(count, 1)).index_add_(0, ids, counted).long()
            figures += [degrees.max(), degrees.square().sum(), degrees.sum()]
        max_in, in_squares, edges, max_out, out_squares, _ = torch.stack(figures).tolist()
        by_edge = (round(squares / max(edges, 1)) for squares in (in_squares, out_squares))
        return Statistics(store.num_src, store.num_dst, edges, max_in, max_out, *by_edge)

    statistics = store.derived(Statistics, measure)
    return statistics.reversed() if statistics and graph._is_reversed else statistics


def card_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()}, {torch.get_num_threads()} thread(s)"


@functools.cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def tuning_dir() -> Path:
    chosen = os.environ.get("EDGEFUSE_TUNING_DIR")
    return Path(chosen).expanduser().absolute() if chosen else cache_dir() / "tuning"


def winners_dir() -> Path:
    return tuning_dir() / "winners"


def reload() -> None:
    """Has the next call read the folder again."""
    _set_index(None)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """No call finds a winner, so that the tuner times the rules and not an earlier result."""
    previous = _index
    _set_index({})
    try:
        yield
    finally:
        _set_index(previous)


def _set_index(index: _Index | None) -> None:
    global _index
    _index = index
    context.generation += 1


def _load_index() -> _Index:
    global _index
    winners, ignored = read_store()
    index: _Index = {}
    # Of winners that are equally near, the first counts, and that is the latest.
    for winner in sorted(winners, key=lambda winner: winner.tuned_at, reverse=True):
        row = row_shape(winner.op, winner.heads, winner.width)
        found = index.setdefault((winner.backend, winner.op, winner.dtype, row), [])
        found.append((winner.graph, winner))
        if winner.mode == "train":
            found.append((winner.graph.reversed(), winner))
    _index = index
    if ignored:
        (path, reason), *others = ignored.items()
        more = f", and {len(others)} more that gnn-info lists" if others else ""
        warnings.warn(
            f"edgefuse ignores the tuned settings in {path} ({reason}){more}. "
            "Tune again, or delete the file.",
            RuntimeWarning,
            stacklevel=2,
        )
    return index


def read_store() -> Store:
    store = Store([], {})
    try:
        paths = sorted(path for path in winners_dir().iterdir() if path.suffix == ".json")
    except (FileNotFoundError, NotADirectoryError):
        return store
    except OSError as error:
        return Store([], {winners_dir(): f"unreadable: {error.strerror}"})
    for path in paths:
        try:
            store.winners.append(read_winner(path))
        except FileNotFoundError:  # another process has just removed it
            continue
        except OSError as error:
            store.ignored[path] = f"unreadable: {error.strerror}"
        except ValueError as error:
            store.ignored[path] = str(error)
    return store


def read_winner(path: Path) -> Winner:
    """A ValueError says why the file is damaged or outdated."""
    with path.open("rb") as file:
        fields = parse_json(file.read(_LARGEST_FILE), FORMAT_VERSION)
    try:
        if fields["kernel_revision"] != KERNEL_REVISION:
            raise InputError("outdated: tuned for other kernels")
        winner = Winner(*(fields[name] for name in Winner._fields))
        winner = winner._replace(
            graph=Statistics(**fields["graph"]), settings=MappingProxyType({**fields["settings"]})
        )
        _check(winner)
    except InputError:
        raise
    except KeyError as error:
        raise ValueError(f"damaged: it has no {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"damaged: {error}") from error
    return winner


def _check(winner: Winner) -> None:
    sizes = (winner.heads, winner.width, *winner.graph)
    if not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
        raise ValueError("a size is not a count")
    if not all(type(text) is str for text in (winner.card, winner.op, winner.tuned_at)):
        raise ValueError("a name is not text")
    if winner.backend not in ("cpu", "cuda") or winner.dtype not in DTYPE_NAMES.values():
        raise ValueError(f"there are no kernels for {winner.dtype!r} on {winner.backend!r}")
    declared = TUNABLE[winner.backend]
    for name, value in winner.settings.items():
        if not any(
            value == known and type(value) is type(known) for known in declared.get(name, ())
        ):
            raise InputError(f"outdated: {winner.backend!r} does not take {name}={value!r}")
