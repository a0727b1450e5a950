"""What ``gnn-autotune`` does with its flags."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from edgefuse.backends import BackendError, get_backend
from edgefuse.errors import InputError, blame
from edgefuse.harness.bench.workload import usable_heads
from edgefuse.harness.config import device as devices
from edgefuse.harness.config import turbo_gnn
from edgefuse.harness.config.autotune import load_optuna_config, load_param_space
from edgefuse.harness.config.dataset import GRAPH_SETTINGS
from edgefuse.harness.config.model import CONV_TYPES
from edgefuse.harness.config.text import printable
from edgefuse.harness.models.convs import ConvSpec
from edgefuse.harness.outputs import keep_earlier, refuse_overwriting, save_json, user_path
from edgefuse.harness.tuning import report
from edgefuse.tuning.plot import plot_search
from edgefuse.tuning.problem import Problem, Task, default_mode
from edgefuse.tuning.result import TuningError
from edgefuse.tuning.search import Plan, count_trials, search
from edgefuse.tuning.space import build_space
from edgefuse.tuning.workload import DTYPES
from edgefuse.writing import FIGURE_SUFFIXES, check_writable

_PLOTS = Path("runs/autotune")


def autotune(args: argparse.Namespace, default_search: str) -> int:
    backend = devices.check_backend_name(args.backend)
    device = devices.open_device(args.device, [backend])
    task = _read_task(args, device.type if backend == "auto" else backend)
    plan = _read_plan(args, task.backend, default_search)
    if reason := get_backend(task.backend).unavailable_reason():
        raise BackendError(f"backend {task.backend!r} cannot run: {reason}")
    plot = _check_outputs(args, task)

    # PyG takes seconds to import, and a mistake above is told at once.
    from edgefuse.harness.bench.graphs import read_graph_source
    from edgefuse.harness.tuning.datasets import graph_builder

    source = read_graph_source(args)
    spaces = [user_path(name) for name in (args.optuna_config, args.param_space) if name]
    written = {"--json-out": args.json_out, "--plot": plot, "--study": args.study}
    refuse_overwriting(written, source.config, *spaces)
    own_settings = source.config.kernel_related_kwargs.model_dump(exclude_defaults=True)
    problem = Problem(task, graph_builder(source, device, optimize=plan.optimized), own_settings)
    title = report.describe_problem(problem, printable(source.name))
    print(title, report.describe_space(plan), sep="\n", flush=True)
    try:
        result = search(problem, plan, lambda *new: print(report.describe_trial(*new), flush=True))
    except TuningError as error:
        print(f"gnn-autotune: {printable(str(error))}", file=sys.stderr)
        return 1

    print(report.describe_result(problem, result))
    if args.json_out:
        flags = {"conv_type": args.conv_type, "dataset": source.name, "plot": str(plot)}
        save_json(args.json_out, report.as_json(problem, plan, result, **flags))
    keep_earlier(plot)
    plot_search(plot, title, plan.space, result)
    print(f"Study: {result.study}\nPlot: {plot}")
    return 0


def _read_task(args: argparse.Namespace, backend: str) -> Task:
    """The aggregation at the shape that the layer gives it, so that a model finds the winner."""
    conv_type, width = args.conv_type, args.out_ch or args.in_ch
    heads = usable_heads(conv_type, args.heads, "gnn-autotune")
    if conv_type == "gt":
        width = ConvSpec(width, heads).split_width()
    op, mode = CONV_TYPES[conv_type].op, args.mode or default_mode(backend)
    return Task(backend, op, heads, width, DTYPES[args.amp], mode)


def _read_plan(args: argparse.Namespace, backend: str, default_search: str) -> Plan:
    asked, origin, implied = None, None, default_search
    if args.optuna_config is not None:
        (asked, origin), implied = load_optuna_config(args.optuna_config), "tpe"
    elif args.param_space is not None:
        (asked, origin), implied = load_param_space(args.param_space), "grid"
    is_grid = (args.search or ("tpe" if args.n_trials else implied)) == "grid"
    if is_grid and args.n_trials:
        raise InputError("--n-trials is for TPE; a grid tries every point")
    with blame(origin) if origin else nullcontext():
        if asked:
            asked, idle = turbo_gnn.translate(asked, get_backend(backend).settings)
            turbo_gnn.note_idle(idle, str(origin))
            asked = asked or None  # with nothing left, all that the backend has
        space = build_space(backend, asked, GRAPH_SETTINGS)
        trials = count_trials(space, args.n_trials, is_grid=is_grid)
    store, optimize = not args.no_store, not args.no_optimize
    return Plan(space, trials, args.iters, args.warmup, args.study, store, optimize)


def _check_outputs(args: argparse.Namespace, task: Task) -> Path:
    """Returns the plot's path."""
    plot = args.plot or _PLOTS / f"{task.backend}-{args.conv_type}.png"
    if args.json_out:
        check_writable(args.json_out, "--json-out")
        if not args.plot and not args.json_out.is_char_device() and not args.json_out.is_fifo():
            plot = args.json_out.with_suffix(".png")
    check_writable(plot, "--plot", FIGURE_SUFFIXES)
    return plot
