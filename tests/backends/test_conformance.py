"""Every operation and gradient of every backend against the fp64 oracle."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import conformance
from support.conformance import (
    CASES,
    COMPLETE,
    DTYPES,
    assert_close,
    budget_of,
    check,
    declared_dtypes,
    dtypes_of,
    gradients,
    target_cases,
    targets,
)
from support.graphs import KINDS, Topology, random_edges

import edgefuse as ef
from edgefuse.backends import BackendError, backend_names, get_backend

# Plain PyTorch and PyG lay out no memory of their own.
WITH_KERNELS = [name for name in backend_names() if name not in ("torch_native", "pyg")]
WITH_GRADIENTS = [name for name in WITH_KERNELS if "forward_only" not in get_backend(name).caveats]
PARTIAL = [name for name in backend_names() if name not in COMPLETE]
WITH_SETTINGS = [name for name in backend_names() if get_backend(name).settings]

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_backend = pytest.mark.parametrize(("backend", "device"), targets())
every_backend_and_case = pytest.mark.parametrize(("backend", "device", "case"), target_cases())
every_kernel_and_case = pytest.mark.parametrize(
    ("backend", "device", "case"), target_cases(WITH_KERNELS)
)
fused_backends = pytest.mark.parametrize(("backend", "device"), targets(["cpu", "cuda"]))

# Each way of laying lanes over a row: a part of a vector, odd tails, more heads than lanes, and
# heads wider than a warp.
SHAPES = [
    (1, 1),
    (1, 7),
    (8, 8),
    (3, 47),
    (4, 32),
    (1, 100),
    (37, 2),
    (2, 256),
    (2, 300),
    (1, 1433),
]


@every_backend_and_case
def test_every_kind_of_graph(case, backend, device):
    budget = budget_of(backend, device, case)
    for dtype in dtypes_of(backend, device, case):
        for kind in budget.kinds or KINDS:
            check(case, backend, device, KINDS[kind], *budget.shape(2, 5), dtype)


@every_kernel_and_case
def test_every_shape(case, backend, device):
    topology = Topology(random_edges(6, 5, 90, seed=8, skew=3), 7, 6)
    for dtype in dtypes_of(backend, device, case):
        for heads, width in budget_of(backend, device, case).shapes or SHAPES:
            check(case, backend, device, topology, heads, width, dtype)


def _with_sanitizer(param):
    """The sanitizers are slow, so they get our own kernels alone. test_methods.py has the rest."""
    is_ours = param.values[0] == "cuda"
    marks = [*param.marks, pytest.mark.sanitizer] if is_ours else param.marks
    return pytest.param(*param.values, marks=marks, id=param.id)


@pytest.mark.parametrize(
    ("backend", "device", "case"), [_with_sanitizer(each) for each in target_cases(WITH_KERNELS)]
)
def test_hubs_and_hidden_edges(case, backend, device):
    topology = Topology(random_edges(8, 6, 150, seed=9, skew=3), 9, 8, loops=True)
    dtypes, budget = dtypes_of(backend, device, case), budget_of(backend, device, case)
    for graph, shape, dtype in [
        (topology, (3, 7), torch.float32),
        (topology, (4, 32), torch.bfloat16),
        (topology._replace(loops=False), (1, 300), torch.float16),
    ]:
        if dtype in dtypes:
            check(case, backend, device, graph, *budget.shape(*shape), dtype)


@pytest.mark.parametrize(("backend", "device"), targets(["dgl", "pyg"]))
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_any_rule_for_ties_gives_the_whole_gradient_to_the_tied(reduce, backend, device):
    """The other tests excuse these gradients in half precision, where values tie by chance."""
    # Each node has four sources of its own, so a source's gradient is one edge's.
    sources = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    graph = Topology(torch.stack([sources, sources // 4]), 32, 8).graph(device)
    values = torch.randint(1, 4, (32, 10), generator=torch.Generator().manual_seed(1))
    for dtype in dtypes_of(backend, device, CASES[reduce]):
        x = values.to(device, dtype).requires_grad_()
        out = ef.aggregate(graph, x, reduce, backend=backend)
        (grad,) = torch.autograd.grad(out, x, torch.full_like(out, 12))  # 2, 3 and 4 divide it
        assert (grad.view(8, 4, 10).sum(1) == 12).all()
        assert (grad >= 0).all()
        assert not grad[x != out.repeat_interleave(4, 0)].any()


@pytest.mark.parametrize(("backend", "device", "case"), target_cases(WITH_SETTINGS))
def test_every_value_of_every_setting(case, backend, device):
    dtypes, budget = dtypes_of(backend, device, case), budget_of(backend, device, case)
    for name, (_, *others) in get_backend(backend).settings.items():
        for value, dtype in itertools.product(others, dtypes):
            with ef.use_backend(backend, **{name: value}):
                for kind, shape in [("hubs", (2, 5)), ("added_loops", (4, 32)), ("sparse", (1, 1))]:
                    check(case, backend, device, KINDS[kind], *budget.shape(*shape), dtype)


@pytest.mark.parametrize(("backend", "device"), targets(PARTIAL))
def test_a_backend_declares_something_and_refuses_the_rest(backend, device):
    graph = KINDS["dense"].graph(device)
    declared = {name: declared_dtypes(backend, device, case) for name, case in CASES.items()}
    for (name, case), dtype in itertools.product(CASES.items(), DTYPES):
        if dtype not in declared[name]:
            inputs = conformance.make_inputs(case, graph, 2, 5, dtype)
            with pytest.raises(BackendError, match=f"'{backend}' cannot run"):
                conformance.run(case, graph, inputs, backend)
    # It need not run on every device, but on one of this machine's it must.
    present = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    assert any(declared_dtypes(backend, each, case) for each in present for case in CASES.values())


@fused_backends
@every_case
def test_any_chunk_size(case, backend, device):
    for chunks in [(1, 2**31 - 1), (2**31 - 1, 13)]:
        check(case, backend, device, KINDS["hubs"]._replace(chunks=chunks), 2, 5, torch.float32)


def _misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _between_other_columns(x):
    return torch.stack([x * 0, x, x * 0], dim=1)[:, 1]


def _transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


@every_kernel_and_case
def test_views(case, backend, device):
    shape = budget_of(backend, device, case).shape(2, 8)
    for arrange in (_misaligned, _between_other_columns, _transposed):
        for dtype in dtypes_of(backend, device, case)[:2]:
            check(case, backend, device, KINDS["bipartite"], *shape, dtype, arrange=arrange)


@every_backend
def test_random_cases(backend, device):
    names = [name for name in sorted(CASES) if declared_dtypes(backend, device, CASES[name])]
    if not names:
        pytest.skip(f"{backend} declares nothing on {device}")

    @settings(max_examples=min(budget_of(backend, device, CASES[name]).examples for name in names))
    @given(
        name=st.sampled_from(names),
        sizes=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(0, 200)),
        skew=st.sampled_from([1, 5]),
        view=st.tuples(st.booleans(), st.booleans()),
        shape=st.tuples(st.integers(1, 9), st.integers(1, 70)),
        seed=st.integers(0, 2**16),
        choice=st.data(),
    )
    def check_one(name, sizes, skew, view, shape, seed, choice):
        case = CASES[name]
        dtype = choice.draw(st.sampled_from(dtypes_of(backend, device, case)))
        topology = Topology(random_edges(*sizes, seed, skew), *sizes[:2], *view)
        shape = budget_of(backend, device, case).shape(*shape)
        check(case, backend, device, topology, *shape, dtype, seed)

    check_one()


@pytest.mark.parametrize(("backend", "device", "case"), target_cases(WITH_GRADIENTS))
def test_each_input_alone_gets_its_gradient(case, backend, device):
    graph = KINDS["added_loops"].graph(device)
    shape = budget_of(backend, device, case).shape(2, 5)
    inputs = conformance.make_inputs(case, graph, *shape, dtypes_of(backend, device, case)[0])
    together = gradients(conformance.run(case, graph, inputs, backend), inputs)
    for name, expected in zip(inputs, together, strict=True):
        others = {key: x.detach() for key, x in inputs.items()}
        outputs = conformance.run(case, graph, others | {name: inputs[name]}, backend)
        (got,) = gradients(outputs, {name: inputs[name]})
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("backend", "device"), targets(["cpu", "cuda", "torch_native"]))
@every_case
@pytest.mark.parametrize("kind", ["hubs", "added_loops"])
def test_second_derivatives(case, kind, backend, device):
    def second(outputs, inputs):
        # Squared, so that even a linear operation has a second derivative.
        first = gradients([out * out for out in outputs], inputs, create_graph=True)
        return (*first, *gradients(first, inputs))

    topology = KINDS[kind]
    graph = topology.graph(device)
    inputs = conformance.make_inputs(case, graph, 2, 5, torch.float32)
    wide = conformance.in_fp64(inputs)
    got = second(conformance.run(case, graph, inputs, backend), inputs)
    want = second(conformance.run_oracle(case, topology.oracle(), wide, device, heads=2), wide)
    for position, (result, expected) in enumerate(zip(got, want, strict=True)):
        assert_close(result, expected, 2e-5, f"derivative {position}")
