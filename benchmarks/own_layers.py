"""Times whole training steps of layers that only the compiler fuses, and prints a table.

    python benchmarks/own_layers.py github.npz --device cpu

A model is three residual layers of width 128. Each variant runs in a process of its own, with an
empty cache of generated kernels. A time is the best of --repeats steps after the first. With
--together the processes take their first steps side by side, and are then timed in turn.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import generated
import torch
import torch.nn.functional as F
from reporting.markdown import bold, number, table, times
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax

import edgefuse as ef

WIDTH, HEADS, RELATIONS = 128, 4, 32
VARIANTS = ("pyg", "pyg compiled", "edgefuse", "edgefuse compiled")


class Indexed(torch.nn.Module):
    """Attention by distance, with no `MessagePassing`."""

    def __init__(self):
        super().__init__()
        self.lin = torch.nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, edge_index):
        src, dst = edge_index
        key, value = self.lin(x).view(len(x), HEADS, -1).chunk(2, dim=-1)
        weight = softmax(-(key[src] - key[dst]).abs().mean(-1), dst, num_nodes=len(x))
        messages = weight.unsqueeze(-1) * value[src]
        return torch.zeros_like(value).index_add(0, dst, messages).flatten(1)


class Typed(torch.nn.Module):
    def __init__(self, degrees):
        super().__init__()
        self.conv = pyg.RGCNConv(WIDTH, WIDTH, RELATIONS)
        self.register_buffer("edge_type", torch.randint(RELATIONS, (int(degrees.sum()),)))

    def forward(self, x, edge_index):
        return self.conv(x, edge_index, self.edge_type)


class EdgeNetwork(pyg.MessagePassing):
    """An MLP on every edge."""

    def __init__(self):
        super().__init__(aggr="mean")
        self.mlp = pyg.MLP([2 * WIDTH, WIDTH, WIDTH, WIDTH], act="silu", norm=None)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.mlp(torch.cat([x_i, x_j], dim=1)) * x_j


LAYERS = {
    "ResGatedGraphConv": lambda _: pyg.ResGatedGraphConv(WIDTH, WIDTH),
    "GENConv": lambda _: pyg.GENConv(WIDTH, WIDTH, learn_t=True, norm="layer"),
    "FiLMConv": lambda _: pyg.FiLMConv(WIDTH, WIDTH),
    "PNAConv": lambda degrees: pyg.PNAConv(
        WIDTH, WIDTH, ["mean", "min", "max", "std"], ["identity", "attenuation"], degrees.bincount()
    ),
    "Indexed": lambda _: Indexed(),
    "EdgeConv": lambda _: pyg.EdgeConv(pyg.MLP([2 * WIDTH, WIDTH, WIDTH], norm=None)),
    "EdgeNetwork": lambda _: EdgeNetwork(),
    "RGCNConv": Typed,
}


class Stack(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layers = torch.nn.ModuleList(make() for _ in range(3))

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = x + F.layer_norm(layer(x, edge_index), [WIDTH]).relu()
        return x


def measure(args, name, variant, all_warm, turn):
    """Milliseconds for a step, seconds for the first, and the peak memory in MiB."""
    torch.manual_seed(0)
    edge_index, num_nodes = generated.load(args.graph, args.device)
    on_gpu = edge_index.is_cuda
    model = Stack(lambda: LAYERS[name](edge_index[1].bincount().cpu())).to(args.device)
    x = torch.randn(num_nodes, WIDTH, device=args.device)
    labels = torch.randint(WIDTH, (len(x),), device=args.device)
    optimizer = torch.optim.Adam(model.parameters())
    if variant.startswith("edgefuse"):
        model = ef.accelerate(model)
    if variant.endswith("compiled"):
        model = torch.compile(model)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=args.bf16):
            loss = F.cross_entropy(model(x, edge_index), labels)
        loss.backward()
        optimizer.step()
        assert loss.isfinite()  # which also waits for a GPU
        return time.perf_counter() - start

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("edgefuse.native.generated.cache_dir", return_value=Path(folder)),
    ):
        try:
            first = step()
            torch.cuda.empty_cache()
        finally:
            all_warm.wait()
        with turn:
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            best = min(step() for _ in range(args.repeats))
            torch.cuda.empty_cache()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    return best * 1e3, first, (torch.cuda.max_memory_allocated() if on_gpu else resident) / 2**20


def measure_all(args):
    cases = [(name, variant) for name in args.layers for variant in VARIANTS]
    context, results = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager:
        for wave in [cases] if args.together else [[case] for case in cases]:
            shared = manager.Barrier(len(wave)), manager.Lock()
            with ProcessPoolExecutor(len(wave), context) as pool:
                futures = [pool.submit(measure, args, *case, *shared) for case in wave]
                results += [future.result() for future in futures]
    return dict(zip(cases, results, strict=True))


def row(name, results, with_first_step):
    (eager, compiled, ours, _), (_, _, first, _), memory = zip(*results, strict=True)
    steps = [number(result[0]) for result in results]
    leads = [bold(times(compiled / ours)), times(eager / ours)]
    return [
        f"`{name}`",
        *steps,
        *leads,
        *[number(first)] * with_first_step,
        *map(number, memory[1:3]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph", help="an .npz file, or the name of a generated graph")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    parser.add_argument("--together", action="store_true")
    args = parser.parse_args()
    found, alone = measure_all(args), not args.together
    header = ["Layer", "Eager PyG", "Compiled PyG", "edgefuse", "edgefuse, compiled"]
    header += ["Over compiled PyG", "Over eager PyG", *["Our first step, s"] * alone]
    header += ["Compiled PyG, MiB", "edgefuse, MiB"]
    rows = [row(name, [found[name, each] for each in VARIANTS], alone) for name in args.layers]
    print(table(header, rows))


if __name__ == "__main__":
    main()
