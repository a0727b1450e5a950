"""The layers under `torch.func`, forward mode and batched gradients."""

import copy

import pytest
import torch
from support.differential import QUIET, Programs, assert_every_layer_does_as_pygs
from torch import func
from torch.autograd import forward_ad, functional

pytestmark = QUIET
PROGRAMS = Programs()


@PROGRAMS.add
def func_derivatives(case):
    def loss(x):
        return case(x).sin().sum()

    x = case.x.detach()
    first = func.grad(loss)(x), func.jacrev(case)(x), func.jacfwd(case)(x)
    return first, func.jvp(func.grad(loss), (x,), (x.cos(),)), case.with_gradients(case())


@PROGRAMS.add(slow=True)
def linearized(case):
    x = case.x.detach()
    return func.linearize(case, x)[1](x.cos())


@PROGRAMS.add
def functionalized(case):
    return func.functionalize(case)(case.x.detach(), case.edges), case()


@PROGRAMS.add
def vmap_over_features(case):
    gradient = func.grad(lambda x: case(x).sin().sum())
    return func.vmap(gradient)(torch.stack([case.x, case.x.cos()]).detach())


@PROGRAMS.add
def vmap_over_edges(case):
    edges = torch.stack([case.edges, case.other])
    return case.with_gradients(func.vmap(case, (None, 0))(case.x, edges))


@PROGRAMS.add
def vmap_over_weights(case):
    state = func.stack_module_state([case.layer, copy.deepcopy(case.layer)])

    def call(state, _):
        return func.functional_call(case.layer, state, (case.x, case.edges, *case.rest))

    return func.vmap(call)(state, torch.ones(2))


@PROGRAMS.add
def forward_mode(case):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(case(forward_ad.make_dual(case.x, case.x.cos()))))


@PROGRAMS.add(fused=True)
def batched_gradients(case):
    leaves = [case.x, *(each.requires_grad_() for each in case.rest)]
    out = case()
    vectors = case.vectors(out)
    legacy = torch.autograd.grad(out, leaves, vectors, retain_graph=True, is_grads_batched=True)
    return legacy, func.vmap(lambda v: torch.autograd.grad(out, leaves, v))(vectors)


@PROGRAMS.add(fused=True)
def vectorised_hessian(case):
    return functional.hessian(lambda x: case(x).sin().sum(), case.x, vectorize=True)


@PROGRAMS.add(fused=True)
def dual_gradient(case):
    out = case()
    with forward_ad.dual_level():
        (grad,) = torch.autograd.grad(out, case.x, forward_ad.make_dual(*case.vectors(out)[:2]))
        return tuple(forward_ad.unpack_dual(grad))


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_layer_does_as_pygs(program, device):
    assert_every_layer_does_as_pygs(program, device)
