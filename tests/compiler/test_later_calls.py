"""What a call keeps for the next one, and the steps that it skips, follow every change."""

import copy
import gc
import weakref

import pytest
import torch
from support.small_graph import EDGES, NODES, WIDTH, graph, total
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.nn import aggr

import edgefuse as ef
from edgefuse.backends import tuned
from edgefuse.compiler.codegen import launch
from edgefuse.compiler.trace import links, pending


def results(function, *arguments):
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    out = function(*arguments)
    return out, torch.autograd.grad(out.sin().sum(), leaves)


def assert_alike(theirs, ours, *arguments):
    assert_close(results(ours, *arguments), results(theirs, *arguments))


def pull(x, edge_index, source=0):
    src, dst = edge_index[source], edge_index[1 - source]
    return total((x[src] - x[dst] / 2).tanh(), dst)


def test_one_program_runs_both_ways_on_a_graph_and_on_others(device):
    fused, x = ef.accelerate(pull), graph()[0].to(device).requires_grad_()
    graphs = [torch.randint(NODES, (2, size), device=device) for size in (EDGES, EDGES, 400)]
    for edge_index in graphs * 2:
        for source in (0, 1):
            assert_alike(pull, fused, x, edge_index, source)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_second_id_vector_may_change_while_the_first_stays(is_summed, device):
    def function(x, src, dst):
        messages = x[src].tanh() * x[dst]
        return total(messages, dst) if is_summed else messages

    fused, x = ef.accelerate(function), graph()[0].to(device).requires_grad_()
    vectors = [torch.randint(NODES, (EDGES,), device=device) for _ in range(3)]
    vectors[0] = vectors[0].int()
    for src, dst in [(0, 1), (0, 2), (1, 2), (0, 1)]:
        assert_alike(function, fused, x, vectors[src], vectors[dst])


def test_new_tuned_settings_reach_a_graph_that_has_run(monkeypatch):
    fused, (x, edge_index), counts = ef.accelerate(pull), graph(), []
    edge_index[1] = 0
    tasks = launch.CpuLauncher.tasks
    monkeypatch.setattr(
        launch.CpuLauncher, "tasks", lambda *given: counts.append(given[1]) or tasks(*given)
    )
    for _ in range(2):
        fused(x, edge_index)
    monkeypatch.setattr(launch, "stored_settings", lambda *_: {"chunk_size": 8})
    tuned.reload()
    assert_close(fused(x, edge_index), pull(x, edge_index))
    usual, in_short_chunks = counts
    assert in_short_chunks > usual


def test_what_is_kept_for_a_graph_goes_with_it(monkeypatch):
    (x, edge_index), stores = graph(), []
    monkeypatch.setattr(
        pending, "LISTENERS", [lambda run: stores.append(weakref.ref(run.graphs[0]._store))]
    )
    results(ef.accelerate(pull), x.requires_grad_(), edge_index)
    gc.collect()
    gc.disable()
    try:
        assert stores[0]().bound
        del edge_index
        assert stores[0]() is None
    finally:
        gc.enable()


LAYOUTS = [
    lambda x: x,
    lambda x: x.T.contiguous().T,
    lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),  # misaligned
    lambda x: x[:1].expand_as(x),
]


def test_inputs_and_weights_may_change_their_layout(device):
    def function(x, weight, edge_index):
        src, dst = edge_index
        return total((torch.cat([x[src], x[dst]], 1) @ weight).tanh() * x[src], dst)

    fused, (x, edge_index) = ef.accelerate(function), graph()
    weight = torch.randn(2 * WIDTH, WIDTH, dtype=x.dtype)
    for layout in LAYOUTS:
        leaves = [layout(each.to(device)).detach().requires_grad_() for each in (x, weight)]
        assert_alike(function, fused, *leaves, edge_index.to(device))


def test_the_gradient_of_a_residual_is_each_inputs_own():
    def function(x, first, second, edge_index):
        return pull(x, edge_index) + first + second

    (x, edge_index), cotangent = graph(), torch.randn(NODES, WIDTH, dtype=torch.float64)
    leaves, expected = [x.clone().requires_grad_() for _ in range(3)], cotangent.clone()
    for _ in range(2):  # the second adds to the gradients in place
        ef.accelerate(function)(*leaves, edge_index).backward(cotangent)
    assert_close([leaves[1].grad, leaves[2].grad, cotangent], [2 * expected] * 2 + [expected])


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_residual_may_have_another_layout_and_dtype_than_the_output(dtype):
    def function(x, residual, edge_index):
        return (pull(x, edge_index).view(NODES, 2, -1) + residual).flatten(1).T

    x, edge_index = graph()
    residual = torch.randn(NODES, 2, WIDTH // 2, dtype=dtype, requires_grad=True)
    assert_alike(function, ef.accelerate(function), x.requires_grad_(), residual, edge_index)


@pytest.mark.usefixtures("no_kernels")
def test_training_after_gradients_were_enabled_in_inference_mode():
    def function(x, edge_index):
        messages = x[edge_index[0]].tanh()
        out = total(messages * x[edge_index[1]], edge_index[1]).cumsum(0)
        return out + messages.cumsum(0).square().mean()  # which gives its anchor the data

    fused, (x, edge_index) = ef.accelerate(function), graph()
    x.requires_grad_()
    links._blank.cache_clear()
    with torch.inference_mode(), torch.enable_grad():
        assert not fused(x, edge_index).requires_grad
    assert_alike(function, fused, x, edge_index)


class Layer(pyg.MessagePassing):
    def forward(self, x, edge_index, size=None):
        return self.propagate(edge_index, x=(x, None) if size else x, size=size)

    def message(self, x_j):
        return x_j.tanh()


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize(
    ("shape", "node_dim"),
    [((NODES,), 0), ((NODES, 2, 3), 0), ((2, NODES, 3), -2), ((2, 3, NODES), 2)],
)
@pytest.mark.parametrize("num_dst", [1, 5, 40])
def test_a_sum_or_mean_of_any_shape(reduce, shape, node_dim, num_dst):
    theirs, (_, edge_index) = Layer(reduce, node_dim=node_dim), graph()
    edge_index[1] %= num_dst
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_alike(theirs, ef.accelerate(copy.deepcopy(theirs)), x, edge_index, (NODES, num_dst))


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def patch_on(owner, name):
    def change(layer, monkeypatch):
        target = owner(layer)
        monkeypatch.setattr(target, name, doubled(getattr(target, name)))

    return change


def double_aggregations(module, _, out):
    return 2 * out if isinstance(module, aggr.Aggregation) else out


CHANGES = {
    "hook": lambda layer, _: layer.aggr_module.register_forward_hook(double_aggregations),
    "pre-hook": lambda layer, _: layer.aggr_module.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda layer, _: layer.aggr_module.register_full_backward_hook(
        lambda _, grads, __: (2 * grads[0],)
    ),
    "backward pre-hook": lambda layer, _: layer.aggr_module.register_full_backward_pre_hook(
        lambda _, grads: (2 * grads[0],)
    ),
    "global hook": lambda *_: nn.modules.module.register_module_forward_hook(double_aggregations),
    "another module": lambda layer, _: setattr(layer, "aggr_module", aggr.SumAggregation()),
    "its forward": patch_on(lambda layer: layer.aggr_module, "forward"),
    "its reduce": patch_on(lambda layer: layer.aggr_module, "reduce"),
    "the class's forward": patch_on(lambda _: aggr.MeanAggregation, "forward"),
    "the base's reduce": patch_on(lambda _: aggr.Aggregation, "reduce"),
    "the base's call": patch_on(lambda _: aggr.Aggregation, "__call__"),
    "scatter": patch_on(lambda _: aggr.base, "scatter"),
    "the layer's aggregate": patch_on(lambda _: Layer, "aggregate"),
    "PyG's aggregate": patch_on(lambda _: pyg.MessagePassing, "aggregate"),
}


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_of_the_aggregation_is_followed(change, monkeypatch):
    ours, (x, edge_index) = ef.accelerate(Layer("mean")), graph()
    before = results(ours, x.requires_grad_(), edge_index)
    hook = CHANGES[change](ours, monkeypatch)
    try:
        after = results(ours, x, edge_index)
        expected = results(lambda *given: Layer.forward(ours, *given), x, edge_index)
    finally:
        if hook:
            hook.remove()
    assert not torch.allclose(after[1][0], before[1][0])
    assert_close(after, expected)


@pytest.mark.usefixtures("no_kernels")
def test_a_mode_within_the_layer_sees_the_scatter():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return 2 * out if func is torch.Tensor.scatter_add_ else out

    class Within(Layer):
        def forward(self, x, edge_index):
            with Doubling():
                return super().forward(x, edge_index)

    x, edge_index = graph()
    assert_alike(Within("sum"), ef.accelerate(Within("sum")), x.requires_grad_(), edge_index)
