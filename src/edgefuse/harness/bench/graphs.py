"""The graphs that benchmarks run on: any data set or graph file, or a random one."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch_geometric.data import Data

from edgefuse.data.topology import check_size, symmetrize
from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness.bench import RANDOM_DEGREE, RANDOM_NODES
from edgefuse.harness.config.dataset import DatasetConfig, DatasetSettings, KernelSettings
from edgefuse.harness.data.node_task import prepare_graph
from edgefuse.harness.data.sources import dataset_config, load_data
from edgefuse.harness.data.synthetic import random_graph
from edgefuse.limits import require_memory


@dataclass(frozen=True)
class GraphSource:
    """A graph whose description has been checked, and whose edges are not yet read."""

    name: str
    config: DatasetConfig
    _read: Callable[[DatasetSettings], Data]

    @classmethod
    def named(cls, name: str, reference: str) -> "GraphSource":
        return cls(name, dataset_config(reference), load_data)

    @classmethod
    def from_pyg(cls, name: str) -> "GraphSource":
        return cls(name, DatasetConfig(dataset=DatasetSettings(name=name, source="pyg")), load_data)

    @classmethod
    def random(cls, name: str, num_nodes: int, avg_degree: int) -> "GraphSource":
        check_size("number of edges", num_nodes * (avg_degree + 1))  # with the self-loops

        def draw(settings: DatasetSettings) -> Data:
            # An edge is two int64 ids, and building a graph from them takes at least as much again.
            require_memory(f"the graph {name}", 32 * num_nodes * (avg_degree + 1))
            data = random_graph(num_nodes, num_nodes * avg_degree)
            return symmetrize(data) if settings.undirected else data

        return cls(name, DatasetConfig(dataset=DatasetSettings(name=name)), draw)

    def with_dataset(self, **keys: object) -> "GraphSource":
        return replace(self, config=self.config.with_dataset(**keys))

    def with_kernel_settings(self, settings: KernelSettings) -> "GraphSource":
        config = self.config.model_copy(update={"kernel_related_kwargs": settings})
        return replace(self, config=config)

    def topology(self) -> Data:
        """The edges alone: a benchmark draws its own features."""
        data = self._read(self.config.dataset)
        return Data(edge_index=data.edge_index, num_nodes=data.num_nodes)

    def prepare(self, topology: Data, device: torch.device) -> Graph:
        return prepare_graph(topology, self.config, device)[0]


def read_graph_source(args: argparse.Namespace) -> GraphSource:
    if args.dataset is None:
        degree = RANDOM_DEGREE if args.avg_degree is None else args.avg_degree
        source = GraphSource.random("random", args.num_nodes or RANDOM_NODES, degree)
    elif args.num_nodes is not None or args.avg_degree is not None:
        raise InputError("--num-nodes and --avg-degree are for a random graph, not for --dataset")
    else:
        source = GraphSource.named(args.dataset, args.dataset)
    if args.undirected:
        source = source.with_dataset(undirected=True)
    return source.with_dataset(self_loops=False) if args.no_self_loops else source
