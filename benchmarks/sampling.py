"""Times an epoch of sampled 3-layer SAGE, with our layers and with PyG's on the same batches.

    python benchmarks/sampling.py
    python benchmarks/sampling.py --shrink 100 --train-nodes 4096 --device cpu

Both compute each layer only for the nodes that the next one needs, and on a GPU under bf16
autocast. sampler.py times the loader alone. Prints Markdown.
"""

import argparse
import itertools
import statistics
import time

import generated
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import edgefuse as ef
from edgefuse.backends import record_backends
from edgefuse.harness.config.device import gpu_name
from edgefuse.sampling import NeighborLoader

FAN_OUTS, BATCH_SIZE, WIDTHS = [15, 10, 5], 1024, [100, 256, 256, 47]
FEW_BATCHES = 20


def as_graph(batch, layer, x):
    return layer


def as_tensor(batch, layer, x):
    return batch.edge_index[:, : layer.num_edges]


def as_matrix(batch, layer, x):
    """With this, PyG stores no row for each edge. The edges are sorted by destination already."""
    sources, destinations = as_tensor(batch, layer, x)
    offsets = torch.searchsorted(destinations, torch.arange(layer.num_dst + 1, device=x.device))
    ones, shape = x.new_ones(layer.num_edges), (layer.num_dst, layer.num_src)
    return torch.sparse_csr_tensor(offsets, sources, ones, shape, check_invariants=False)


CONTENDERS = {
    "edgefuse, compiled and replayed": (ef.nn.SAGEConv, as_graph),
    "edgefuse, replayed": (ef.nn.SAGEConv, as_graph),
    "edgefuse": (ef.nn.SAGEConv, as_graph),
    "PyG, `edge_index`": (pyg.SAGEConv, as_tensor),
    "PyG, sparse matrix": (pyg.SAGEConv, as_matrix),
}


def build_step(name, device):
    conv_type, edges_of = CONTENDERS[name]
    torch.manual_seed(0)
    convs = torch.nn.ModuleList(conv_type(*pair) for pair in itertools.pairwise(WIDTHS)).to(device)
    optimizer = torch.optim.Adam(convs.parameters(), lr=3e-3, fused=True)

    # One compiled part is enough for `capture` to compile the whole padded step.
    activation = (
        torch.compile(lambda x: x.relu(), dynamic=True) if "compiled" in name else torch.relu
    )

    def step(batch):
        optimizer.zero_grad()
        x = batch.x
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            for conv, layer in zip(convs, batch.layer_graphs(), strict=True):
                x = conv((x, x[: layer.num_dst]), edges_of(batch, layer, x))
                x = x if conv is convs[-1] else activation(x)
            loss = F.cross_entropy(x, batch.y[: batch.batch_size])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return ef.capture(step) if name.endswith("replayed") else step


def seconds(device, action, items):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for item in items:
        action(item)
    wait()
    return time.perf_counter() - start


def few(loader):
    loader.set_epoch(0)
    return itertools.islice(loader, FEW_BATCHES)


def report_model(name, loader, epochs):
    device = loader.device
    step = build_step(name, device)
    with record_backends() as ran:
        losses = [step(batch) for batch in few(loader)]
    assert ran == ({device.type} if name.startswith("edgefuse") else set()), ran
    # New batches, so that this includes building their plans.
    alone = 1e3 * seconds(device, step, list(few(loader))) / len(losses)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    loader.set_epoch(1)
    times = [seconds(device, step, loader) for _ in range(epochs)]
    peak = f"{(torch.cuda.max_memory_allocated() - held) / 2**20:,.0f}" if held else "–"
    print(
        f"| {name} | {statistics.median(times):.2f} | {min(times):.2f}–{max(times):.2f} "
        f"| {alone:.2f} | {peak} | {losses[-1]:.4f} |",
        flush=True,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("graph", nargs="?", default="products-sized", help="a generated graph, or a graph file")
    add("--shrink", type=int, default=1, help="divide the nodes by this, for a rehearsal")
    add("--train-nodes", type=int, default=200_000)
    add("--epochs", type=int, default=3, help="timed epochs for each model")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    device = args.device

    edge_index, count = generated.load(args.graph, device, args.shrink)
    torch.manual_seed(0)
    x = torch.randn(count, WIDTHS[0], device=device)
    y = x[:, : WIDTHS[-1]].argmax(1)
    train = torch.randperm(count, device=device)[: args.train_nodes]
    keys = {"batch_size": BATCH_SIZE, "shuffle": True, "seed": 0, "filter_per_worker": True}
    loader = NeighborLoader(Data(x, edge_index, y=y), FAN_OUTS, train, **keys)
    first = next(few(loader))
    print(
        f"{gpu_name(device) or 'CPU'}, torch {torch.__version__}. {args.graph}: {count:,} nodes, "
        f"{edge_index.size(1):,} edges. An epoch has {len(loader)} batches; the first has "
        f"{first.num_nodes:,} nodes and {first.num_edges:,} edges.\n\n"
        "| Layers | Epoch with sampling, s | Range | Model alone, ms a batch "
        f"| Peak MiB above the data | Loss at step {min(FEW_BATCHES, len(loader))} |\n"
        "|---|---|---|---|---|---|"
    )
    for name in CONTENDERS:
        try:
            report_model(name, loader, args.epochs)
        except RuntimeError as error:  # PyTorch's sparse products lack some dtypes
            print(f"| {name} | failed: {str(error).splitlines()[0]} | | | | |")


if __name__ == "__main__":
    main()
