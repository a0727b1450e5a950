"""Fails if whole steps, layer calls or kernels have become slower than this hardware's baseline.

    python benchmarks/regression.py

It compares ratios, whose two times come from the same run:

    steps    each model's step in our fastest mode, over that in PyG's; and its peak memory
    host     a layer call on a tiny graph, by the clock, over that of PyG's layer
    kernels  an operation's device time over the memory floor, from a timed copy

The graphs are generated, so it needs no data. The baseline of `steps` is what `make performance`
has saved, and `--update` saves those of the others.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from reporting import cells, host_baseline, steps, store
from reporting.markdown import ratio
from reporting.step_tables import Run
from reporting.waves import measure_steps
from reporting.worker import Setup, Worker, default_device

# Skewed degrees with no locality, low degrees with much of it, and dense neighbourhoods.
GRAPHS = ("arxiv-sized", "roads-sized", "dense-blocks")


class Limits(NamedTuple):
    """The slowdowns allowed in one case, and in the geometric mean."""

    case: float
    mean: float


# PyG's step is often the host's and ours the device's, so the host's speed does not cancel.
STEP_LIMITS, MEMORY_LIMIT = Limits(case=1.4, mean=1.15), 1.1


def complaints(slowdowns, limits):
    """A slowdown is a case's ratio now over its ratio in the baseline; None if it failed."""
    found = [
        f"{label} " + ("failed" if factor is None else f"is {factor:.2f}× slower")
        for label, factor in slowdowns.items()
        if factor is None or factor > limits.case
    ]
    factors = [factor for factor in slowdowns.values() if factor is not None]
    if factors and (mean := statistics.geometric_mean(factors)) > limits.mean:
        found.append(f"the geometric mean is {mean:.2f}× slower")
    return found


def compare(labels, slowdown, limits):
    """The complaints about the cases in `labels`."""
    slowdowns = {}
    for case, label in labels.items():
        factor = slowdown(case)
        if factor is not None and factor > limits.case:  # other load may have disturbed one timing
            factor = min(factor, slowdown(case) or factor)
        slowdowns[label] = factor
        figure = "failed" if factor is None else f"{factor:.2f}× the baseline's time"
        print(f"{label}: {figure}", flush=True)
    return complaints(slowdowns, limits)


def no_baseline(path, hardware):
    return [f"{path} has no whole baseline for {hardware}; save one with --update"]


def check_steps(args):
    setup, saved = Setup(args.device, shrink=args.shrink), store.StepStore(args.results)
    with Worker(setup) as worker:
        hardware = worker.machine().hardware
    rows = [row for row in saved.rows() if row[0].hardware == hardware]
    contests = (
        [c for c in Run(rows).contests if c.lead() and c.model in args.models] if rows else []
    )
    if not contests:
        return [f"{saved.path} has no steps for {hardware}; measure them with `make performance`"]
    pairs = {
        tuple(steps.Step(*c[:3], c.least(side)[1]) for side in (steps.OURS, steps.PYG)): c
        for c in contests
    }
    first_try = dict(
        measure_steps(setup, [step for pair in pairs for step in pair], setup.default_jobs)
    )
    larger = [
        f"{ours.label} takes {growth:.2f}× the memory"
        for (ours, _), contest in pairs.items()
        if (growth := ratio(first_try[ours].mib, contest.modes[ours.mode].mib) or 0) > MEMORY_LIMIT
    ]

    def slowdown(pair):
        if pair[0] not in first_try:
            first_try.update(measure_steps(setup, pair, setup.default_jobs))
        ours, theirs = (first_try.pop(step).ms for step in pair)
        return ratio(pairs[pair].lead(), ratio(theirs, ours))

    return compare({pair: pair[0].label for pair in pairs}, slowdown, STEP_LIMITS) + larger


def check_host(args):
    saved, cases = host_baseline.Baselines(args.results), host_baseline.CASES
    with Worker(Setup(args.device)) as worker:
        machine = worker.host_machine()
        if args.update:
            ratios = {case: worker.host_ratio(case, 2 * args.seconds) for case in cases}
            saved.save(machine, ratios)
            for case, over_pyg in ratios.items():
                print(f"{case.label}: {over_pyg:.2f}× PyG's time")
            return []
        if not (baseline := saved.ratios(machine.hardware)):
            return no_baseline(saved.path, machine.hardware)
        return compare(
            {case: case.label for case in cases},
            lambda case: worker.host_ratio(case, args.seconds) / baseline[case],
            Limits(args.host_case_limit, args.host_mean_limit),
        )


def over_floor(results, cell):
    return ratio(results[cell].ms, results[cell.by(cells.FLOOR)].ms)


def check_kernels(args):
    cases = [case for case in cells.standard_cases(args.graphs) if case.op in args.ops]
    ours = [case.by(system) for case in cases for system in cells.OURS]
    saved = store.Store(args.results)
    with Worker(Setup(args.device, shrink=args.shrink)) as worker:
        machine = worker.machine()
        if args.update:
            needed = cells.in_running_order([*ours, *(case.by(cells.FLOOR) for case in cases)])
            results = {cell: worker.measure(cell) for cell in needed}
            if failed := [cell.label for cell, result in results.items() if result.failure]:
                return [f"no baseline was saved, since these failed: {', '.join(failed)}"]
            for cell, result in results.items():
                saved.add(machine, cell, result)
            saved.drop_replaced_rows()
            return []
        baseline = saved.results(machine.hardware)
        if not all(over_floor(baseline, cell) for cell in ours):
            return no_baseline(saved.path, machine.hardware)

        def slowdown(cell):
            now = {each: worker.measure(each) for each in (cell, cell.by(cells.FLOOR))}
            return ratio(over_floor(now, cell), over_floor(baseline, cell))

        labels = {cell: f"{cell.label} {cell.system}" for cell in ours}
        return compare(labels, slowdown, Limits(args.case_limit, args.mean_limit))


PARTS = {"steps": check_steps, "host": check_host, "kernels": check_kernels}


def parse_args(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=PARTS, help="run one part")
    add("--results", type=Path, default=store.FOLDER, help="the folder of the baseline")
    add("--update", action="store_true", help="save this run as the baseline")
    add("--device", help="default: cuda if there is a GPU, or else cpu")
    add("--shrink", type=int, default=1, help="divide every graph's nodes, for a rehearsal")

    add = parser.add_argument_group("steps").add_argument
    add("--models", nargs="+", choices=steps.MODELS, default=steps.MODELS, metavar="NAME")

    add = parser.add_argument_group("host").add_argument
    add("--host-case-limit", type=float, default=1.3, help="the slowdown allowed in one case")
    add("--host-mean-limit", type=float, default=1.15, help="and in the geometric mean")
    add("--seconds", type=float, default=1, help="to time a case for; twice that for a baseline")

    add = parser.add_argument_group("kernels").add_argument
    add("--case-limit", type=float, default=1.15, help="the slowdown allowed in one case")
    add("--mean-limit", type=float, default=1.05, help="and in the geometric mean")
    add("--graphs", nargs="+", choices=cells.GENERATED_GRAPHS, default=GRAPHS)
    add("--ops", nargs="+", choices=cells.OPS, default=cells.OPS)
    args = parser.parse_args(argv)
    if args.shrink < 1:
        parser.error("--shrink must be at least 1")
    if args.update and args.only == "steps":
        parser.error("`make performance` saves the baseline of steps")
    args.device = args.device or default_device()
    return args


def main(argv=None):
    args = parse_args(argv)
    # On a CPU the kernels' graphs would take hours.
    skipped = ["steps"] * args.update + ["kernels"] * (args.device == "cpu")
    parts = [args.only] if args.only else [part for part in PARTS if part not in skipped]
    if found := [f"{part}: {complaint}" for part in parts for complaint in PARTS[part](args)]:
        raise SystemExit("\n".join(found))
    print("Saved the baseline" if args.update else "No regression")


if __name__ == "__main__":
    main()
