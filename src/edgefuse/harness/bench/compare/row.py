"""One measurement of a sweep, and the CSV file that holds them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefuse.harness.bench.compare.plan import Trial
from edgefuse.harness.bench.report import MIB
from edgefuse.harness.bench.runner import Failure, Measurement
from edgefuse.writing import append_text, write_text

FORMAT_VERSION = 1

_PASSES = ("forward", "backward")
_CASE_COLUMNS = ("conv_type", "mode", "graph_mode", "precision", "dataset", "backend")
_SIZE_COLUMNS = ("num_nodes", "num_edges", "avg_node_degree")
_MAIN_FIGURES = ("forward_ms", "backward_ms", "forward_memory_mb", "backward_memory_mb")
_DETAILS = (
    "status",
    "reason",
    *(f"{name}_{figure}_ms" for name in _PASSES for figure in ("q1", "q3", "floor")),
    "relative_error",
    "checked_edges",
    "ran",
    "device",
    "format_version",
)


@dataclass(frozen=True)
class Row:
    trial: Trial
    dataset: str
    graph_mode: str
    precision: str
    outcome: Measurement | Failure
    # These are unknown where the graph did not load.
    num_nodes: int | None = None
    num_edges: int | None = None
    checked_edges: int | None = None
    floor_ms: tuple[float, ...] = ()

    @property
    def status(self) -> str:
        if isinstance(self.outcome, Failure):
            return self.outcome.label
        return "ok" if len(self.outcome.timings) == len(_PASSES) else "forward only"

    def figures(self) -> dict[str, float]:
        if isinstance(self.outcome, Failure):
            return {}
        figures = {"relative_error": self.outcome.relative_error or 0.0}
        passes = (_PASSES, self.outcome.timings, self.outcome.peak_bytes, self.floor_ms)
        for name, timing, peak_bytes, floor_ms in zip(*passes, strict=False):
            figures |= {
                f"{name}_ms": timing.median,
                f"{name}_q1_ms": timing.lower_quartile,
                f"{name}_q3_ms": timing.upper_quartile,
                f"{name}_floor_ms": floor_ms,
                f"{name}_memory_mb": peak_bytes / MIB,
            }
        return figures

    def labels(self) -> dict[str, Any]:
        """What was run."""
        return {
            "conv_type": self.trial.conv_type,
            "dataset": self.dataset,
            "graph_mode": self.graph_mode,
            "precision": self.precision,
            **self.trial.values,
        }


class CsvWriter:
    """Each row is written at once and whole, so a failed sweep keeps what it had finished."""

    def __init__(self, path: Path, trials: Sequence[Trial], mode: str, device: str) -> None:
        swept = dict.fromkeys(key for trial in trials for key in trial.values)
        columns = (*_CASE_COLUMNS, *_SIZE_COLUMNS, *_MAIN_FIGURES, *swept, *_DETAILS)
        self._path, self._columns = path, columns
        self._constants = {"mode": mode, "device": device, "format_version": FORMAT_VERSION}
        write_text(path, self._line(dict(zip(columns, columns, strict=True))))

    def write(self, row: Row) -> None:
        cells = self._constants | row.labels() | row.figures()
        cells |= {"backend": row.trial.backend, "status": row.status}
        cells |= {"num_nodes": row.num_nodes, "num_edges": row.num_edges}
        if row.num_nodes and row.num_edges is not None:
            cells["avg_node_degree"] = row.num_edges / row.num_nodes
        if isinstance(row.outcome, Failure):
            cells["reason"] = row.outcome.reason
        else:
            cells |= {"ran": "+".join(row.outcome.ran), "checked_edges": row.checked_edges}
        append_text(self._path, self._line({key: _cell(value) for key, value in cells.items()}))

    def _line(self, cells: dict[str, Any]) -> str:
        csv.DictWriter(line := io.StringIO(), self._columns).writerow(cells)
        return line.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such text as a formula; the apostrophe marks it as text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
