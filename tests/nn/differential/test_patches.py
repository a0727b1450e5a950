"""Layers that are patched, hooked or cached."""

import copy
import functools
import io
import sys
from unittest import mock

import pytest
import torch
from support.differential import QUIET, Programs, assert_every_layer_does_as_pygs
from torch_geometric import nn as pyg

import edgefuse as ef

pytestmark = QUIET
PROGRAMS = Programs()


def doubled(function):
    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        return 2 * result if isinstance(result, torch.Tensor) else (result[0], 2 * result[1])

    return patched


@PROGRAMS.add
def patched_one_by_one(case):
    layer, aggregation = case.layer, case.layer.aggr_module
    steps = ["message", "aggregate", "update", "propagate", "_index_select"]
    steps += ["edge_update", "edge_updater"] if "GAT" in type(layer).__name__ else []
    places = [(owner, step) for step in steps for owner in (layer, case.pyg_class)]
    places += [(pyg.MessagePassing, "update"), (case.pyg_class, "forward"), (pyg.Linear, "forward")]
    places += [(each, "forward") for each in (aggregation, type(aggregation))]
    places += [(pyg.Aggregation, "reduce"), *((each, "forward") for each in layer.children())]
    module = sys.modules[case.pyg_class.__module__]
    places += [(module, name) for name in ("softmax", "gcn_norm") if hasattr(module, name)]
    results = [case()]
    for owner, name in places:
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            results.append(case())
    results.append(case())
    assert ef.nn.fusion_report(layer)[""] == "fused" or type(layer) is case.pyg_class
    return results


@PROGRAMS.add
def hooked_one_by_one(case):
    def scale_gradient(module, inputs, outputs):
        return tuple(None if each is None else 3 * each for each in inputs)

    results = []
    for module in case.layer.children():
        with module.register_forward_hook(lambda module, inputs, out: out.tanh()):
            results.append(case.with_gradients(case()))
        with module.register_full_backward_hook(scale_gradient):
            results.append(case.with_gradients(case()))
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out + 1):
        results.append(case())
    return results


@PROGRAMS.add
def cached_on_every_path(case):
    case.layer.cached, case.rest, results = True, [each.detach() for each in case.rest], []
    larger = torch.cat([case.x, case.x[:2]])
    then = [
        lambda layer: layer.register_message_forward_hook(lambda *_: None) and layer,
        lambda layer: setattr(layer, "cached", False) or layer,
        lambda layer: setattr(layer, "_cached_edge_index", None) or layer,
        lambda layer: torch.jit.script(layer) if hasattr(layer, "_cached_edge_index") else layer,
        lambda layer: torch.load(saved(layer), weights_only=False),
    ]
    with torch.no_grad():
        for change in then:
            layer = copy.deepcopy(case.layer)
            layer(case.x, case.edges, *case.rest)
            results.append(change(layer)(case.x, case.other, *case.rest))
        return results, case(), case(larger, case.other), case(edges=case.other)


def saved(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_layer_does_as_pygs(program, device):
    assert_every_layer_does_as_pygs(program, device)
