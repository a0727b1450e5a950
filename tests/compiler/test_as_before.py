"""A fused layer behaves as it did: what it keeps, edits, hooks and hands to other code."""

import copy
import functools
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import scatter, softmax

import edgefuse as ef

NODES, EDGES, WIDTH = 12, 70, 8


def graph():
    edge_index = torch.randint(NODES - 1, (2, EDGES))  # the last node has no edge
    return torch.randn(NODES, WIDTH, dtype=torch.float64), edge_index


def total(messages, ids):
    return scatter(messages, ids, dim_size=NODES)


def agree(function, is_fused=True):
    """In every output, and in the gradient of the features."""
    x, edge_index = graph()
    fused, results = ef.accelerate(function), []
    for each in (function, fused):
        leaf = x.clone().requires_grad_()
        outputs = each(leaf * 1, edge_index.clone())
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert all(type(output) is torch.Tensor for output in outputs)
        sum(output.sin().sum() for output in outputs).backward()
        results.append((*outputs, leaf.grad))
    assert_close(results[1], results[0])
    assert ef.nn.fusion_report(fused)[""].startswith("fused") == is_fused


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


class StraightThrough(torch.autograd.Function):
    """It never reads `soft`."""

    @staticmethod
    def forward(ctx, hard, soft):
        return hard.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad


def scripted_swish(x: torch.Tensor):
    return x * torch.sigmoid(x)


def edits_the_table_after_the_gather(x, edges):
    messages = x[edges[0]].tanh()
    x += 1
    return total(messages * x[edges[1]], edges[1])


def edits_the_table_after_the_scatter(x, edges):
    hidden = x * 2
    out = total(hidden[edges[0]].tanh(), edges[1]) @ torch.eye(WIDTH, dtype=x.dtype)
    hidden += out
    return hidden


def edits_the_table_through_numpy(x, edges):
    table = x.detach().clone()
    messages = table[edges[0]] * x[edges[1]]
    table.numpy()[:] = 7
    return total(messages, edges[1])


def edits_the_ids(x, edges):
    x, edges = x.detach() + 0 * x.sum(), edges.clone()
    messages = x.detach()[edges[0]].tanh()
    edges[0] = edges[1].flip(0)
    return total(messages * x[edges[0]], edges[1])


def edits_a_message_that_has_a_view(x, edges):
    messages = x[edges[0]] + x[edges[1]]
    heads = messages.view(-1, 2, WIDTH // 2)
    messages.mul_(3)
    return total(heads.tanh(), edges[1])


def edits_a_view_of_a_message(x, edges):
    messages = x[edges[0]] + x[edges[1]]
    messages[:, :3].mul_(3)
    messages[:, 5] = 2
    return total(messages * x[edges[0]], edges[1])


def edits_a_message_between_two_uses(x, edges):
    messages = x[edges[0]] + x[edges[1]]
    before = messages * 2
    messages -= 1
    return total(before * messages, edges[1])


def adds_a_message_to_a_real_tensor(x, edges):
    messages = torch.ones(EDGES, WIDTH, dtype=x.dtype)
    messages += x[edges[0]].tanh()
    return total(messages * x[edges[1]], edges[1])


def broadcasts_a_constant(x, edges):
    messages = x[edges[0]]
    shift = torch.full((WIDTH,), 2.0, dtype=x.dtype)
    return total((messages + shift) * messages.new_ones(EDGES, 1), edges[1]), shift


def edits_the_result(x, edges):
    out = scatter(x[edges[0]].tanh(), edges[1], dim_size=NODES, reduce="sum")
    real = out @ torch.eye(WIDTH, dtype=x.dtype)
    out += 1
    return out.relu_(), real


def adds_into_a_buffer_made_first(x, edges):
    out = x.clone()
    alias = out[:, :4]
    out.index_add_(0, edges[1], x[edges[0]].tanh())
    return out, alias * 1


def adds_twice_into_zeros(x, edges):
    messages = x[edges[0]] * x[edges[1]]
    out = torch.zeros_like(x)
    out.index_add_(0, edges[1], messages)
    out.index_put_((edges[0],), messages.tanh(), accumulate=True)
    return out


def returns_a_message_and_its_sum(x, edges):
    weights = softmax((x[edges[0]] * x[edges[1]]).sum(1), edges[1], num_nodes=NODES)
    return total(weights[:, None] * x[edges[0]], edges[1]), weights


def uses_a_message_after_its_sum(x, edges):
    gate = (x[edges[0]] + x[edges[1]]).sigmoid()
    out = F.batch_norm(total(gate * x[edges[0]], edges[1]), None, None, training=True)
    return out, F.batch_norm(gate, None, None, training=True)


def takes_forces_from_a_message(x, edges):
    offset = x[edges[0]] - x[edges[1]]
    energy = total(offset.square().sum(1).cos(), edges[1]).square().sum()
    (force,) = torch.autograd.grad(energy, offset, create_graph=True)
    return energy, total(force, edges[1])


def hooks_a_message(x, edges):
    messages = x[edges[0]].tanh()
    later = messages * x[edges[1]]
    messages.register_hook(lambda grad: grad * 5)
    return total(later, edges[1])


def hooks_a_message_after_its_sum(x, edges):
    messages = x[edges[0]].tanh()
    out = total(messages * x[edges[1]], edges[1]).cumsum(0)
    messages.register_hook(lambda grad: grad * 5)
    return out


def calls_an_autograd_function(x, edges):
    offset = x[edges[0]] - x[edges[1]]
    out = total(Reverse.apply(offset.tanh()) * offset, edges[1])
    return out, *torch.autograd.grad(out.square().sum(), offset, retain_graph=True)


def calls_a_function_that_reads_nothing(x, edges):
    soft = (x[edges[0]] + x[edges[1]]).sigmoid()
    return total(StraightThrough.apply((soft > 0.5).double(), soft) * x[edges[0]], edges[1])


def calls_torchscript(x, edges):
    offset = x[edges[0]] - x[edges[1]]
    out = total(torch.jit.script(scripted_swish)(offset) * offset, edges[1])
    return out, *torch.autograd.grad(out.square().sum(), offset, retain_graph=True)


def checkpoints_a_part(x, edges):
    def part(messages):
        return total((messages * x[edges[1]]).tanh(), edges[1])

    messages = x[edges[0]].sin()
    return tuple(checkpoint(part, messages * k, use_reentrant=False) for k in (1, 2))


def checkpoints_by_reentry(x, edges):
    return total(checkpoint(torch.tanh, x[edges[0]] * x[edges[1]], use_reentrant=True), edges[1])


def has_a_part_with_no_gradient(x, edges):
    with torch.no_grad():
        weights = softmax(x[edges[0]], edges[1], num_nodes=NODES)
    return total(weights * x[edges[0]], edges[1])


def branches_on_a_message(x, edges):
    messages = x[edges[0]] * x[edges[1]]
    if messages.max() > 0 and f"{messages}":
        messages = messages / len(messages)
    return total(messages, edges[1])


def counts_ids_from_the_end(x, edges):
    return total(x[edges[0] - NODES].tanh(), edges[1])


def works_across_edges(x, edges):
    messages = x[edges[0]] * x[edges[1]]
    moved = messages.flip(0) + messages.roll(2, 0) + messages.softmax(0) - messages.mean(0)
    return total(moved + messages[0], edges[1]), messages[:5] * 1, messages[edges[0] > 3]


def passes_over_two_graphs(x, edges):
    first = total(x[edges[0]].tanh(), edges[1])
    return total(first[edges[1, :30]] * first[edges[0, :30]], edges[0, :30])


def gathers_from_the_edges(x, edges):
    messages, pairs = x[edges[0]] * x[edges[1]], torch.arange(200) % EDGES
    triplets = scatter(messages[pairs].tanh(), pairs.flip(0), dim_size=EDGES)
    return total(triplets * messages, edges[1])


def has_as_many_edges_as_nodes(x, edges):
    src, dst = edges[:, :NODES]
    return total(x[src] * x, dst) * x[dst].tanh()


def transforms_a_part(x, edges):
    messages = x[edges[0]] * x[edges[1]]
    slopes = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(messages)
    return total(slopes * x[edges[0]], edges[1])


def repeats_the_ids(x, edges):
    source, target = (ids.view(-1, 1).repeat(1, WIDTH) for ids in edges)
    out = torch.zeros_like(x).scatter_add(0, target, x.gather(0, source).tanh())
    edited = edges[0, :, None].repeat(1, WIDTH)
    edited[0, 1:] = 3
    return out, x.gather(0, edited) * source


def edits_ids_that_it_has_repeated(x, edges):
    edges = edges.clone()
    target = edges[1, :, None].repeat(1, WIDTH)
    edges[1] = 0
    return x.scatter_add(0, target, x[edges[0]].tanh())


def reduces_by_offsets_that_leave_edges_out(x, edges):
    messages, offsets = x[edges[0]].tanh(), torch.tensor([3, 3, 20, 21, 21, 60])
    total = torch._segment_reduce(messages, "sum", offsets=offsets)
    return total, torch._segment_reduce(messages, "mean", offsets=offsets, initial=0)


def has_a_batch_as_large_as_the_edges(x, edges):
    src, dst = edges[:, :WIDTH]
    messages = (x * x[:WIDTH, None])[:, src] * x[dst]
    mixed = messages.reshape(-1, WIDTH).flip(0).view_as(messages) + messages.transpose(0, 1)
    return scatter(mixed * messages, dst, 1, NODES), scatter(messages, dst, 0, NODES)


def merges_the_edges_with_a_batch(x, edges):
    messages = torch.stack([x, x.sin()])[:, edges[0]]
    mixed = messages.tanh().reshape(EDGES, 2, WIDTH) * x[edges[1]][:, None]
    return total(mixed, edges[1]), messages.sin().flatten(0, 1)


def hooks_a_batch_of_messages(x, edges):
    messages = torch.stack([x, x.sin()])[..., edges[0], :].tanh()
    out = scatter(Reverse.apply(messages * 2) * messages, edges[1], 1, NODES).cumsum(0)
    messages.register_hook(lambda grad: grad * torch.tensor([2, 5]).view(2, 1, 1))
    return out.view(-1)


def takes_an_edge_index(x, edges):
    edges = EdgeIndex(edges, sparse_size=(NODES, NODES))
    return total(x.index_select(0, edges[0]).tanh(), edges[1])


FUNCTIONS = [each for each in list(globals().values()) if getattr(each, "__code__", None)]
FUNCTIONS = [each for each in FUNCTIONS if each.__code__.co_varnames[:2] == ("x", "edges")]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: each.__name__)
@pytest.mark.usefixtures("no_kernels")
def test_a_function(function):
    agree(function)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.usefixtures("no_kernels")
def test_our_operations_and_layers_take_values_that_are_put_off(needs_grad):
    (x, edges), convs = graph(), [ef.nn.GCNConv(WIDTH, WIDTH), ef.nn.GINEConv(nn.Identity())]
    prepared = ef.Graph.from_edge_index(edges, NODES)

    def function(x):
        def table():
            return total(x[edges[0]].tanh(), edges[1]) / 8

        def weights():
            return (x[edges[0]] * x[edges[1]]).sum(1).sigmoid()

        heads = [table().view(NODES, 1, -1) for _ in range(3)]
        return (
            ef.aggregate(prepared, table(), edge_weight=weights()),
            ef.aggregate(prepared, x, "max", edge_attr=x[edges[1]].sin()),
            ef.dot_attention(prepared, *heads, bias=weights()[:, None]),
            ef.edge_softmax(prepared, weights()),
            convs[0](table(), edges, weights()),
            convs[1]((x, table()), edges, x[edges[1]].sin()),
        )

    results, x = [], x.float().requires_grad_(needs_grad)
    for each in (function, ef.accelerate(function), ef.accelerate(function)):
        outputs = each(x)
        loss = sum(output.sin().sum() for output in outputs)
        results.append((outputs, torch.autograd.grad(loss, x) if needs_grad else None))
    assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-4)


class Gated(pyg.MessagePassing):
    def __init__(self):
        super().__init__(aggr="sum")
        self.gate, self.calls, self.scale = pyg.Linear(-1, WIDTH), 0, 1.0

    def forward(self, x, edge_index):
        self.calls += 1
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        gate = self.gate(torch.cat([x_i, x_j], dim=1)).sigmoid()
        return gate * x_j * (self.scale if self.training else 0.5)


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index):
        messages = torch.tanh(x[edge_index[0]] - x[edge_index[1]])
        return self.lin(torch.zeros_like(x).index_add(0, edge_index[1], messages))


@pytest.fixture(params=[Gated, Indexed])
def pair(request):
    """A layer, its accelerated copy, and their arguments."""
    x, edge_index = graph()
    theirs = request.param()
    theirs(x.float(), edge_index)
    return theirs, ef.accelerate(copy.deepcopy(theirs)), (x.float().requires_grad_(), edge_index)


def results(layer, arguments, call=None):
    out = (call or layer)(*arguments)
    return out, torch.autograd.grad(out.sin().sum(), [arguments[0], *layer.parameters()])


def assert_alike(theirs, ours, arguments, call=None):
    assert_close(results(ours, arguments, call), results(theirs, arguments), atol=1e-4, rtol=1e-4)


def test_python_state_is_followed_with_no_new_kernel(monkeypatch):
    ours, (x, edge_index) = ef.accelerate(Gated()), graph()
    arguments = (x.float().requires_grad_(), edge_index)
    results(ours, arguments)  # and the lazy layer gets its weights
    theirs = Gated()
    theirs.load_state_dict(ours.state_dict())
    monkeypatch.setattr("edgefuse.native.generated.cached_build", None)
    for step in range(12):
        ours.scale = theirs.scale = 0.1 + step / 7
        ours.training = theirs.training = step % 3 > 0
        size = 5 + 3 * step
        arguments = (
            torch.randn(size, WIDTH, requires_grad=True),
            torch.randint(size, (2, 4 + 5 * step)),
        )
        assert_alike(theirs, ours, arguments)
    assert ours.calls == 13
    assert ef.nn.fusion_report(ours) == {"": "fused"}


def test_copies_and_pickles_stay_fused_and_have_their_own_weights(pair):
    theirs, ours, arguments = pair
    file = io.BytesIO()
    torch.save(ours, file)
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert (repr(ours), isinstance(ours, type(theirs))) == (repr(theirs), True)
    nn.init.zeros_(next(ours.parameters()))
    for each in copies:
        assert_alike(theirs, each, arguments)
        assert ef.nn.fusion_report(each) == {"": "fused"}


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("kind", ["message", "forward", "backward"])
def test_hooks_that_are_added_later(kind):
    x, edge_index = graph()
    arguments, theirs = (x.float().requires_grad_(), edge_index), Gated()
    theirs(*arguments)
    ours, seen = ef.accelerate(copy.deepcopy(theirs)), []
    ours(*arguments)
    for layer in (theirs, ours):
        if kind == "message":
            layer.register_message_forward_hook(lambda _, __, out: seen.append(out) or out * 2)
        elif kind == "forward":
            layer.gate.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
        else:
            layer.gate.register_full_backward_hook(lambda _, __, grads: seen.append(grads[0]))
    assert_alike(theirs, ours, arguments)
    assert [type(each) for each in seen] == [torch.Tensor] * 2
    assert_close(seen[0], seen[1])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(pair, use_reentrant):
    theirs, ours, arguments = pair
    checkpoint(ours, *arguments, use_reentrant=use_reentrant).sin().sum().backward()
    grads = (arguments[0].grad, *(each.grad for each in ours.parameters()))
    assert_close(grads, results(theirs, arguments)[1], atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_mask_again(use_reentrant):
    x, edge_index = graph()
    layer = ef.accelerate(lambda x: total(F.dropout(x[edge_index[0]]), edge_index[1]))
    out = checkpoint(layer, x.requires_grad_(), use_reentrant=use_reentrant)
    out.sum().backward()
    assert_close((x.grad * x).sum(), out.sum())  # since the layer is linear


@pytest.mark.usefixtures("no_kernels")
def test_a_buffer_may_be_edited_before_the_backward_pass():
    (memory, edge_index), scale = graph(), torch.ones(WIDTH, requires_grad=True)

    def layer():
        return total((memory[edge_index[0]] * scale).tanh(), edge_index[1])

    losses = [layer().sum(), ef.accelerate(layer)().sum()]
    memory.zero_()
    assert_close(*(torch.autograd.grad(loss, scale) for loss in losses))


def test_the_input_may_be_edited_before_the_backward_pass():
    x, edge_index = graph()
    theirs, grads = Indexed(), []
    for layer in (theirs, ef.accelerate(copy.deepcopy(theirs))):
        leaf = x.float().requires_grad_()
        hidden = leaf * 1
        hidden += layer(hidden, edge_index)
        grads.append(torch.autograd.grad(hidden.sin().sum(), leaf))
    assert_close(*grads)


def test_distributed_data_parallel(pair):
    theirs, ours, arguments = pair
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(ours)
        for _ in range(2):  # the second step complains of a parameter that the first has missed
            wrapped.zero_grad()
            wrapped(*arguments).sin().sum().backward()
    finally:
        dist.destroy_process_group()
    grads = tuple(each.grad for each in ours.parameters())
    assert_close(grads, results(theirs, arguments)[1][1:], atol=1e-4, rtol=1e-4)


def test_selective_checkpointing(pair):
    theirs, ours, arguments = pair
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    call = functools.partial(checkpoint, ours, use_reentrant=False, context_fn=keep)
    assert_alike(theirs, ours, arguments, call)


def test_nothing_waits_for_the_garbage_collector(pair):
    _, ours, (x, edge_index) = pair
    gc.disable()
    try:
        hidden = x * 1
        memory = weakref.ref(hidden.untyped_storage())
        out = ours(hidden, edge_index)
        del hidden
        out.sum().backward()
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("no_kernels")
def test_a_view_that_is_computed_later_does_not_wait_for_it_either():
    (x, edge_index), layer = graph(), ef.accelerate(lambda x, ids: x[ids].tanh().view(-1, 2, 4))
    kept = ef.accelerate(lambda x, ids: (out := x[ids].tanh(), out.view(-1, 2, 4)))
    gc.disable()
    try:
        for each in (layer, lambda *given: kept(*given)[1]):
            memory = weakref.ref(each(x, edge_index[0]).untyped_storage())
            assert memory() is None
    finally:
        gc.enable()


def test_autocast_keeps_the_dtypes(pair):
    theirs, ours, arguments = pair
    exact = results(theirs, arguments)
    with torch.autocast("cpu", torch.bfloat16):
        (out, grads), (plain, plain_grads) = results(ours, arguments), results(theirs, arguments)
    for mine, other, right in zip(
        (out, *grads), (plain, *plain_grads), (exact[0], *exact[1]), strict=True
    ):
        assert mine.dtype == other.dtype
        assert (mine - right).abs().max() <= 2 * (other - right).abs().max() + 1e-2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(pair, mode):
    theirs, ours, arguments = pair
    with mode():
        assert_close(ours(*(each.clone() for each in arguments)), theirs(*arguments))
    assert ef.nn.fusion_report(ours) == {"": "fused"}
    assert_alike(theirs, ours, arguments)


def test_transforms_and_tracers(pair):
    theirs, ours, (x, edge_index) = pair
    for transform in (
        lambda layer: torch.func.jacrev(layer)(x, edge_index),
        lambda layer: torch.func.jvp(lambda y: layer(y, edge_index), (x,), (x,)),
        lambda layer: torch.autograd.functional.jacobian(
            lambda y: layer(y, edge_index), x, vectorize=True
        ),
        lambda layer: torch.export.export(layer, (x, edge_index)).module()(x, edge_index.flip(0)),
        lambda layer: torch.jit.trace(layer, (x, edge_index))(x, edge_index.flip(0)),
    ):
        assert_close(transform(ours), transform(theirs), atol=1e-4, rtol=1e-4)


def test_torchscript_compiles_the_layer_as_written_and_leaves_it_fused():
    x, edge_index = graph()
    for theirs in (pyg.ResGatedGraphConv(WIDTH, WIDTH), Indexed()):
        ours = ef.accelerate(copy.deepcopy(theirs))
        assert_close(torch.jit.script(ours)(x.float(), edge_index), theirs(x.float(), edge_index))
        ours(x.float(), edge_index)
        assert ef.nn.fusion_report(ours) == {"": "fused"}


@pytest.mark.usefixtures("no_kernels")
def test_an_explainer_finds_the_same_masks():
    (x, edge_index), theirs, masks = graph(), pyg.ResGatedGraphConv(WIDTH, 3), []
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for layer in (theirs, ef.accelerate(copy.deepcopy(theirs))):
        torch.manual_seed(1)
        explainer = Explainer(
            layer, GNNExplainer(epochs=3), "model", config, edge_mask_type="object"
        )
        masks.append(explainer(x.float(), edge_index).edge_mask)
    assert_close(*masks)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("is_before", [True, False])
def test_to_hetero(is_before):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.ResGatedGraphConv((WIDTH, WIDTH), WIDTH)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    kinds = [("a", "to", "b"), ("b", "to", "a")]
    theirs = pyg.to_hetero(Net(), (["a", "b"], kinds))
    ours = pyg.to_hetero(ef.accelerate(Net()) if is_before else Net(), (["a", "b"], kinds))
    ours = ours if is_before else ef.accelerate(ours)
    ours.load_state_dict(theirs.state_dict())
    xs = {"a": torch.randn(5, WIDTH), "b": torch.randn(9, WIDTH)}
    edges = {kind: torch.randint(5, (2, 20)) for kind in kinds}
    assert_close(ours(xs, edges), theirs(xs, edges))
    assert set(ef.nn.fusion_report(ours).values()) == {"fused"}


@pytest.mark.parametrize("size", [(0, 0), (1, 0), (1, 1), (1, 5), (5, 0), (5, 1)])
def test_graphs_with_next_to_nothing(pair, size):
    theirs, ours, _ = pair
    ours(*pair[2])
    edge_index = torch.randint(max(size[0], 1), (2, size[1]))
    assert_alike(theirs, ours, (torch.randn(size[0], WIDTH, requires_grad=True), edge_index))


@pytest.mark.parametrize("bad", [NODES, -NODES - 1])
def test_a_bad_id_is_an_error_and_leaves_nothing_behind(pair, bad):
    theirs, ours, (x, edge_index) = pair
    wrong = edge_index.clone()
    wrong[0, 3] = bad
    with pytest.raises(IndexError, match=r"outside the allowed range \[0, 11\]"):
        ours(x, wrong)
    assert type(x[edge_index[0]]) is torch.Tensor
    assert_alike(theirs, ours, (x, edge_index))


def test_a_nan_in_a_row_that_no_edge_reads_reaches_no_gradient():
    (x, edge_index), theirs = graph(), Gated()
    x[-1] = torch.nan
    theirs(x.float(), edge_index)
    assert_alike(
        theirs, ef.accelerate(copy.deepcopy(theirs)), (x.float().requires_grad_(), edge_index)
    )


def test_edges_that_numpy_has_edited_are_followed(pair):
    theirs, ours, (x, edge_index) = pair
    ours(x, edge_index)
    edge_index.numpy()[0] = edge_index.numpy()[1, ::-1]
    assert_alike(theirs, ours, (x, edge_index))


def test_with_no_compiler_it_runs_as_written_and_says_why(pair, monkeypatch):
    from edgefuse.compiler.codegen import launch

    theirs, ours, arguments = pair
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(launch, "find_toolchain", launch.find_toolchain.__wrapped__)
    launch.why_no_kernels.cache_clear()
    try:
        with pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
            assert_alike(theirs, ours, arguments)
        assert "no C++ compiler" in ef.nn.fusion_report(ours)[""]
    finally:
        launch.why_no_kernels.cache_clear()


def test_one_warning_if_nothing_is_fused():
    with pytest.warns(UserWarning, match="fused nothing: Linear has no layer"):
        ef.accelerate(nn.Linear(2, 2))
    function = ef.accelerate(lambda x, ids: total(x[ids].cumsum(1), ids))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            function(torch.randn(NODES, 3), torch.arange(5))
    (warning,) = caught
    assert "fused nothing: `cumsum` at test_as_before.py:" in str(warning.message)
