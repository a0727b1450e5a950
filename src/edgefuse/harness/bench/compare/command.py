"""What ``gnn-compare`` does with its flags."""

import argparse
from datetime import datetime
from pathlib import Path

import torch

from edgefuse.errors import InputError
from edgefuse.harness.bench import floor
from edgefuse.harness.bench.compare import terminal
from edgefuse.harness.bench.compare.datasets import named_sources, sweep_sources
from edgefuse.harness.bench.compare.page import render_page
from edgefuse.harness.bench.compare.pivot import Pivot
from edgefuse.harness.bench.compare.plan import plan_trials
from edgefuse.harness.bench.compare.row import CsvWriter, Row
from edgefuse.harness.bench.compare.run import Comparison
from edgefuse.harness.bench.report import describe_device
from edgefuse.harness.bench.runner import check_contender
from edgefuse.harness.config import device as devices
from edgefuse.harness.config.sweep import load_sweep
from edgefuse.harness.config.versions import package_versions
from edgefuse.harness.outputs import keep_earlier, refuse_overwriting
from edgefuse.harness.tracking import Tracker
from edgefuse.writing import check_writable, write_text


def compare(args: argparse.Namespace) -> int:
    outputs_of_run = _output_paths(args.out)
    comparison = _plan(args)
    for path in outputs_of_run:
        check_writable(path, "--out")
    keep_earlier(*outputs_of_run)
    csv_path, page_path = outputs_of_run
    writer = CsvWriter(csv_path, comparison.trials, args.mode, describe_device(comparison.device))
    page_path.unlink(missing_ok=True)  # it must not pass for this run's, should that be killed

    rows: list[Row] = []
    with Tracker() as tracker:
        if args.use_comet:
            _start_tracker(tracker, args, comparison)
        try:
            for row in comparison.rows():
                writer.write(row)
                rows.append(row)
                terminal.print_progress(row, len(rows), comparison.num_rows)
                metrics = {f"{row.trial.backend}/{k}": value for k, value in row.figures().items()}
                tracker.log_metrics(metrics, step=len(rows))
        finally:  # also after Ctrl-C
            if rows:
                _report(rows, comparison, args, page_path)
                print(f"Wrote {csv_path} and {page_path}")
                tracker.log_file(csv_path)
                tracker.log_file(page_path)
    has_fault = any(row.status in ("wrong", "failed") for row in rows)
    return 1 if has_fault or not any(row.figures() for row in rows) else 0


def _output_paths(csv_path: Path) -> tuple[Path, Path]:
    if csv_path.exists() and not csv_path.is_file():
        raise InputError(f"--out: {csv_path} is a folder or a device; name a CSV file")
    if csv_path.suffix.lower() == ".html":
        raise InputError(f"--out: name the CSV file, not {csv_path}; the page goes beside it")
    return csv_path, csv_path.with_suffix(".html")


def _plan(args: argparse.Namespace) -> Comparison:
    peers = [check_contender(name) for name in args.backends]
    device = _select_device(args.device, args.target_backend, peers)
    target = check_contender(args.target_backend or device.type)
    sweep = load_sweep(args.conv_params_grid)
    sources = named_sources(args.dataset) if args.dataset else sweep_sources(sweep)
    configs = (source.config for source in sources)
    refuse_overwriting({"--out": _output_paths(args.out)}, sweep, *configs)
    precisions = [args.amp.replace("none", "fp32")] if args.amp else sweep.precisions
    graph_modes: dict[bool, str] = {}  # both of the undirected ones give the same graph
    for mode in [args.graph_mode] if args.graph_mode else sweep.graph_modes:
        graph_modes.setdefault(mode == "directed", mode)
    return Comparison(
        target=target,
        trials=plan_trials(sweep, args.conv_type, list(dict.fromkeys([target, *peers]))),
        sources=sources,
        graph_modes=list(graph_modes.values()),
        precisions=list(dict.fromkeys(precisions)),
        scope=args.mode,
        device=device,
        bandwidth=floor.measure_copy_bandwidth(device),
        iters=args.iters,
        warmup=args.warmup,
    )


def _select_device(name: str, target: str | None, peers: list[str]) -> torch.device:
    """A backend for another device is no mistake here: it gets labelled cells."""
    wants_cpu = target == "cpu" or ("cpu" in peers and "cuda" not in [target, *peers])
    return devices.open_device("cpu" if name.lower() == "auto" and wants_cpu else name, [])


def _start_tracker(tracker: Tracker, args: argparse.Namespace, comparison: Comparison) -> None:
    parts = ((args.comet_experiment_name_prefix or "").rstrip("_"), *args.conv_type, args.mode)
    tracker.start(
        project_name=args.comet_project_name,
        workspace=args.comet_workspace,
        name="_".join(filter(None, parts)),
    )
    tracker.log_parameters(_facts(comparison, args))


def _report(
    rows: list[Row], comparison: Comparison, args: argparse.Namespace, page_path: Path
) -> None:
    pivot, facts = Pivot(rows, comparison.trials, comparison.target), _facts(comparison, args)
    facts["Rows"] = f"{len(rows):,} of {comparison.num_rows:,} planned"
    write_text(page_path, render_page(pivot, rows, facts))
    print(f"\n{facts['Timed']}; {facts['Device']}; copy bandwidth {facts['Copy bandwidth']}")
    terminal.print_pivot(pivot)


def _facts(comparison: Comparison, args: argparse.Namespace) -> dict[str, str]:
    return {
        "Device": describe_device(comparison.device),
        "Timed": "The aggregation alone" if comparison.scope == "aggr" else "The whole layer",
        "Steps": f"{comparison.iters:,} timed, after {comparison.warmup:,} to warm up",
        "Copy bandwidth": f"{comparison.bandwidth / 1e9:,.1f} GB/s",
        "Sweep": args.conv_params_grid,
        "Date": datetime.now().astimezone().isoformat(" ", "minutes"),
        "Versions": ", ".join(map(" ".join, package_versions().items())),
    }
