"""Times training on batches of small graphs, each batch of another size, and prints a table.

    python benchmarks/batches.py
    python benchmarks/batches.py --hundredfold

The model is five GINE layers of width 128 with BatchNorm and mean pooling. A batch has 128 graphs
of 10 to 40 nodes. With --hundredfold it has 16 to 1,600, and the table shows what recording costs.
"""

import argparse
import contextlib
import time
from unittest import mock

import torch
import torch.nn.functional as F
from reporting.markdown import number, table
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import edgefuse as ef
from edgefuse.cuda_graphs.changing.capacities import Recordings
from edgefuse.cuda_graphs.changing.padded_step import PaddedStep

WIDTH, KINDS = 128, 16
VARIANTS = {
    "Eager PyG": (),
    "Compiled PyG": ("compile",),
    "edgefuse, captured": ("accelerate", "capture"),
    "edgefuse, compiled and captured": ("accelerate", "compile", "capture"),
}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.bonds = (torch.nn.Embedding(KINDS, WIDTH) for _ in range(2))
        mlps = (pyg.MLP([WIDTH, 2 * WIDTH, WIDTH], norm=None) for _ in range(5))
        self.convs = torch.nn.ModuleList(map(pyg.GINEConv, mlps))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(WIDTH) for _ in range(5))
        self.head = torch.nn.Linear(WIDTH, KINDS)

    def forward(self, atoms, edge_index, bonds, batch):
        x, edge_attr = self.atoms(atoms), self.bonds(bonds)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, edge_index, edge_attr)).relu()
        return self.head(pyg.global_mean_pool(x, batch))


def chains(num_graphs, device):
    batch = torch.arange(num_graphs).repeat_interleave(torch.randint(10, 41, (num_graphs,)))
    ends = (batch.diff() == 0).nonzero().flatten()
    edge_index = torch.stack([torch.cat([ends, ends + 1]), torch.cat([ends + 1, ends])])
    atoms, bonds, y = (torch.randint(KINDS, (n,)) for n in (len(batch), 2 * len(ends), num_graphs))
    return Data(atoms, edge_index, bonds, y, batch=batch).to(device)


def make_step(how, device):
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    model = ef.accelerate(model) if "accelerate" in how else model
    model = torch.compile(model, dynamic=True) if "compile" in how else model

    def step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(
            model(batch.x, batch.edge_index, batch.edge_attr, batch.batch), batch.y
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return ef.capture(step) if "capture" in how else step


def seconds_for(step, batches):
    start = time.perf_counter()
    for batch in batches:
        loss = step(batch)
    assert loss.isfinite()  # which also waits for a GPU
    return time.perf_counter() - start


def compare(args):
    batches, rows = [chains(128, args.device) for _ in range(args.batches or 40)], []
    for name in args.variants:
        step = make_step(VARIANTS[name], args.device)
        first, *later = (seconds_for(step, batches) for _ in range(4))
        rows.append([name, number(1e3 * min(later) / len(batches)), number(first)])
    print(table(["Step", "ms", "First epoch, s"], rows))


@contextlib.contextmanager
def timing(owner, name, seconds):
    original = getattr(owner, name)

    def timed(*args):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = original(*args)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def peak_mib(step, batches):
    """Reserved, since a recording's pool does not count as allocated. Also the seconds."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, seconds = torch.cuda.memory_reserved(), seconds_for(step, batches)
    return (torch.cuda.max_memory_reserved() - held) / 2**20, seconds


def hundredfold(args):
    counts = [round(16 * 100 ** (k / 199)) for k in range(200)]
    batches = [chains(count, "cuda") for count in counts]
    eager = make_step(["accelerate"], "cuda")
    with ef.use_backend("cuda"):  # builds the kernels
        seconds_for(eager, batches[-1:])
    largest, _ = peak_mib(eager, batches[-1:])
    order = torch.randint(len(batches), (args.batches or 10_000,)).tolist()
    traces, recordings = [], []
    with timing(PaddedStep, "add_trace", traces), timing(Recordings, "_record", recordings):
        step = make_step(VARIANTS["edgefuse, captured"], "cuda")
        peak, seconds = peak_mib(step, (batches[k] for k in order))
    row = [seconds, sum(traces), sum(recordings), len(recordings), peak, largest]
    header = ["In all, s", "Tracing, s", "Recording, s", "Recordings made", "Peak MiB"]
    print(table([*header, "Largest eager step, MiB"], [list(map(number, row))]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--batches", type=int)
    parser.add_argument("--hundredfold", action="store_true", help="needs a GPU")
    args = parser.parse_args()
    torch.manual_seed(0)
    (hundredfold if args.hundredfold else compare)(args)


if __name__ == "__main__":
    main()
