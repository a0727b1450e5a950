"""Compare backends over a sweep of graphs, widths and settings: a table, a CSV file and a page."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from edgefuse.choices import GRAPH_MODES
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, check_conv_type
from edgefuse.harness.outputs import user_path

_PEERS = ("pyg", "pyg_sparse", "torch_native")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-compare", __doc__)
    add = parser.add_argument
    add("--conv-type", nargs="+", action="extend", help="one or more conv types (default: gcn)")
    add(
        "--backends",
        nargs="+",
        action="extend",
        help=f"peers: backends, pyg_compiled or pyg_sparse (default: {' '.join(_PEERS)})",
    )
    add("--target-backend", help="what the others are set against (default: cuda; on a CPU, cpu)")
    add(
        "--conv-params-grid",
        metavar="SWEEP",
        default="quick",
        help="a sweep's YAML file, or a shipped one's name; quick needs no download",
    )
    add(
        "--dataset",
        nargs="+",
        action="extend",
        help="data set configs or graph files, in place of the sweep's",
    )
    add(
        "--mode",
        choices=["aggr", "layer"],
        default="aggr",
        help="the aggregation alone, or the whole layer",
    )
    graph_mode = parser.add_mutually_exclusive_group().add_argument
    graph_mode("--graph-mode", choices=GRAPH_MODES, help="in place of the sweep's graph_modes")
    graph_mode(
        "--undirected",
        dest="graph_mode",
        action="store_const",
        const="undirected",
        help="that graph mode",
    )
    add("--amp", choices=["none", "bf16", "fp16"], help="in place of the sweep's precisions")
    flags.add_timing_flags(parser, iters=20, warmup=3)
    add(
        "--out",
        type=user_path,
        metavar="CSV",
        default=Path("runs/compare/results.csv"),
        help="the page goes beside it, and earlier files are kept",
    )
    add("--use-comet", action="store_true", help="also log the sweep as a Comet experiment")
    add("--comet-project-name", default="kernel_results", help="the project")
    add("--comet-workspace", help="(default: Comet's own)")
    add("--comet-experiment-name-prefix", help="put before the experiment's name")
    return parser.run(_compare, argv)


def _compare(args: argparse.Namespace) -> int:
    args.conv_type = list(dict.fromkeys(map(check_conv_type, args.conv_type or ["gcn"])))
    args.backends = args.backends or _PEERS
    from edgefuse.harness.bench.compare.command import compare

    return compare(args)
