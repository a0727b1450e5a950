"""A fused layer behaves as it did, with PyTorch's features and on unusual graphs."""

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
from support.small_graph import NODES, WIDTH, graph, total
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer

import edgefuse as ef
from edgefuse.compiler.codegen import launch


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
    x, edge_index = graph()
    layer = ef.accelerate(lambda x, ids: (out := x[ids].tanh(), out.view(-1, 2, 4)))
    gc.disable()
    try:
        memory = weakref.ref(layer(x, edge_index[0])[1].untyped_storage())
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


def test_a_second_derivative_through_abs(device):
    """PyTorch passes its zeros as a tensor with no memory."""

    def pull(x, edge_index):
        src, dst = edge_index
        return torch.zeros_like(x).index_add(0, dst, (x[src] - x[dst]).tanh()).tanh()

    x, edge_index = torch.randn(9, 4, dtype=torch.float64), torch.randint(9, (2, 40))
    x, edge_index, found = x.to(device).requires_grad_(), edge_index.to(device), []
    for function in (pull, ef.accelerate(pull)):
        (forces,) = torch.autograd.grad(function(x, edge_index).abs().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(forces.square().sum(), x))
    assert_close(*found)


def test_a_card_that_is_too_old_gets_no_kernels_beside_a_newer_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 5))
    monkeypatch.setattr(launch.nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(launch, "build_failure", lambda unit: None)
    why_not = launch.why_no_kernels.__wrapped__
    with pytest.warns(UserWarning, match="compute capability 8.0 or newer"):
        assert why_not(torch.device("cuda", 0))
    assert why_not(torch.device("cuda", 1)) is None
