"""A fused function behaves as it did: what it keeps, edits, hooks and hands to other code."""

import pytest
import torch
import torch.nn.functional as F
from support.small_graph import EDGES, NODES, WIDTH, graph, total
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter, softmax

import edgefuse as ef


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


def takes_a_message_twice_in_one_call(x, edges):
    messages = x[edges[0]] + x[edges[1]]
    messages += messages
    heads = (messages * messages).view(-1, 2, WIDTH // 2)
    return total(heads.tanh(), edges[1]), heads.to(heads, non_blocking=True)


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
