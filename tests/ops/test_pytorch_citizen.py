"""Operator registration, compilation, streams, capture and memory."""

import gc
import weakref

import pytest
import torch
from support import conformance
from support.conformance import CASES, gradients
from support.graphs import KINDS, Topology, random_edges
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import edgefuse as ef
from edgefuse.graph import cache, cached_graph
from edgefuse.graph import graph as graph_module
from edgefuse.ops import edge_sum, gather_source


class Operators(TorchDispatchMode):
    """Lists each call that reaches the dispatcher, with its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, result))
        return result


def test_opcheck_passes_for_every_operator(device):
    topology = KINDS["added_loops"]
    with Operators() as seen:
        sizes = (topology.num_src, topology.num_dst)
        graph = cached_graph(topology.edge_index.to(device), *sizes).with_self_loops()
        for name in ("min_everything", "edge_dot", "dot_attr", "gat_extras"):
            inputs = conformance.make_inputs(CASES[name], graph, 2, 5, torch.float32)
            gradients(conformance.run(CASES[name], graph, inputs), inputs)
        edge_sum(graph, gather_source(graph, inputs["x_src"]))
        torch.ops.edgefuse.adopt(topology.edge_index.to(device), *sizes)
    calls = {func: args for func, args, _ in seen.calls if func.namespace == "edgefuse"}
    # `torch.ops.edgefuse` lists only those that some earlier test has used.
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("edgefuse::")}
    checked_elsewhere = {"edgefuse::edge_program", "edgefuse::linear", "edgefuse::product"}
    assert {func.name() for func in calls} == registered - checked_elsewhere
    for func, args in calls.items():
        differentiable = "backward" not in func.__name__
        fresh = pytree.tree_map_only(
            torch.Tensor,
            lambda x, on=differentiable: (
                x.detach().clone().requires_grad_(on and x.is_floating_point())
            ),
            args,
        )
        # A snapshot's key is an opaque handle, which differs for each copy of the ids.
        is_snapshot = func.name() in ("edgefuse::snapshot", "edgefuse::adopt")
        checks = {"test_utils": ("test_schema", "test_faketensor")} if is_snapshot else {}
        torch.library.opcheck(func, fresh, **checks)


@pytest.mark.parametrize("backend", ["auto", "torch_native"])
@pytest.mark.parametrize("name", ["mean_everything", "max", "edge_dot", "dot_attr", "gat_extras"])
@pytest.mark.slow
def test_compiles_without_a_break(name, backend, device):
    torch.compiler.reset()
    case = CASES[name]

    def operation(graph, inputs):
        return getattr(ef, case.op)(graph, **inputs, **case.options, backend=backend)

    compiled = torch.compile(operation, fullgraph=True, dynamic=True, backend="aot_eager")
    graph = KINDS["added_loops"].graph(device)
    inputs = conformance.make_inputs(case, graph, 2, 5, torch.float32)
    results = []
    for function in (operation, compiled):
        torch.manual_seed(0)
        outputs = conformance.as_tuple(function(graph, inputs))
        results.append((*outputs, *gradients(outputs, inputs)))
    torch.testing.assert_close(*results)


def test_a_compiled_program_builds_each_plan_once(device, monkeypatch):
    torch.compiler.reset()
    built, build_rows = [], graph_module.build_rows
    monkeypatch.setattr(graph_module, "build_rows", lambda *a: built.append(a) or build_rows(*a))
    graph = KINDS["hubs"].graph(device)
    x = torch.randn(30, 2, 4, device=device, requires_grad=True)

    def loss(graph, x):
        return ef.dot_attention(graph, x, x, ef.aggregate(graph, x).relu()).square().sum()

    compiled = torch.compile(loss, fullgraph=True)
    got = [torch.autograd.grad(compiled(graph, x), x) for _ in range(2)]
    torch.testing.assert_close(got[1], torch.autograd.grad(loss(graph, x), x))
    assert len(built) == 2


@pytest.mark.parametrize("name", [name for name in CASES if "edge_attr" not in CASES[name].tensors])
def test_no_scatter_and_nothing_of_edges_times_width(name, device):
    graph = Topology(random_edges(50, 50, 5000), 50, 50).graph(device)
    inputs = conformance.make_inputs(CASES[name], graph, 2, 32, torch.float32)
    with Operators() as seen:
        gradients(conformance.run(CASES[name], graph, inputs), inputs)
    names = {func.__name__ for func, _, _ in seen.calls}
    assert not [name for name in names if any(w in name for w in ("scatter", "index", "sparse"))]
    results = pytree.tree_leaves([result for _, _, result in seen.calls])
    assert max(x.numel() for x in results if isinstance(x, torch.Tensor)) <= 5000 * 2 * 2


def test_a_sum_does_not_keep_its_input_and_its_result_may_be_edited(device):
    leaf = torch.randn(30, 4, device=device, requires_grad=True)
    x = leaf * 2
    reference = weakref.ref(x)
    out = ef.aggregate(KINDS["hubs"].graph(device), x).relu_()
    del x
    gc.collect()
    assert reference() is None
    out.sum().backward()
    assert leaf.grad.any()


@pytest.mark.parametrize("backend", ["auto", "torch_native"])
def test_a_graph_from_inference_mode_can_train(backend, device):
    x = torch.randn(30, 4, device=device)
    with torch.inference_mode():
        graph = KINDS["hubs"].graph(device)
        expected = ef.aggregate(graph, x, norm="symmetric", backend=backend)
    out = ef.aggregate(graph, x.requires_grad_(), norm="symmetric", backend=backend)
    out.sum().backward()
    torch.testing.assert_close(out.detach(), expected)


@pytest.mark.filterwarnings("ignore:edgefuse falls back")
@pytest.mark.parametrize("name", ["sum_matrix", "max", "gatv2"])
def test_torch_func_and_forward_mode_get_plain_pytorch(name, device):
    case, topology = CASES[name], KINDS["hubs"]
    inputs = conformance.make_inputs(case, topology.graph(device).optimize(), 2, 5, torch.float32)
    first, x = next(iter(inputs.items()))

    def loss(x, backend=None):
        operation = getattr(ef, case.op)
        arguments = inputs | {first: x} | case.options
        return operation(topology.graph(device), **arguments, backend=backend).square().sum()

    (expected,) = torch.autograd.grad(loss(x), x)
    torch.testing.assert_close(torch.func.grad(loss)(x), expected, atol=1e-3, rtol=1e-4)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, expected))).tangent
    torch.testing.assert_close(tangent, expected.square().sum(), atol=0, rtol=1e-4)
    with pytest.raises(ef.backends.BackendError, match=r"torch\.func"):
        torch.func.grad(loss)(x, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_no_host_synchronisation(name):
    graph = KINDS["hubs"].graph("cuda")  # its plans are still to be built
    inputs = conformance.make_inputs(CASES[name], graph, 2, 5, torch.float32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = conformance.run(CASES[name], graph, inputs)
        grads = torch.autograd.grad(outputs, list(inputs.values()), outputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.gpu
def test_streams_share_a_graph():
    topology = Topology(random_edges(2000, 2000, 200_000, skew=4), 2000, 2000)
    x = torch.randn(2000, 64, device="cuda")
    expected = ef.aggregate(topology.graph("cuda"), x)
    graph, outputs = topology.graph("cuda"), []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(50_000_000)  # the second stream must wait for the plan built behind this
    for stream in streams * 5:
        with torch.cuda.stream(stream):
            outputs.append(ef.aggregate(graph, x))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outputs)


@pytest.mark.gpu
def test_replay_of_a_raw_cuda_graph():
    def step():
        out = ef.aggregate(graph, x)
        return out, *torch.autograd.grad(out.square().sum(), x)

    edge_index = torch.tensor([[0, 2], [1, 1]], device="cuda")
    x = torch.tensor([1.0, 2, 4], device="cuda", requires_grad=True)
    graph = ef.Graph.from_edge_index(edge_index, 3)
    step()
    graph = ef.Graph.from_edge_index(edge_index, 3)  # so that the plans are built in the capture
    recordings = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for recording in recordings:
        with torch.cuda.graph(recording):
            out, grad = step()
    assert step()[0].tolist() == [0, 5, 0]
    x.data *= 2
    recordings[1].replay()
    assert (out.tolist(), grad.tolist()) == ([0, 10, 0], [20, 0, 20])


def test_running_out_of_memory_in_a_kernel_raises_pytorchs_error(device):
    graph = ef.Graph.from_edge_index(torch.zeros(2, 1, dtype=torch.long, device=device), (1, 2**23))
    with pytest.raises(torch.OutOfMemoryError, match=f"{device.upper()} out of memory."):
        ef.aggregate(graph, torch.ones(1, 2**23, device=device))  # 256 TiB


@pytest.mark.gpu
def test_a_raw_cuda_graph_converts_an_edge_index_once_for_each_content(monkeypatch):
    edges, other = (random_edges(30, 30, 200, seed).cuda() for seed in range(2))
    x, converted, convert = torch.randn(30, 8, device="cuda"), [], cache.convert_edge_list
    monkeypatch.setattr(cache, "convert_edge_list", lambda *a: converted.append(1) or convert(*a))

    def total(ids):
        return ef.aggregate(cached_graph(ids, 30, 30), x)

    expected, static = [total(edges), total(other)], other.clone()
    total(static)
    converted.clear()
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        outputs = [total(static), total(static)]
        static.data.copy_(other)
        outputs.append(total(static))
    static.copy_(edges)
    recording.replay()
    torch.testing.assert_close(outputs, [expected[0], *expected])
    assert len(converted) == 2


def test_a_gradient_of_zeros_that_has_no_memory(device):
    graph = ef.Graph.from_edge_index(random_edges(9, 9, 40, 0).to(device), 9)
    x = torch.randn(9, 2, 4, device=device, requires_grad=True)
    for out in (
        ef.aggregate(graph, x),
        ef.gatv2_attention(graph, x, x, x[0]),
        ef.edge_dot(graph, x, x),
    ):
        assert torch.equal(torch.autograd.grad(out.sgn().sum(), x)[0], torch.zeros_like(x))
