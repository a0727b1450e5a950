"""Infinities, NaN, and one value for all edges."""

import pytest
import torch
from support.differential import QUIET, Programs, assert_every_layer_does_as_pygs

pytestmark = QUIET
PROGRAMS = Programs()


@PROGRAMS.add(fused=True)
def one_value_for_all_edges(case):
    case.rest = [each[:1].requires_grad_() for each in case.rest]
    out = case()
    return out, torch.autograd.grad(out.sin().sum(), [case.x, *case.rest])


@PROGRAMS.add(fused=True)
def infinities(case):
    results = []
    for value in (torch.inf, -torch.inf, torch.nan):
        x = case.x.detach().clone()
        x[3, 1] = value
        results.append(case(x))
    return results


@PROGRAMS.add(fused=True)
def nan_in_a_node_with_no_edges(case):
    x = torch.cat([case.x, torch.full_like(case.x[:1], torch.nan)])
    out, gradients = case.with_gradients(case(x)[:13])
    return out, bool(all(each.isfinite().all() for each in gradients)) or None


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_layer_does_as_pygs(program, device):
    assert_every_layer_does_as_pygs(program, device)
