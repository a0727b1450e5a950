"""Times the neighbour loader with no model: sampling, gathering, growth with the graph, and DGL.

    python benchmarks/sampler.py
    python benchmarks/sampler.py --shrink 10 --device cpu

Each figure is the median of a few passes by the wall clock, in which the contenders take turns.
On the CPU, DGL's `NeighborSampler` is among them if it is installed. Prints Markdown.
"""

import argparse
import itertools
import statistics
import time

import generated
import torch
from torch_geometric.data import Data

from edgefuse.harness.config.device import gpu_name
from edgefuse.library_imports import import_dgl
from edgefuse.sampling import LinkNeighborLoader, NeighborLoader

FAN_OUTS, BATCH_SIZE, FEATURES = [15, 10, 5], 1024, 100
KEYS = {"batch_size": BATCH_SIZE, "shuffle": True, "seed": 0}


def graph_and_seeds(name, device, shrink, train_nodes):
    edge_index, count = generated.load(name, device, shrink)
    seeds = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:train_nodes]
    return Data(edge_index=edge_index, num_nodes=count), seeds


def with_attributes(graph, **attributes):
    return Data(**graph.to_dict(), **attributes)


def milliseconds(loader, device, most_batches):
    """For a batch. The first is left out, with the shuffle and the filling of a cache."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    batches = iter(loader)
    next(batches)
    wait()
    start = time.perf_counter()
    count = sum(1 for _ in itertools.islice(batches, most_batches))
    wait()
    return 1e3 * (time.perf_counter() - start) / count


class DglBatches:
    """DGL's blocks for the same seeds, with no data loader around them."""

    def __init__(self, graph, seeds):
        dgl = import_dgl()
        dgl.utils.set_num_threads(torch.get_num_threads())
        self._graph = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_nodes).formats("csc")
        self._sampler, self._seeds = dgl.dataloading.NeighborSampler(FAN_OUTS[::-1]), seeds

    def __iter__(self):
        return (self._sampler.sample(self._graph, ids) for ids in self._seeds.split(BATCH_SIZE))


def contenders(args):
    device, sizes = args.device, (args.shrink, args.train_nodes)
    graph, seeds = graph_and_seeds(args.graph, device, *sizes)
    plain = NeighborLoader(graph, FAN_OUTS, seeds, **KEYS)

    def sharing(data, **keys):
        return NeighborLoader(
            data, FAN_OUTS, seeds, neighbor_sampler=plain.node_sampler, **KEYS, **keys
        )

    group = {"Sampling": plain}
    group["Sampling and `layer_graphs()`"] = sharing(graph, transform=lambda b: b.layer_graphs())
    if device.type == "cpu":
        try:
            group["DGL's `NeighborSampler`"] = DglBatches(graph, seeds)
        except ImportError as error:
            print(f"{error}\n")
    yield graph, group

    x = torch.randn(graph.num_nodes, FEATURES, device=device)
    group = {"Sampling and gathering the features": sharing(with_attributes(graph, x=x))}
    if device.type == "cuda":
        on_host = with_attributes(graph, x=x.cpu())
        group["The same from pinned host memory"] = sharing(on_host, pin_memory=True)
        group["The same with a fifth cached"] = sharing(on_host, cache_bytes=x.nbytes // 5)
    yield graph, group

    numbers = torch.rand(graph.num_edges, device=device)
    data = with_attributes(graph, edge_number=numbers)
    keys = {"input_time": torch.full([len(seeds)], 0.5), "time_attr": "edge_number"}
    group = {"By time": NeighborLoader(data, FAN_OUTS, seeds, **KEYS, **keys)}
    group["By weight"] = NeighborLoader(data, FAN_OUTS, seeds, weight_attr="edge_number", **KEYS)
    links = graph.edge_index[:, torch.randint(graph.num_edges, seeds.shape)]
    keys = KEYS | {"batch_size": BATCH_SIZE // 4, "neg_sampling": "binary"}
    group[f"{BATCH_SIZE // 4} links and their negatives, links excluded"] = LinkNeighborLoader(
        graph, FAN_OUTS, links, exclude_label_edges=True, **keys
    )
    yield graph, group

    group = {}
    for name in ("skewed-5m", "skewed-50m"):
        other, seeds = graph_and_seeds(name, device, *sizes)
        group[f"Sampling `{name}`"] = NeighborLoader(other, FAN_OUTS, seeds, **KEYS)
    yield graph, group


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("graph", nargs="?", default="products-sized", help="a generated graph, or a graph file")
    add("--shrink", type=int, default=1, help="divide the nodes by this")
    add("--train-nodes", type=int, default=200_000)
    add("--batches", type=int, default=50, help="the most batches in a pass")
    add("--passes", type=int, default=5)
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    for index, (graph, group) in enumerate(contenders(args)):
        if index == 0:
            first = next(iter(group["Sampling"]))
            print(
                f"{gpu_name(args.device) or f'CPU, {torch.get_num_threads()} threads'}, torch "
                f"{torch.__version__}. {args.graph}: {graph.num_nodes:,} nodes, "
                f"{graph.num_edges:,} edges. The first batch has {first.num_nodes:,} nodes and "
                f"{first.num_edges:,} edges.\n\n"
                "| Loader alone | ms a batch | Range |\n|---|--:|--:|"
            )
        passes = [
            [milliseconds(loader, args.device, args.batches) for loader in group.values()]
            for _ in range(args.passes + 1)
        ]
        for name, *times in zip(group, *passes[1:], strict=True):  # the first warms the allocator
            spread = f"{min(times):.2f}–{max(times):.2f}"
            print(f"| {name} | {statistics.median(times):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
