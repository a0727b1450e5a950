"""What layers for typed graphs cost and keep, and how they run with PyTorch's features."""

import collections
import contextlib
import copy
import functools
import gc
import pickle

import pytest
import torch
from support.typed_graphs import (
    EDGES,
    NODES,
    PLANNED,
    WIDTH,
    agree,
    relational,
    results,
    typed_case,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.graph import cache
from edgefuse.nn._pairs import Pairs

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.slow]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.count += 1
            sizes = [each.numel() for each in tree_leaves(result) if torch.is_tensor(each)]
            self.largest = max([self.largest, *sizes])
        return result


def test_rgcn_at_a_width_of_512():
    _, edge_index, edge_type = relational(3)
    layer, x = ef.accelerate(pyg.RGCNConv(512, 512, 3)), torch.randn(NODES, 512)
    with torch.autocast("cpu", torch.bfloat16), Operations() as operations:
        out = layer(x, edge_index, edge_type)
    assert operations.largest <= layer.weight.numel()
    assert_close(out, pyg.RGCNConv.forward(layer, x, edge_index, edge_type), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", [*PLANNED, "rgat"])
def test_more_relations_take_no_more_operations(name):
    counts = []
    for copies in (2, 6):
        layer, arguments = typed_case(name, copies)
        ef.accelerate(layer)(*arguments)
        with Operations() as operations:
            loss = sum(each.sum() for each in tree_leaves(layer(*arguments)))
            torch.autograd.grad(loss, list(layer.parameters()), allow_unused=True)
        counts.append(operations.count)
        assert operations.largest < EDGES * WIDTH * WIDTH
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", [*PLANNED, "rgat"])
def test_compiled_pickled_and_under_autocast(name):
    theirs, arguments = typed_case(name)
    ours = pickle.loads(pickle.dumps(ef.accelerate(copy.deepcopy(theirs))))
    expected = results(theirs, arguments, theirs, torch.float32)[1:]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(
        results(ours, arguments, compiled, torch.float32)[1:], expected, atol=1e-4, rtol=1e-4
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(*arguments), theirs(*arguments), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", PLANNED)
def test_compiled_code_follows_changing_sizes(name):
    theirs, _ = typed_case(name)
    ours = ef.accelerate(copy.deepcopy(theirs))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for scale in (2, 3):
        arguments = typed_case(name, scale=scale)[1]
        with torch.no_grad():
            assert_close(compiled(*arguments), theirs(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", PLANNED)
def test_batched_gradients_and_transforms(name):
    theirs, (x, *rest) = typed_case(name)
    leaves, structure = tree_flatten(x)

    def jacobians(layer):
        def function(first):
            out = layer(tree_unflatten([first, *leaves[1:]], structure), *rest)
            return tree_leaves(out)[0][:2, :3]

        batched = torch.autograd.functional.jacobian(function, leaves[0], vectorize=True)
        return batched, torch.func.jacrev(function)(leaves[0])

    ours = ef.accelerate(copy.deepcopy(theirs))
    assert_close(jacobians(ours), jacobians(theirs), atol=1e-4, rtol=1e-4)


def calls_in_a_step(layer, arguments):
    """Unlike a dispatch mode, the profiler sees the path that keeps its plan."""
    layer.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sum(each.sin().sum() for each in tree_leaves(layer(*arguments))).backward()
    return collections.Counter(event.name for event in profile.events())


@pytest.mark.parametrize("name", PLANNED)
def test_a_warm_step_sorts_nothing_and_does_not_grow_with_the_relations(name):
    names = [
        "Aggregate",
        "Attention",
        *(
            f"aten::{op}"
            for op in ("bmm", "mm", "add", "add_", "cat", "clone", "new_empty_strided")
        ),
    ]
    counts = []
    for copies in (2, 6):
        layer, arguments = typed_case(name, copies)
        assert calls_in_a_step(ef.accelerate(layer), arguments)["aten::sort"]
        calls = calls_in_a_step(layer, arguments)
        assert not calls["aten::sort"]
        counts.append({each: calls[each] for each in names})
    assert counts[0] == counts[1]


def ids_in(arguments):
    return [each for each in tree_leaves(arguments) if each.dtype == torch.int64 and each.numel()]


def count_plans():
    gc.collect()
    return sum(type(each) is Pairs for each in gc.get_objects())


@pytest.mark.parametrize("is_warming_up", [False, True], ids=["eager", "before a capture"])
@pytest.mark.parametrize("name", PLANNED)
def test_the_plan_follows_unseen_writes_and_goes_with_its_edges(name, is_warming_up):
    before = count_plans()
    theirs, arguments = typed_case(name)
    ours, kept = ef.accelerate(copy.deepcopy(theirs)), set()
    for ids in ids_in(arguments):
        ids.numpy()[...] = ids.roll(1, -1).flip(0) if ids.dim() == 1 else ids // 2
        with cache.listing_uses() if is_warming_up else contextlib.nullcontext(), torch.no_grad():
            assert_close(ours(*arguments), theirs(*arguments), atol=1e-4, rtol=1e-4)
        kept.add(count_plans())
    assert len(kept) == 1
    assert kept.pop() > before
    del arguments, ids
    assert count_plans() == before


@pytest.mark.parametrize("name", PLANNED)
def test_training_after_inference_and_in_a_checkpoint(name):
    theirs, arguments = typed_case(name)
    ours = ef.accelerate(copy.deepcopy(theirs.double()))
    with torch.inference_mode():
        ours(tree_map_only(torch.Tensor, torch.Tensor.double, arguments[0]), *arguments[1:])
    actual = results(ours, arguments, functools.partial(checkpoint, ours, use_reentrant=False))
    assert_close(actual[1:], results(theirs, arguments, theirs)[1:])


class Pooled(torch.nn.Module):
    """It gathers and scatters itself, so the layer within it runs under the compiler."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *edges):
        x = tree_map_only(torch.Tensor, lambda each: each[torch.arange(len(each)).flip(0)], x)
        edges = tree_map_only(torch.Tensor, lambda e: e[..., torch.arange(e.shape[-1])], edges)
        out = torch.cat(tree_leaves(self.layer(x, *edges)))
        ids = torch.arange(200) % len(out)
        return out.new_zeros(3, WIDTH).index_add(0, ids % 3, out[ids].tanh() * out[ids.flip(0)])


@pytest.mark.parametrize("name", PLANNED)
def test_within_a_layer_of_ones_own(name):
    layer, arguments = typed_case(name)
    agree(Pooled(layer), arguments)


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda each: each.to(device), arguments)


def flat_results(layer, arguments, autocast=None, dtype=torch.float32):
    """The outputs' dtypes; and the outputs, the features' gradient and the parameters'."""
    dtypes = []

    def call(*args):
        with torch.autocast(
            args[0].device.type if torch.is_tensor(args[0]) else args[0]["a"].device.type,
            autocast,
            enabled=autocast is not None,
        ):
            outputs = tree_leaves(layer(*args))
        dtypes.extend(each.dtype for each in outputs)
        return [each.to(dtype) for each in outputs]

    _, outputs, grads = results(layer, arguments, call, dtype)
    count = len(tree_leaves(arguments[0]))
    parts = (outputs, grads[:count], grads[count:])
    return dtypes, [
        torch.cat([t.detach().flatten() for t in each if t is not None]) for each in parts
    ]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [*PLANNED, "fast"])
def test_within_twice_pygs_error_and_the_same_bits_again(name, autocast, device):
    theirs, arguments = typed_case(name, copies=2, scale=20)
    theirs, arguments = theirs.to(device), on(device, arguments)
    ours = ef.accelerate(copy.deepcopy(theirs))
    _, exact = flat_results(copy.deepcopy(theirs).double(), arguments, dtype=torch.float64)
    (their_dtypes, plain), (dtypes, fused) = (
        flat_results(each, arguments, autocast) for each in (theirs, ours)
    )
    assert dtypes == their_dtypes
    for mine, other, right in zip(fused, plain, exact, strict=True):
        assert (mine - right).norm() <= 2 * (other - right).norm()
    ef.clear_cache()
    assert_close(flat_results(ours, arguments, autocast)[1], fused, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("edges_change", [False, True])
@pytest.mark.parametrize("name", PLANNED)
def test_a_captured_step(name, edges_change):
    layer, arguments = typed_case(name, scale=5)
    layer, (_, *lasting), runs = ef.accelerate(layer.cuda()), on("cuda", arguments), []

    def compute(x, *edges):
        outputs = tree_leaves(layer(x, *(edges or lasting)))
        loss = sum(each.sin().sum() for each in outputs)
        grads = torch.autograd.grad(loss, list(layer.parameters()), allow_unused=True)
        return [each.detach() for each in (*outputs, *grads) if each is not None]

    def step(*given):
        runs.append(1)
        return compute(*given)

    captured = ef.capture(step)
    for _ in range(8):
        given = on("cuda", typed_case(name, scale=5)[1])[: None if edges_change else 1]
        assert_close(captured(*given), compute(*given), atol=1e-3, rtol=1e-4)
    assert len(runs) < 8


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANNED)
def test_compiled_code_keeps_the_shared_plan(name, device):
    """PyTorch 2.11 and later ones differ in what they tell code that is being compiled."""

    def count_products(copies):
        layer, arguments = typed_case(name, copies=copies)
        layer, graphs = ef.accelerate(layer.to(device)), []
        torch.compiler.reset()
        torch.compile(
            layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )(*on(device, arguments))
        return sum(graphs[0].code.count(each) for each in ("bmm", "linear", " @ "))

    assert count_products(1) == count_products(2) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rgcn", "hgt", "sage"])
def test_compiled_and_captured(name):
    layer, arguments = typed_case(name, scale=5)
    layer, arguments, runs = layer.cuda(), on("cuda", arguments), []
    ours = ef.accelerate(copy.deepcopy(layer))

    def gradients(module, forward):
        runs.append(1)
        loss = sum(each.sin().sum() for each in tree_leaves(forward(*arguments)))
        parameters = list(module.parameters())
        return torch.autograd.grad(loss, parameters, materialize_grads=True)

    want, captured = (
        gradients(layer, layer),
        ef.capture(functools.partial(gradients, ours, torch.compile(ours))),
    )
    for _ in range(8):
        assert_close(captured(), want, atol=1e-3, rtol=1e-3)
    assert len(runs) < 8
