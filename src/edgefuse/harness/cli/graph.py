"""Report a graph's degree skew and tile density, draw it, or cut it into partitions."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from edgefuse.choices import REORDERINGS
from edgefuse.distributed.part import METHODS
from edgefuse.distributed.stored import read_index, refuse_if_taken
from edgefuse.errors import InputError, blame
from edgefuse.harness.cli.command import Parser, integer
from edgefuse.harness.cli.flags import MAX_SEED, read_dataset
from edgefuse.harness.outputs import keep_earlier, refuse_overwriting, save_json, user_path
from edgefuse.writing import FIGURE_SUFFIXES, check_writable, write_figure

if TYPE_CHECKING:
    from edgefuse.data.structure import Structure

_FORMAT_VERSION = 1
_REPORT_FLAGS = ("reorder", "parts", "picture", "json_out")
_PARTITION_FLAGS = ("ranks", "partitioning", "split")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-graph", __doc__)
    add = parser.add_argument
    add("--dataset", default="xor", help="a data set config or a graph file")
    add("--undirected", action="store_true", help="add each edge's reverse")
    add(
        "--reorder",
        nargs="*",
        choices=REORDERINGS,
        help="the orders to compare (default: all, metis only if pymetis is installed)",
    )
    add("--parts", type=integer(1), help="METIS parts (default: one for 128 nodes)")
    add(
        "--picture", type=user_path, help="draw the adjacency in each order to a .png, .pdf or .svg"
    )
    add("--json-out", type=user_path, help="also write the figures here; an earlier file is kept")
    add = parser.add_argument_group("partitions for gnn-train under torchrun").add_argument
    add("--write-partitions", type=user_path, metavar="FOLDER", help="write them, and no report")
    add("--ranks", type=integer(1), help="how many")
    add("--partitioning", choices=METHODS, help="how to cut (default: dataset.partitioning)")
    add(
        "--split",
        "--splits",
        nargs="+",
        type=integer(0, MAX_SEED),
        help="the splits to store (default: all of the data set's own, or else dataset.split)",
    )
    return parser.run(_run, argv)


def _run(args: argparse.Namespace) -> int:
    writes = args.write_partitions is not None
    for name in _REPORT_FLAGS if writes else _PARTITION_FLAGS:
        if getattr(args, name) is not None:
            relation = "does not go with" if writes else "is for"
            raise InputError(f"--{name.replace('_', '-')} {relation} --write-partitions")
    return _write_partitions(args) if writes else _report(args)


def _write_partitions(args: argparse.Namespace) -> int:
    if args.ranks is None:
        raise InputError("--write-partitions needs --ranks")
    refuse_if_taken(args.write_partitions)
    config = read_dataset(args)

    from edgefuse.harness.data.loading import data_checksum
    from edgefuse.harness.data.partitioned import write_parts
    from edgefuse.harness.data.sources import load_data
    from edgefuse.harness.data.splits import num_own_splits

    config = config.with_dataset(partitioning=args.partitioning or config.dataset.partitioning)
    with blame(config.origin):
        data = load_data(config.dataset)
        splits = args.split or range(num_own_splits(data)) or [config.dataset.split]
        splits = list(dict.fromkeys(splits))
        if config.dataset.split not in splits:
            config = config.with_dataset(split=splits[0])
        write_parts(args.write_partitions, args.ranks, data, config, splits, data_checksum(data))
    print(f"{'rank':>4}{'nodes':>15}{'edges':>15}{'halo':>15}")
    for rank, part in enumerate(read_index(args.write_partitions)["parts"]):
        print(f"{rank:>4}{part['nodes']:>15,}{part['edges']:>15,}{part['halo']:>15,}")
    print(f"\nPass the folder to gnn-train as --dataset, on {args.ranks} rank(s) of torchrun.")
    return 0


def _report(args: argparse.Namespace) -> int:
    from torch_geometric.data import Data

    from edgefuse.data import describe, plot_adjacency, reorder
    from edgefuse.harness.data.sources import dataset_config, load_data

    methods = _methods(args)
    if args.picture:
        check_writable(args.picture, "--picture", FIGURE_SUFFIXES)
    if args.json_out:
        check_writable(args.json_out, "--json-out")
    config = dataset_config(args.dataset)
    refuse_overwriting({"--picture": args.picture, "--json-out": args.json_out}, config)
    undirected = args.undirected or bool(config.dataset.undirected)
    with blame(config.origin):
        data = load_data(config.with_dataset(undirected=undirected).dataset)

    given = Data(edge_index=data.edge_index, num_nodes=data.num_nodes)
    structure = describe(given)
    print(_summary(config.dataset.name, structure))
    print(f"\n{'order':<8}{'tile density':>14}{'seconds':>9}")
    print(f"{'given':<8}{structure.tile_density:>14.2f}", flush=True)
    graphs, densities = {"given": given}, {"given": structure.tile_density}
    for method in methods:
        start = time.perf_counter()
        graphs[method] = reorder(given, method, num_parts=args.parts)
        seconds = time.perf_counter() - start
        densities[method] = describe(graphs[method]).tile_density
        print(f"{method:<8}{densities[method]:>14.2f}{seconds:>9.2f}", flush=True)
    print("\nTile density is edges for each occupied column of a 16-row window, from 1 to 16.")

    if args.json_out:
        content = {"format_version": _FORMAT_VERSION, "dataset": config.dataset.name}
        content |= asdict(structure) | {"tile_density": densities}
        save_json(args.json_out, content)
    if args.picture:
        panels = {f"{name}: tile density {densities[name]:.2f}": graphs[name] for name in graphs}
        figure = plot_adjacency(panels)
        figure.suptitle(config.dataset.name, parse_math=False)
        keep_earlier(args.picture)
        write_figure(args.picture, figure)
    return 0


def _methods(args: argparse.Namespace) -> list[str]:
    methods = args.reorder
    if methods is None:
        methods = ["degree", "rcm"] + ["metis"] * bool(args.parts or find_spec("pymetis"))
    if args.parts and "metis" not in methods:
        raise InputError("--parts is for --reorder metis")
    return list(dict.fromkeys(methods))


def _summary(name: str, graph: "Structure") -> str:
    return (
        f"{name}: {graph.num_nodes:,} nodes, {graph.num_edges:,} edges, "
        f"{graph.self_loops:,} self-loops, {graph.empty_rows:,} nodes with no edge in\n"
        f"in-degree: mean {graph.mean_degree:,.1f}, median {graph.median_degree:,.0f}, "
        f"99th percentile {graph.p99_degree:,.0f}, max {graph.max_degree:,}\n"
        f"skew: Gini {graph.degree_gini:.2f}; the top 1% get {graph.hub_share:.1%} of the edges"
    )
