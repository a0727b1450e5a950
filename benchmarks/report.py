"""Measures docs/performance.md, and rewrites its tables and the README's chart.

    python benchmarks/report.py                          # everything; it needs no data
    python benchmarks/report.py models --models PNA HGT  # some whole models
    python benchmarks/report.py graphs --data data --ours

Sections:
    models       whole training steps of the models in suite/, in every mode of PyG's and of ours
    growth       one model of each family at ten times the size
    graphs       the operations at width 128, with the peers and the memory floor
    shapes       other widths and numbers of heads; `compile` first fills Inductor's cache for them
    options      the cost of dropout and of edge weights
    scaling      ten times the edges, and stars
    optimize     the cost of graph.optimize(), and the steps that pay it back
    cpu          the CPU kernels beside their peers; `threads` times them on 1 to 16 threads
    show         prints the tables of the saved results
    page         writes them into the documents

Each result is saved at once, and replaces the one before it.
"""

import argparse
import itertools
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reporting import cells, steps, store
from reporting.markdown import number
from reporting.peers import lead
from reporting.waves import measure_steps
from reporting.worker import Setup, Worker, default_device

HERE = Path(__file__).resolve().parent
CPU_GRAPHS = ("github", "tolokers", "copter2", "cit-HepPh")
CPU_FLAGS = {"cpu": ["--threads", 2], "threads": ["--threads", 1, 2, 4, 8, 16, "--peers"]}
SECTIONS = (*steps.SECTIONS, "compile", *cells.SECTIONS, *CPU_FLAGS, "show", "page")
DEFAULT_SECTIONS = {
    "cuda": [*steps.SECTIONS, "compile", *cells.SECTIONS, "page"],
    "cpu": [*steps.SECTIONS, "cpu", "page"],
}


def is_wanted(case, filters):
    return all(not allowed or getattr(case, key) in allowed for key, allowed in filters.items())


def chosen_cells(args, sections):
    filters = {
        "graph": args.graphs,
        "op": args.ops,
        "precision": args.precisions,
        "system": [*cells.OURS, cells.FLOOR] if args.ours else args.systems,
    }
    chosen = [
        cell for section in sections for cell in cells.SECTIONS[section] if is_wanted(cell, filters)
    ]
    present = graph_sources(args, dict.fromkeys(cell.graph for cell in chosen))
    return cells.in_running_order([cell for cell in chosen if cell.graph in present])


def graph_sources(args, names):
    """By name, a file or a generated graph's name. A public graph with no file is left out."""
    files = {name: args.data / "graphs" / f"{name}.npz" for name in cells.REAL_GRAPHS}
    if missing := [name for name in names if name in files and not files[name].is_file()]:
        problem = f"{args.data / 'graphs'} has no .npz file for {', '.join(missing)}"
        if args.graphs:
            raise SystemExit(f"{problem}; name the folder with --data")
        print(f"{problem}, so they are left out", file=sys.stderr)
    return {name: files.get(name, name) for name in names if name not in missing}


def measure_whole_steps(args, setup):
    """The number of our own steps that failed."""
    filters = {"model": args.models, "precision": args.precisions, "mode": args.modes}
    chosen = [
        step
        for section, listing in steps.SECTIONS.items()
        for step in listing(setup.device_type)
        if section in args.sections and is_wanted(step, filters) and (step.is_ours or not args.ours)
    ]
    if not chosen:
        return 0
    with Worker(setup) as worker:
        machine = worker.machine()
    saved, failures = store.StepStore(args.results), 0
    done = saved.results(machine.hardware) if args.resume else {}
    remaining = [step for step in dict.fromkeys(chosen) if step not in done]
    print(f"{', '.join(machine)}; {len(remaining)} steps", flush=True)
    for step, result in measure_steps(setup, remaining, args.jobs):
        saved.add(machine, step, result)
        failures += step.is_ours and bool(result.failure)
        figures = result.failure or f"{number(result.ms)} ms, {number(result.mib)} MiB"
        print(f"{step.label}: {figures}", flush=True)
    return failures


def compile_peer(args, setup):
    """It saves only which cells crash, which spares the timed run a new process for each."""
    waiting, saved = queue.SimpleQueue(), store.Store(args.results)
    for cell in chosen_cells(args, ["shapes"]):
        if cell.system == cells.COMPILED:
            waiting.put(cell)
    jobs = min(args.jobs, waiting.qsize())
    for _ in range(jobs):
        waiting.put(None)

    def work():
        with Worker(setup) as worker:
            machine = worker.machine()
            earlier = saved.results(machine.hardware)
            for cell in iter(waiting.get, None):
                result = worker.warm_up(cell)
                if result.failure == store.CRASHED:
                    saved.add(machine, cell, result)
                elif earlier[cell].failure == store.CRASHED:
                    saved.add(machine, cell, store.Result())
                print(f"{cell.label}: {result.failure or 'compiled'}", flush=True)

    with ThreadPoolExecutor(max(jobs, 1)) as pool:
        for job in [pool.submit(work) for _ in range(jobs)]:
            job.result()


def measure_cells(args, setup, chosen):
    """The number of our own cells that failed."""
    saved, failures, start = store.Store(args.results), 0, time.monotonic()
    with Worker(setup) as worker:
        machine = worker.machine()
        results = saved.results(machine.hardware)

        def is_settled(cell):
            if args.resume:
                return results[cell] != store.Result()
            return cell.system == cells.COMPILED and results[cell].failure == store.CRASHED

        print(f"{', '.join(machine)}; µs", flush=True)
        remaining = list(itertools.filterfalse(is_settled, chosen))
        for case, group in itertools.groupby(remaining, lambda cell: cell.by(cells.OPTIMIZED)):
            figures = []
            for cell in group:
                if (result := worker.measure(cell)) is not None:
                    saved.add(machine, cell, result)
                    results.measured[cell] = result
                    failures += cell.system in cells.OURS and bool(result.failure)
                    figures.append(f"{cell.system} {result.failure or number(1e3 * result.ms)}")
            if (ahead := lead(results, case)).factor:
                figures.append(f"lead {ahead} over {ahead.peer}")
            seconds = time.monotonic() - start
            print(f"{seconds:4.0f} s  {case.label}: {', '.join(figures)}", flush=True)
    return failures


def measure_cpu(args, section):
    names = [name for name in CPU_GRAPHS if name in (args.graphs or [name])]
    graphs = graph_sources(args, names).values() or ["arxiv-sized"]
    command = [sys.executable, HERE / "cpu.py", *graphs, *CPU_FLAGS[section]]
    run = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE)
    if not run.returncode:
        (args.results / f"{section}.md").write_bytes(run.stdout)
    return run.returncode != 0


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    all_graphs = dict.fromkeys(cell.graph for each in cells.SECTIONS.values() for cell in each)
    add("sections", nargs="*", metavar="SECTION", help="default: all that suit the device")
    add("--data", type=Path, default=Path("data"), help="holds public graphs, as graphs/*.npz")
    add("--results", type=Path, default=store.FOLDER, help="the folder of saved results")
    add("--root", type=Path, default=HERE.parent, help="holds README.md and docs/")
    add("--device", help="default: cuda if there is a GPU, or else cpu")
    add("--models", nargs="+", choices=steps.MODELS, metavar="NAME")
    add("--modes", nargs="+", choices=steps.MODES, metavar="MODE", help=", ".join(steps.MODES))
    add("--graphs", nargs="+", choices=all_graphs, metavar="NAME")
    add("--ops", nargs="+", choices=cells.OPS)
    add("--precisions", nargs="+", choices=cells.PRECISIONS)
    systems = parser.add_mutually_exclusive_group().add_argument
    systems("--systems", nargs="+", choices=cells.SYSTEMS)
    systems("--ours", action="store_true", help="keep the peers' saved results")
    add("--resume", action="store_true", help="measure only what has no saved result")
    add("--unchecked", action="store_true", help="do not check our results first")
    add("--jobs", type=int, help="processes that warm up together")
    add("--patience", type=float, default=Setup("").patience, help="seconds for a step to warm up")
    add("--shrink", type=int, default=1, help="divide every graph's nodes, for a rehearsal")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    if args.shrink < 1 or args.patience < 1 or (args.jobs is not None and args.jobs < 1):
        parser.error("--jobs, --patience and --shrink must be at least 1")
    return args


def main():
    args = parse_args()
    setup = Setup(
        args.device or default_device(),
        args.data / "graphs",
        args.shrink,
        not args.unchecked,
        args.patience,
    )
    args.jobs = args.jobs or setup.default_jobs
    args.sections = args.sections or DEFAULT_SECTIONS[setup.device_type]
    chosen = chosen_cells(args, [name for name in args.sections if name in cells.SECTIONS])
    args.results.mkdir(parents=True, exist_ok=True)
    failures = measure_whole_steps(args, setup)
    if "compile" in args.sections:
        compile_peer(args, setup)
    failures += measure_cells(args, setup, chosen) if chosen else 0
    failures += sum(measure_cpu(args, each) for each in CPU_FLAGS if each in args.sections)
    if {"show", "page"} & set(args.sections):
        # matplotlib is slow to import, and each worker imports this file.
        from reporting import page

        if "show" in args.sections:
            for name, text in page.blocks(args.results).items():
                print(f"\n## {name}\n\n{text}")
        if "page" in args.sections:
            for kind in (store.Store, store.StepStore):
                kind(args.results).drop_replaced_rows()
            page.rewrite(args.root, args.results)
    if failures:
        raise SystemExit(f"{failures} of our own measurements failed")


if __name__ == "__main__":
    main()
