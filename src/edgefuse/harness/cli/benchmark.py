"""Time one conv type on several backends, or a model's training steps with and without edgefuse."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from edgefuse.errors import InputError
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, check_conv_type, width_type
from edgefuse.harness.config.device import open_device
from edgefuse.harness.outputs import refuse_overwriting, save_json, user_path
from edgefuse.writing import check_writable

_PAGE = Path("runs/benchmark/model.html")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-benchmark", __doc__)
    add = parser.add_argument
    flags.add_model_flags(parser, "time whole training steps of this")
    add("--layer", "--conv-type", default="gcn", help="conv type")
    add(
        "--backend",
        nargs="+",
        action="extend",
        help="one or more backends, pyg_compiled or pyg_sparse, compared with the first "
        "(default: auto); with --model, rows of its table (default: all)",
    )
    flags.add_graph_flags(parser)
    add("--feature-dim", type=width_type, default=128, help="width")
    add(
        "--scope",
        choices=["layer", "aggr"],
        default="layer",
        help="the whole layer, or its aggregation alone",
    )
    add(
        "--mode",
        choices=["forward", "backward", "train"],
        default="forward",
        help="train is forward plus backward",
    )
    flags.add_call_flags(add)
    flags.add_timing_flags(parser, iters=100, warmup=20)
    add("--json-out", type=user_path, help="also write the results here; an earlier file is kept")
    add("--exact-iters", action="store_true", help="make no other calls, as under a profiler")
    add("--html-out", type=user_path, help=f"with --model, the page (default: {_PAGE})")
    return parser.run(partial(_run, parser), argv)


def _run(parser: Parser, args: argparse.Namespace) -> int:
    if args.model is None:
        flags.refuse_flags(parser, args, ("config", "set", "html_out"), "needs --model")
        return _benchmark(args)
    of_layers = ("layer", "feature_dim", "scope", "mode", "exact_iters")
    configs = flags.read_step_configs(parser, args, of_layers)

    from edgefuse.harness.bench.model.command import benchmark_model

    outputs = {"page": args.html_out or _PAGE, "json_out": args.json_out}
    return benchmark_model(configs, args.backend, iters=args.iters, warmup=args.warmup, **outputs)


def _benchmark(args: argparse.Namespace) -> int:
    from rich.console import Console

    from edgefuse.harness.bench import report
    from edgefuse.harness.bench.graphs import read_graph_source
    from edgefuse.harness.bench.runner import Benchmark, Failure, check_contender
    from edgefuse.harness.bench.workload import usable_heads
    from edgefuse.tuning.workload import Case

    backends = [check_contender(name) for name in dict.fromkeys(args.backend or ["auto"])]
    conv_type = check_conv_type(args.layer)
    heads = usable_heads(conv_type, args.heads, "gnn-benchmark")
    case = Case(conv_type, args.scope, args.mode, args.feature_dim, heads, args.amp)
    if problem := case.problem():
        raise InputError(problem)
    device = open_device(args.device, backends)
    source = read_graph_source(args)
    refuse_overwriting({"--json-out": args.json_out}, source.config)
    if args.json_out:
        check_writable(args.json_out, "--json-out")

    benchmark = Benchmark(
        case, source.prepare(source.topology(), device), only_timed=args.exact_iters
    )
    print(report.describe(benchmark, source.name), flush=True)
    counts = {"iters": args.iters, "warmup": args.warmup}
    checked = 0 if args.exact_iters else benchmark.check.checked_edges
    results = {name: benchmark.measure(name, **counts) for name in backends}

    Console().print(report.table(results))
    if args.exact_iters:
        print("Results were not checked, as that would take further calls.")
    elif checked < benchmark.graph.num_edges:
        print(f"Results were checked on a sample of rows with {checked:,} edges.")
    failures = {name: result for name, result in results.items() if isinstance(result, Failure)}
    for backend, failure in failures.items():
        print(f"gnn-benchmark: {backend}: {failure}", file=sys.stderr)
    if args.json_out:
        content = report.as_json(benchmark, source.name, results, checked_edges=checked, **counts)
        save_json(args.json_out, content)
    return 1 if failures else 0
