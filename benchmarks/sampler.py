"""Times the neighbour loader with no model: sampling, gathering, growth with the graph, and DGL.

    python benchmarks/sampler.py
    python benchmarks/sampler.py --shrink 10 --device cpu

Each figure is the median of a few passes by the wall clock, in which the contenders take turns.
On the CPU, DGL's `NeighborSampler` is among them if it is installed. Prints Markdown.
"""

import argparse
import importlib.util
import itertools
import statistics
import time

import generated
import torch
from torch_geometric.data import Data

from edgefuse.harness.config.device import gpu_name
from edgefuse.library_imports import import_dgl
from edgefuse.sampling import LinkNeighborLoader, NeighborLoader, SampledBatch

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


def sampling(args, graph, seeds):
    plain = NeighborLoader(graph, FAN_OUTS, seeds, **KEYS)
    first = next(iter(plain))
    keys = {"neighbor_sampler": plain.node_sampler, "transform": SampledBatch.layer_graphs}
    yield f"Sampling {first.num_nodes:,} nodes and {first.num_edges:,} edges", plain
    yield "Sampling and `layer_graphs()`", NeighborLoader(graph, FAN_OUTS, seeds, **KEYS, **keys)
    if args.device.type == "cpu" and importlib.util.find_spec("dgl"):
        yield "DGL's `NeighborSampler`", DglBatches(graph, seeds)


def features(args, graph, seeds):
    x = torch.randn(graph.num_nodes, FEATURES, device=args.device)
    on_device = NeighborLoader(with_attributes(graph, x=x), FAN_OUTS, seeds, **KEYS)
    yield "Sampling and gathering the features", on_device
    if x.is_cuda:
        data = with_attributes(graph, x=x.cpu())
        keys = KEYS | {"neighbor_sampler": on_device.node_sampler, "pin_memory": True}
        for name, size in (("from pinned host memory", 0), ("with a fifth cached", x.nbytes // 5)):
            yield (
                f"The same {name}",
                NeighborLoader(data, FAN_OUTS, seeds, cache_bytes=size, **keys),
            )


def kinds(args, graph, seeds):
    data = with_attributes(graph, edge_number=torch.rand(graph.num_edges, device=args.device))
    keys = {"input_time": torch.full([len(seeds)], 0.5), "time_attr": "edge_number"}
    yield "By time", NeighborLoader(data, FAN_OUTS, seeds, **KEYS, **keys)
    yield "By weight", NeighborLoader(data, FAN_OUTS, seeds, weight_attr="edge_number", **KEYS)
    links = graph.edge_index[:, torch.randint(graph.num_edges, seeds.shape)]
    keys = {"batch_size": BATCH_SIZE // 4, "neg_sampling": "binary", "exclude_label_edges": True}
    name = f"{BATCH_SIZE // 4} links, excluded, and their negatives"
    yield name, LinkNeighborLoader(graph, FAN_OUTS, links, **KEYS | keys)


def growth(args, *_):
    for name in ("skewed-5m", "skewed-50m"):
        graph, seeds = graph_and_seeds(name, args.device, args.shrink, args.train_nodes)
        yield f"Sampling `{name}`", NeighborLoader(graph, FAN_OUTS, seeds, **KEYS)


SECTIONS = {section.__name__: section for section in (sampling, features, kinds, growth)}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("graph", nargs="?", default="products-sized", help="a generated graph, or a graph file")
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add("--shrink", type=int, default=1, help="divide the nodes by this")
    add("--train-nodes", type=int, default=200_000)
    add("--batches", type=int, default=50, help="the most batches in a pass")
    add("--passes", type=int, default=5)
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    graph, seeds = graph_and_seeds(args.graph, args.device, args.shrink, args.train_nodes)
    print(
        f"{gpu_name(args.device) or f'CPU, {torch.get_num_threads()} threads'}, torch "
        f"{torch.__version__}. {args.graph}: {graph.num_nodes:,} nodes, {graph.num_edges:,} edges."
        "\n\n| Loader alone | ms a batch | Range |\n|---|--:|--:|"
    )
    for section in args.sections:
        group = dict(SECTIONS[section](args, graph, seeds))
        passes = [
            [milliseconds(loader, args.device, args.batches) for loader in group.values()]
            for _ in range(args.passes + 1)
        ]
        for name, *times in zip(group, *passes[1:], strict=True):  # the first warms the allocator
            spread = f"{min(times):.2f}–{max(times):.2f}"
            print(f"| {name} | {statistics.median(times):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
