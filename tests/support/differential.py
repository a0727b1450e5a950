"""One program runs on PyG's layer and on ours. Whatever PyG computes, we must compute too."""

import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from support.layers import (
    EDGE_WIDTH,
    LAYERS,
    WIDTH,
    default_inputs,
    layer_pair,
    on_our_kernels,
    random_edges,
)
from torch_geometric import nn as pyg

QUIET = [
    pytest.mark.filterwarnings("ignore:edgefuse falls back"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]

# Beside each layer's defaults, the settings that take another way through its code.
VARIANTS = {
    "GCNConv": [{"bias": False, "out_channels": WIDTH}, {"out_channels": 3, "weights": True}],
    "SAGEConv": [{"out_channels": 3}, {"aggr": "max", "root_weight": False}],
    "GraphConv": [{"weights": True}],
    "GINConv": [{"train_eps": True}],
    "GINEConv": [{"nn": torch.nn.Linear(WIDTH, WIDTH)}],
    "GATConv": [{"bias": False, "edge_dim": EDGE_WIDTH, "add_self_loops": False}],
    "GATv2Conv": [{"bias": False, "edge_dim": EDGE_WIDTH}],
    "TransformerConv": [{"root_weight": False}, {"beta": True, "edge_dim": EDGE_WIDTH}],
    "SGConv": [{"out_channels": 3}],
    "APPNP": [{"normalize": False, "weights": True}],
    "SimpleConv": [{"aggr": "mean", "weights": True}],
}
CONFIGS = [(name, options) for name in LAYERS for options in ({}, *VARIANTS.get(name, ()))]


class Case:
    """A layer, and seeded inputs. Calling it passes the per-edge input along."""

    def __init__(self, layer, name, options, seed, device):
        self.layer = layer.to(device)
        x, edges, *rest = default_inputs(name, seed=seed)
        if options.get("weights") or "edge_dim" in options:
            rest = [torch.rand(50) + 0.1 if "weights" in options else torch.randn(50, EDGE_WIDTH)]
        self.x, self.rest = x.to(device).requires_grad_(), [each.to(device) for each in rest]
        self.edges, self.other = edges.to(device), random_edges(seed=seed + 1).to(device)
        self.pyg_class = getattr(pyg, name)

    def __call__(self, x=None, edges=None):
        x, edges = self.x if x is None else x, self.edges if edges is None else edges
        return self.layer(x, edges, *self.rest)

    def with_gradients(self, out):
        leaves = [self.x, *self.layer.parameters()]
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    def vectors(self, out):
        return torch.arange(3.0 * out.numel(), device=out.device).cos().view(3, *out.shape)


class Program(NamedTuple):
    run: Callable
    fused: bool
    """Also demands that PyG's message passing does not run."""
    slow: bool
    """Takes one configuration of each layer: the last for which PyG gives a reference."""


class Programs(list):
    """The parameters of a test."""

    def add(self, run=None, *, name=None, fused=False, slow=False):
        """Also a decorator, with or without its options."""
        if run is None:
            return functools.partial(self.add, fused=fused, slow=slow)
        marks = [pytest.mark.slow] * slow
        self.append(pytest.param(Program(run, fused, slow), id=name or run.__name__, marks=marks))
        return run


def run_both(run, name, options, device, fused=False):
    seed = zlib.crc32(f"{name} {sorted(options)}".encode()) % 1000
    layers = layer_pair(name, **{key: v for key, v in options.items() if key != "weights"})
    ours, theirs = (Case(layer, name, options, seed, device) for layer in layers)
    try:
        expected = run(theirs)
    except Exception as error:
        raise NoReferenceError from error
    if fused:
        with on_our_kernels(device):
            return run(ours), expected
    return run(ours), expected


class NoReferenceError(Exception):
    """PyG's own layer cannot run the program."""


def assert_alike(actual, expected):
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif expected is not None:
        scale = (
            max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
            if torch.is_tensor(expected)
            else 0
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5 * scale, equal_nan=True)


def assert_every_layer_does_as_pygs(program, device):
    run, fused, slow = program
    compared, failures = set(), {}
    for layer, options in reversed(CONFIGS):
        if slow and layer in compared:
            continue
        try:
            assert_alike(*run_both(run, layer, options, device, fused))
            compared.add(layer)
        except NoReferenceError:
            continue
        except Exception as error:
            failures[f"{layer} {options}"] = error
    if failures:
        summary = "\n".join(f"{case}: {error!r:.300}" for case, error in failures.items())
        raise AssertionError(summary) from next(iter(failures.values()))
    # Where PyG adds self-loops, its shapes depend on the data, which some tools cannot follow.
    assert len(compared) >= 6, compared
