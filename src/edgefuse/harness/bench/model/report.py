"""The results of ``gnn-benchmark --model``: a table, a page and JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from edgefuse.harness.bench.model.contenders import CONTENDERS, Result
from edgefuse.harness.bench.report import MIB
from edgefuse.harness.bench.runner import Failure
from edgefuse.harness.bench.templates import html_environment
from edgefuse.tuning.race import NOISE_FLOOR

FORMAT_VERSION = 1

Results = Mapping[str, Result | Failure]


def rows_of(results: Results) -> list[dict[str, Any]]:
    """The speed-up is over the first that ran."""
    times = [each.timing.median for each in results.values() if isinstance(each, Result)]
    return [
        {"backend": name, "status": each.label, "failure": each.reason}
        if isinstance(each, Failure)
        else {
            "backend": name,
            "status": "ok",
            "ms_per_iter": each.timing.median,
            "ms_quartiles": [each.timing.lower_quartile, each.timing.upper_quartile],
            "speedup": times[0] / each.timing.median,
            "memory": each.peak_bytes / MIB,
            "warmup_seconds": each.warmup_seconds,
            "relative_error": each.relative_error,
            "not_fused": each.not_fused,
        }
        for name, each in results.items()
    ]


def verdict(results: Results) -> str:
    """Our fastest way against PyG's fastest."""
    measured = {name: each for name, each in results.items() if isinstance(each, Result)}
    by_speed = sorted(measured, key=lambda name: measured[name].timing.median)
    ours, theirs = (
        next((name for name in by_speed if CONTENDERS[name].is_ours == side), None)
        for side in (True, False)
    )
    if ours is None or theirs is None:
        return f"No verdict: {'edgefuse' if ours is None else 'PyG'} has no measured step."
    own, other = measured[ours].timing, measured[theirs].timing
    ratio, memory = other.median / own.median, measured[ours].peak_bytes / MIB
    overlaps = max(own.lower_quartile, other.lower_quartile) <= min(
        own.upper_quartile, other.upper_quartile
    )
    if overlaps or abs(ratio - 1) < NOISE_FLOOR:
        speed = "about as fast as"
    else:
        speed = f"{ratio:.2f}× as fast as" if ratio > 1 else f"{1 / ratio:.2f}× as slow as"
    return (
        f"{ours} is {speed} {theirs}, the fastest way in PyG, and takes {memory:,.1f} MiB "
        f"against {measured[theirs].peak_bytes / MIB:,.1f}."
    )


def notes(results: Results) -> list[str]:
    """What was not fused, and what was not measured. Alike cases share a line."""
    lines: dict[str, list[str]] = {}
    for name, each in results.items():
        if isinstance(each, Failure):
            lines.setdefault(str(each), []).append(name)
            continue
        for state in dict.fromkeys(each.not_fused.values()):
            layers = ", ".join(layer for layer, own in each.not_fused.items() if own == state)
            why = state.replace("PyG: ", "not fused: ", 1)
            lines.setdefault(f"{layers}: {why}", []).append(name)
    return [f"{', '.join(names)}: {line}" for line, names in lines.items()]


def table(results: Results) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    grid.add_column(no_wrap=True)
    for title in ("ms a step", "speed-up", "peak MiB", "warm-up s", "error"):
        grid.add_column(title, justify="right", overflow="fold")
    for row in rows_of(results):
        if row["status"] != "ok":
            grid.add_row(row["backend"], row["status"])
            continue
        grid.add_row(
            row["backend"],
            f"{row['ms_per_iter']:.3f}",
            f"{row['speedup']:.2f}×",
            f"{row['memory']:,.1f}",
            f"{row['warmup_seconds']:.1f}",
            "-" if row["relative_error"] is None else f"{row['relative_error']:.0e}",
        )
    return grid


def render_page(results: Results, facts: Mapping[str, str]) -> str:
    template = html_environment(Path(__file__).parent).get_template("page.html.jinja")
    return template.render(
        rows=rows_of(results),
        verdict=verdict(results),
        notes=notes(results),
        facts=facts,
        contenders=CONTENDERS,
        format_version=FORMAT_VERSION,
    )
