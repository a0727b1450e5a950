"""Edges that change, whoever writes them; results edited in place; and checkpoints."""

import functools

import pytest
import torch
from support.differential import QUIET, Programs, assert_every_layer_does_as_pygs
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch_geometric import EdgeIndex

pytestmark = QUIET
PROGRAMS = Programs()


def hidden_writes(edges, new):
    yield lambda: edges.copy_(new)
    yield lambda: edges.data.copy_(new.flip(0))
    yield lambda: torch.from_dlpack(edges).copy_(new.flip(1))
    yield lambda: edges.untyped_storage().copy_(new.untyped_storage())
    if edges.is_cpu:
        yield lambda: edges.numpy().__setitem__(..., new.roll(1, 1).numpy())
    yield lambda: setattr(edges, "data", new.roll(2, 1))


@PROGRAMS.add(fused=True)
def edges_rewritten(case):
    results = [case()]
    for write in hidden_writes(case.edges, case.other):
        write()
        results.append(case.with_gradients(case()))
    return results


@PROGRAMS.add(fused=True)
def edge_index_class_rewritten(case):
    edges = EdgeIndex(case.edges, sparse_size=(13, 13))
    before = case(edges=edges)
    case.edges.data.copy_(case.other)
    return before, case(edges=edges)


@PROGRAMS.add(fused=True)
def sparse_matrix_rewritten(case):
    first, second = (torch.eye(13, device=case.x.device).roll(k, 0) for k in (1, 5))
    matrix, case.rest = first.to_sparse_csr(), [each[:13] for each in case.rest]
    before = case(edges=matrix)
    matrix.col_indices().data.copy_(second.to_sparse_csr().col_indices())
    return before, case(edges=matrix)


@PROGRAMS.add(fused=True)
def edges_rewritten_before_the_backward_pass(case):
    # PyG's own backward pass would read the new edges, so it gets a copy.
    is_ours = type(case.layer) is not case.pyg_class
    out = case(edges=case.edges if is_ours else case.edges.clone())
    case.edges.data.copy_(case.other)
    return case.with_gradients(out + case())


@PROGRAMS.add(fused=True)
def output_edited_in_place(case):
    return case.with_gradients(case().mul_(2).relu_())


@PROGRAMS.add(fused=True)
def residual_added_in_place(case):
    x = case.x * 1
    out = case(x)
    return case.with_gradients(x.add_(out) if out.shape == x.shape else out)


def checkpointed(policy, then=lambda out: out, with_pyg=True):
    def run(case):
        if type(case.layer) is case.pyg_class and not with_pyg:
            return case.with_gradients(then(case()))
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        out = checkpoint(lambda x: then(case(x)), case.x, use_reentrant=False, context_fn=contexts)
        return case.with_gradients(out)

    return run


_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
PROGRAMS.add(checkpointed(_PRODUCTS, torch.relu_), name="checkpoint_saves_products", fused=True)
# PyG's scatter works in place, so its results cannot all be saved.
_SAVE_ALL = checkpointed(lambda *_, **__: CheckpointPolicy.MUST_SAVE, with_pyg=False)
PROGRAMS.add(_SAVE_ALL, name="checkpoint_saves_all", fused=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_layer_does_as_pygs(program, device):
    assert_every_layer_does_as_pygs(program, device)
