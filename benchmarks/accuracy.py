"""Measures the rows of docs/accuracy.md, with gnn-train and the shipped configs.

    python benchmarks/accuracy.py --root data cora_gcn cora_gat
    python benchmarks/accuracy.py --root data tolokers_gt --depths 1 2 3 4 5

Prints a JSON line for each finished run, and one for each finished row.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import yaml

from edgefuse.harness.cli.train import main as gnn_train
from edgefuse.harness.config.loader import find_config, load_training_config


class Row(NamedTuple):
    dataset: str
    model: str
    training: tuple[str, ...]
    published: float | None = None


KIPF, VELICKOVIC, PLATONOV = ("kipf_gcn",), ("velickovic_gat",), ("platonov",)
UNTUNED = ("xor", "cora", "citeseer", "tolokers", "minesweeper")
ROWS = {
    "cora_gcn": Row("cora_gcn", "kipf_gcn", KIPF, 81.5),
    "citeseer_gcn": Row("citeseer_gcn", "kipf_gcn", KIPF, 70.3),
    "cora_gat": Row("cora_gat", "velickovic_gat", VELICKOVIC, 83.0),
    "citeseer_gat": Row("citeseer_gat", "velickovic_gat", VELICKOVIC, 72.5),
    "tolokers_gcn": Row("tolokers", "tolokers_gcn", PLATONOV, 83.6),
    "tolokers_gt": Row("tolokers", "tolokers_gt", PLATONOV, 83.2),
    "minesweeper_sage": Row("minesweeper_sage", "minesweeper_sage", PLATONOV, 93.5),
    "minesweeper_gat": Row("minesweeper", "minesweeper_gat", PLATONOV, 92.0),
    "cora_gae": Row("cora_links", "kipf_gae", ("kipf_gae",), 91.0),
    "nci1_gin": Row("nci1", "xu_gin", ("xu_gin",), 80.0),
    **{name: Row(name, "gcn", ("base",)) for name in ("simple", "split", "xor", "cora")},
    **{f"{name}_default": Row(name, "default", ("default",)) for name in UNTUNED},
}
DEFAULT_SEEDS = range(5)


def emit(**line):
    print(json.dumps(line), flush=True)


def shipped(name, folder):
    return yaml.safe_load(find_config(name, folder).read_bytes())


def train(name, args, *, split, seed, depth):
    """One run of gnn-train. Only the data's place, and the depth if given, are not as shipped."""
    row, start = ROWS[name], time.perf_counter()
    dataset, model = shipped(row.dataset, "datasets"), shipped(row.model, "models")
    dataset["dataset"]["root"] = str(args.root.resolve())
    if depth:
        model["layers"][0]["repeat"] = depth
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        flags = [f"--out={out}", f"--split={split}", f"--seed={seed}", f"--device={args.device}"]
        for flag, content in (("dataset", dataset), ("model", model)):
            (out / f"{flag}.yaml").write_text(yaml.safe_dump(content))
            flags.append(f"--{flag}={out / flag}.yaml")
        flags += [f"--config={config}" for config in (*row.training, *args.config)]
        with contextlib.redirect_stdout(sys.stderr):
            if gnn_train(flags):
                sys.exit(f"{name} failed")
        summary, description = (
            json.loads((out / f).read_text()) for f in ("summary.json", "run.json")
        )
    (run,), metric = summary["runs"], summary["metric"]
    result = {
        "row": name,
        "depth": depth,
        **{key: run[key] for key in ("split", "seed", "epochs", "best_epoch")},
        "metric": metric,
        "val": round(100 * run[f"val_{metric}"], 3),
        "test": round(100 * run[f"test_{metric}"], 3),
        "ms_per_epoch": round(1e3 * run["epoch_time"], 3),
        "seconds": round(time.perf_counter() - start, 1),
        **{key: description[key] for key in ("backends", "gpu_name", "threads")},
    }
    emit(kind="run", **result)
    return result


def measure(name, args):
    row = ROWS[name]
    settings = load_training_config([*row.training, *args.config]).training
    if settings.splits:
        plan = [{"split": split, "seed": settings.seed} for split in settings.splits]
    else:
        plan = [{"split": 0, "seed": seed} for seed in settings.seeds or DEFAULT_SEEDS]
    plan, runs, depth = plan[: args.runs], [], None
    if row.training == PLATONOV:
        depths = args.depths or [shipped(row.model, "models")["layers"][0]["repeat"]]
        tried = [train(name, args, **plan[0], depth=depth) for depth in depths]
        runs = [max(tried, key=lambda run: run["val"])]
        depth = runs[0]["depth"]
    runs += [train(name, args, **run, depth=depth) for run in plan[len(runs) :]]
    tests = [run["test"] for run in runs]
    emit(
        kind="row",
        row=name,
        depth=depth,
        runs=len(runs),
        mean=round(statistics.fmean(tests), 2),
        std=round(statistics.stdev(tests), 2) if len(runs) > 1 else None,
        published=row.published,
        ms_per_epoch=statistics.median(run["ms_per_epoch"] for run in runs),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    add("--root", type=Path, default=Path("data"), help="holds Cora/raw, tolokers/raw and so on")
    add("--device", default="auto")
    add("--runs", type=int, help="stop a row after this many seeds or splits")
    add("--config", action="append", default=[], help="a further training config")
    add(
        "--depths",
        nargs="+",
        type=int,
        help="try these on the first split, and keep the best by validation (default: as shipped)",
    )
    args = parser.parse_args(argv)
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    for name in args.rows or ROWS:
        measure(name, args)


if __name__ == "__main__":
    main()
