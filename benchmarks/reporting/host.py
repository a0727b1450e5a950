"""The host's time for a layer call, over that of PyG's layer. This runs in a `Worker`'s process.

The graphs are so small that a call is all Python and launches. The two layers take turns every few
calls, so the host's speed and its other load cancel in the ratio.
"""

import copy
import itertools
import statistics
import time

import torch
from torch_geometric import nn as pyg

import edgefuse as ef
from reporting import measure

_NODES, _EDGES, _CHANNELS = 100, 400, (10, 20)
_GRAPHS = 64
_CALLS_A_TURN = 10


def _gin(in_channels, out_channels):
    first, second = (torch.nn.Linear(each, out_channels) for each in (in_channels, out_channels))
    return pyg.GINConv(torch.nn.Sequential(first, torch.nn.ReLU(), second))


_LAYERS = {
    "gcn": pyg.GCNConv,
    "sage": pyg.SAGEConv,
    "gin": _gin,
    "gatv2": pyg.GATv2Conv,
    "transformer": pyg.TransformerConv,
}


def machine(setup):
    torch.set_num_threads(1)  # waking threads would be most of so short a call
    return measure.machine(setup)


def ratio(setup, case, seconds):
    """Of the median calls, over as many turns as fit in `seconds`."""
    torch.manual_seed(0)
    device = torch.device(setup.device)
    theirs = _LAYERS[case.layer](*_CHANNELS).to(device)
    ours = ef.accelerate(copy.deepcopy(theirs), optimize=not case.new_graphs)
    x = torch.randn(_NODES, _CHANNELS[0], device=device)
    graphs = [torch.randint(_NODES, (2, _EDGES), device=device) for _ in range(_GRAPHS)]
    make_call = _on_new_graphs if case.new_graphs else _warm
    calls = [make_call(layer, x, graphs) for layer in (ours, theirs)]

    _take_turns(calls, device, 0)  # compiles and binds
    our_times, their_times = _take_turns(calls, device, seconds)
    return statistics.median(our_times) / statistics.median(their_times)


def _warm(layer, x, graphs):
    x = x.clone().requires_grad_()
    leaves, out_grad = [x, *layer.parameters()], x.new_ones(_NODES, _CHANNELS[1])
    return lambda: torch.autograd.grad(layer(x, graphs[0]), leaves, out_grad)


def _on_new_graphs(layer, x, graphs):
    upcoming = itertools.cycle(graphs)
    return lambda: layer(x, next(upcoming).clone())  # a tensor that no cache has seen


def _take_turns(calls, device, seconds):
    """Times single calls: most fit in one of the scheduler's slices, which a block would not."""
    times, deadline = [[] for _ in calls], time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            for _ in range(_CALLS_A_TURN):
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    return times
