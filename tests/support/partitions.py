"""Graphs with awkward parts, and the comparison of a partitioned call with the whole graph's."""

import os
import signal

import torch
import torch.distributed as dist
from support.graphs import random_edges

import edgefuse as ef
from edgefuse.distributed import PartitionedGraph

NODES = 31


def _scattered(size):
    return torch.randint(size, (NODES,), generator=torch.Generator().manual_seed(size))


def layout(name, size):
    """The edges, and the `owners` argument."""
    edges = random_edges(NODES, NODES - 2, 260, seed=7, skew=2)
    owners = _scattered(size)
    of_src, of_dst = owners[edges]
    return {
        "ranges": (edges, "ranges"),
        "scattered": (edges, owners),
        "sparse": (edges[:, :40], owners),
        "a rank with no halo": (edges[:, (of_dst != 0) | (of_src == 0)], owners),
        "no halo at all": (edges[:, of_src == of_dst], owners),
        "no local edges": (edges[:, of_src != of_dst], owners),
        "a rank with no nodes": (edges, _scattered(max(size - 1, 1))),
        "no edges": (edges[:, :0], "ranges"),
    }[name]


LAYOUTS = [
    "ranges",
    "scattered",
    "sparse",
    "a rank with no halo",
    "no halo at all",
    "no local edges",
    "a rank with no nodes",
    "no edges",
]


class Pair:
    """One graph twice: whole, and as this rank's part."""

    def __init__(self, name, device, loops=False):
        edges, owners = layout(name, dist.get_world_size())
        self.name, self.device = name, device
        self.whole = ef.Graph.from_edge_index(edges.to(device), NODES)
        self.part = PartitionedGraph.split(edges, NODES, owners=owners, device=device)
        self.own = {"node": self.part.nodes, "edge": self.part.edges.long()}
        if loops:
            self.own["edge"] = torch.cat([self.own["edge"], self.part.nodes + edges.size(1)])
            self.whole, self.part = self.whole.with_self_loops(), self.part.with_self_loops()
        torch.manual_seed(0)

    def draw(self, kind, *shape, dtype=torch.float32):
        """An input with a row for each "node" or "edge", or else "shared" by all ranks."""
        rows = {"node": [NODES], "edge": [self.whole.num_edges], "shared": []}[kind]
        return kind, torch.randn(*rows, *shape).to(self.device, dtype)

    def assert_same(self, call, *inputs, gives=("node",), order=1, **tolerance):
        """Compares the results of `call(graph, *tensors)`, and their derivatives up to `order`."""
        kinds = [kind for kind, _ in inputs]
        expected = self._results(self.whole, call, inputs, gives, order)
        actual = self._results(self.part, call, inputs, gives, order)
        tolerance = tolerance or {"rtol": 1e-4, "atol": 2e-5}
        for index, kind in enumerate([*gives, *kinds * order]):
            if kind == "shared":
                dist.all_reduce(actual[index])
            torch.testing.assert_close(
                actual[index],
                self._share(self.part, kind, expected[index]),
                equal_nan=True,
                msg=lambda text, index=index: f"{self.name}, result {index}: {text}",
                **tolerance,
            )

    def _share(self, graph, kind, tensor):
        return tensor if graph is self.whole or kind == "shared" else tensor[self.own[kind]]

    def _results(self, graph, call, inputs, gives, order):
        leaves = [self._share(graph, *each).clone().requires_grad_() for each in inputs]
        outputs = call(graph, *leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        results, kinds = list(outputs), gives
        for remaining in reversed(range(order)):
            torch.manual_seed(1)
            loss = 0
            for kind, out in zip(kinds, outputs, strict=True):
                if kind != "shared":
                    _, weights = self.draw(kind, *out.shape[1:])
                    terms = out * self._share(graph, kind, weights)
                    loss = loss + (terms.sin() if order > 1 else terms).sum()
            outputs = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
            results += outputs
            kinds = [kind for kind, _ in inputs]
        return [result.detach().clone(memory_format=torch.contiguous_format) for result in results]


def train_until_killed(flags):
    """gnn-train, whose last rank is killed in the middle of epoch 6."""
    from edgefuse.harness.cli.train import main
    from edgefuse.harness.trainers import step

    steps = iter(range(5))

    def die_in_time(model):
        if next(steps, None) is None and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        ef.distributed.sum_gradients(model)

    step.sum_gradients = die_in_time
    return main(flags)
