"""Finds the graphs that a sweep names."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.bench.graphs import GraphSource
from edgefuse.harness.config.sweep import Folder, Sweep
from edgefuse.resources import resource_dir

_YAML_SUFFIXES = (".yaml", ".yml")
# turbo-gnn's sweeps name this folder. Here its data sets are shipped in `main`.
_GRAPHLAND_REMAINING = Path("configs/datasets/graphland_remaining")
_REMAINING_IN_MAIN = ["artnet-exp", "city-roads-L", "pokec-regions", "web-fraud"]
# The rest of GraphLand, which `main` leaves out. They load by name.
_WITHOUT_CONFIG = ("artnet-views", "web-topics", "web-traffic")


def sweep_sources(sweep: Sweep) -> list[GraphSource]:
    settings, beside = sweep.datasets, Path(sweep.origin).parent
    references: list[str] = []
    from_pyg: list[str] = []
    with blame(sweep.origin):
        for name, folder in settings.dirs.items():
            if folder.all or folder.choices:
                with blame(f"datasets.dirs.{name}"):
                    path = Path(settings.base_path).expanduser() / name
                    files, names = _graphs_in(path, folder, beside)
                    references += map(str, files)
                    from_pyg += names
        for name in settings.names:
            is_beside = not Path(name).exists() and (beside / name).is_file()
            references.append(str(beside / name) if is_beside and "." in name else name)
        with blame("datasets"):
            sources = named_sources(references)
            taken = {_plain(source.name) for source in sources}
            sources += [GraphSource.from_pyg(n) for n in dict.fromkeys(from_pyg) if n not in taken]
            for size in dict.fromkeys(settings.random):
                name = f"random-{size.num_nodes}x{size.avg_degree}"
                sources.append(GraphSource.random(name, size.num_nodes, size.avg_degree))
            if not sources:
                raise InputError("names no graph; give a folder `all: true` or `choices`")
    return sources


def named_sources(references: Sequence[str]) -> list[GraphSource]:
    """Each is named after its file, or by its whole path where two would share a name."""
    files = {os.path.realpath(each) if os.path.isfile(each) else each: each for each in references}
    stems = {reference: _stem(Path(reference)) for reference in files.values()}
    uses = Counter(stems.values())
    return [
        GraphSource.named(stem if uses[stem] == 1 else reference, reference)
        for reference, stem in stems.items()
    ]


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _graphs_in(path: Path, folder: Folder, beside: Path) -> tuple[list[Path], list[str]]:
    """The files, and the names of the data sets that have none."""
    main = resource_dir("configs") / "datasets" / "main"
    try:
        path = _locate(path, beside)
    except InputError:
        if path != _GRAPHLAND_REMAINING:
            raise
        path, folder = main, Folder(choices=_REMAINING_IN_MAIN if folder.all else folder.choices)
    if folder.all or not path.samefile(main):
        return _files_of(path, folder), []
    shipped = [name for name in folder.choices if _plain(name) not in _WITHOUT_CONFIG]
    others = [name for name in map(_plain, folder.choices) if name in _WITHOUT_CONFIG]
    return _files_of(path, Folder(choices=shipped)), others


def _locate(folder: Path, beside: Path) -> Path:
    """From the working folder, else from the sweep's own, else among the shipped configs."""
    roots = [Path(), beside]
    if folder.parts[:1] == ("configs",):
        roots.append(resource_dir("configs").parent)
    for root in roots:
        if (root / folder).is_dir():
            return root / folder
    siblings = [path.name for root in roots for path in (root / folder.parent).glob("*/")]
    hint = f"; {suggest(folder.name, sorted(set(siblings)))}" if siblings else ""
    raise InputError(f"no folder {folder}{hint}")


def _files_of(path: Path, folder: Folder) -> list[Path]:
    files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
    # Beside YAML files, the others are the tables that those name.
    configs = [file for file in files if file.suffix.lower() in _YAML_SUFFIXES]
    if folder.all:
        if graphs := configs or [file for file in files if file.suffix.lower() != ".md"]:
            return graphs
        raise InputError(f"{path} has no data set config and no graph file")

    by_name = {_stem(file).removeprefix("pyg_"): file for file in files + configs}
    by_name |= {_stem(file): file for file in files + configs}
    by_plain_name = {_plain(name): file for name, file in by_name.items()}
    chosen = []
    for choice in folder.choices:
        file = by_name.get(choice, path / choice)
        if not file.is_file() and _plain(choice) not in by_plain_name:
            raise InputError(f"choices: {path} has no {choice!r}; {suggest(choice, by_name)}")
        chosen.append(file if file.is_file() else by_plain_name[_plain(choice)])
    return chosen
