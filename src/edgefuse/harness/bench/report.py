"""A benchmark's results as a table and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from edgefuse.harness.bench.runner import Benchmark, Failure, Measurement
from edgefuse.harness.config.device import gpu_name
from edgefuse.harness.config.text import printable
from edgefuse.harness.config.versions import package_versions

FORMAT_VERSION = 1
MIB = 2**20


def describe_device(device: torch.device) -> str:
    return gpu_name(device) or f"CPU, {torch.get_num_threads()} thread(s)"


def describe(benchmark: Benchmark, dataset: str) -> str:
    case, graph = benchmark.case, benchmark.graph
    precision = "fp32" if case.amp == "none" else case.amp
    return (
        f"{case.conv_type} {case.scope}, {case.mode}, width {case.feature_dim}, "
        f"{case.heads} head(s), {precision}; {describe_device(graph.device)}\n"
        f"{printable(dataset)}: {graph.num_dst:,} nodes, {graph.num_edges:,} edges"
    )


def table(results: Mapping[str, Measurement | Failure]) -> Table:
    """One row a backend. Ratios are to the first backend that ran."""
    grid = Table("backend", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for title in ("ms", "quartiles", "peak MiB", "time ×", "memory ×", "error"):
        grid.add_column(title, justify="right", overflow="fold")
    measured = [result for result in results.values() if isinstance(result, Measurement)]
    for backend, result in results.items():
        if isinstance(result, Failure):
            grid.add_row(Text(backend), result.label)
            continue
        timing, ran = result.timings[-1], "+".join(result.ran)
        peak, first_peak = (max(each.peak_bytes, default=0) for each in (result, measured[0]))
        grid.add_row(
            Text(backend if ran == backend else f"{backend} ({ran})"),
            f"{timing.median:.3f}",
            f"{timing.lower_quartile:.3f}–{timing.upper_quartile:.3f}",
            f"{peak / MIB:.1f}" if result.peak_bytes else "-",
            _ratio(timing.median, measured[0].timings[-1].median),
            _ratio(peak, first_peak),
            "-" if result.relative_error is None else f"{result.relative_error:.0e}",
        )
    return grid


def _ratio(value: float, baseline: float) -> str:
    return f"{value / baseline:.2f}" if baseline else "-"


def as_json(
    benchmark: Benchmark,
    dataset: str,
    results: Mapping[str, Measurement | Failure],
    *,
    iters: int,
    warmup: int,
    checked_edges: int,
) -> dict[str, Any]:
    """The first backend's figures are at the top level, and every backend's under ``results``."""
    graph = benchmark.graph
    rows = [_row(backend, result) for backend, result in results.items()]
    return {
        "format_version": FORMAT_VERSION,
        **rows[0],
        **asdict(benchmark.case),
        "iters": iters,
        "warmup": warmup,
        "dataset": dataset,
        "num_nodes": graph.num_dst,
        "num_edges": graph.num_edges,
        "checked_edges": checked_edges,
        "device": str(graph.device),
        "gpu_name": gpu_name(graph.device),
        "threads": torch.get_num_threads(),
        "versions": package_versions(),
        "results": rows,
    }


def _row(backend: str, result: Measurement | Failure) -> dict[str, Any]:
    if isinstance(result, Failure):
        figures = {"ms_per_iter": None, "memory": None}
        return {"backend": backend, "status": result.label, **figures, "failure": result.reason}
    timing = result.timings[-1]
    return {
        "backend": backend,
        "status": "ok",
        "ran": result.ran,
        "ms_per_iter": timing.median,
        "ms_quartiles": [timing.lower_quartile, timing.upper_quartile],
        "memory": result.peak_bytes[-1] / MIB if result.peak_bytes else None,
        "relative_error": result.relative_error,
    }
