"""Large fp32 products on tensor cores: the kernel, on the emulator and on a GPU, and its users."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.cuda_on_cpu import load
from support.graphs import random_edges
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.compiler import linear as linear_module
from edgefuse.compiler.codegen import launch_product
from edgefuse.compiler.linear import linear
from edgefuse.cuda_graphs.step import Runner
from edgefuse.native import nvrtc

TRANSPOSES = list(itertools.product([False, True], repeat=2))


@pytest.fixture
def _any_size(device, monkeypatch):
    if device == "cuda" and not launch_product.has_product_kernel(torch.device("cuda", 0)):
        pytest.skip("the kernel is for Hopper")
    monkeypatch.setattr(launch_product, "LEAST_WORK", 1)
    monkeypatch.setattr(launch_product, "LEAST_FILL", 0)
    monkeypatch.setattr(launch_product, "_plan", launch_product._plan.__wrapped__)


@pytest.fixture
def launches(device, _any_size, monkeypatch):
    """As on three SMs, so that a block takes several tiles. On the CPU the kernel is emulated."""
    found, build = [], nvrtc.load if device == "cuda" else load

    def kernel(left, right, place):
        entry = build(launch_product.source(left, right), place)
        return lambda *given: found.append(given[1]) or entry(*given)

    monkeypatch.setattr(launch_product, "has_product_kernel", lambda _: True)
    monkeypatch.setattr(launch_product, "sm_count", lambda _: 3)
    monkeypatch.setattr(launch_product, "_kernel", kernel)
    return found


def factors(rows, inner, columns, device, transposes=(False, False), draw=torch.randn):
    generator = torch.Generator().manual_seed(0)
    return [
        draw(shape[::-1], generator=generator).to(device).t()
        if is_transposed
        else draw(shape, generator=generator).to(device)
        for shape, is_transposed in zip([(rows, inner), (inner, columns)], transposes, strict=True)
    ]


def error(got, left, right, bias=0):
    return (got - (left.double() @ right.double() + bias)).norm()


@pytest.mark.slow
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "transposes", "has_bias"),
    [
        ((401, 68, 12), (False, True), True),  # the weight stays in shared memory
        ((132, 20, 136), (False, False), True),
        ((12, 331, 8), (True, False), False),  # the inner dimension is split
        ((8, 132, 130), (True, True), False),
    ],
)
def test_ragged_shapes(shape, transposes, has_bias, device, launches):
    left, right = factors(*shape, device, transposes)
    bias = torch.arange(float(shape[2]), device=device) if has_bias else None
    got = launch_product.product(left, right, bias)
    assert len(launches) == 1
    want = left.double() @ right.double() + (0 if bias is None else bias)
    assert_close(got.double(), want, rtol=1e-6, atol=1e-5)


@pytest.mark.slow
def test_what_is_not_finite_is_as_in_pytorch(device, launches):
    left, right = (each.round() for each in factors(400, 8, 8, device))
    left[0, 0], left[1, 1], left[399, 2], left[130] = torch.inf, torch.nan, -torch.inf, 0
    left[130, 3], right[3] = torch.finfo().max, 1  # which rounds to an infinity in bf16
    want = (left[:, :, None] * right).sum(1)
    assert_close(launch_product.product(left, right), want, rtol=0, atol=0, equal_nan=True)
    assert launches


def test_a_layout_that_the_kernel_cannot_read_goes_to_pytorch(device, launches):
    left, right = factors(16, 17, 16, device)
    for pair in [(left, right), (left[:, 1:], right[1:]), (right[:16, ::2], right[:8])]:
        assert torch.equal(launch_product.product(*pair), torch.mm(*pair))
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("shape", [(40_000, 128, 128), (3000, 1664, 200), (128, 50_000, 256)])
def test_within_twice_pytorchs_error_and_the_same_bits_again(shape, draw, transposes):
    """Terms of one sign would show a tensor core's rounding towards zero."""
    left, right = factors(*shape, "cuda", transposes, draw)
    got = launch_product.product(left, right)
    assert error(got, left, right) <= 2 * error(left @ right, left, right)
    assert all(torch.equal(got, launch_product.product(left, right)) for _ in range(5))


@pytest.fixture
def products(_any_size, monkeypatch):
    """Lists the calls of our operator. On the CPU, that hands them on to PyTorch."""
    found = []
    monkeypatch.setattr(
        linear_module, "_has_kernel", torch.compiler.assume_constant_result(lambda _: True)
    )
    monkeypatch.setattr(
        linear_module, "product", lambda *given: found.append(1) or launch_product.product(*given)
    )
    return found


def affine_inputs(device):
    x, weight = factors(40, 8, 12, device)
    return [each.clone().requires_grad_() for each in (x, weight.t().contiguous(), weight[0])]


def test_first_second_and_batched_derivatives(device, products):
    inputs = affine_inputs(device)

    def derivatives(function):
        out = function(*inputs).sin_()
        first = torch.autograd.grad(out.sum(), inputs, create_graph=True)
        second = torch.autograd.grad(
            sum(x.square().sum() for x in first), inputs, retain_graph=True
        )
        several = torch.stack([out.detach(), out.detach().cos()])
        return out, first, second, torch.autograd.grad(out, inputs, several, is_grads_batched=True)

    assert_close(derivatives(linear), derivatives(F.linear), rtol=1e-4, atol=1e-3)
    assert len(products) > 3
    torch.library.opcheck(torch.ops.edgefuse.linear.default, inputs)
    x, weight, bias = (each.detach() for each in inputs)
    torch.library.opcheck(torch.ops.edgefuse.product.default, (x, weight.t(), bias))


def test_autocast_transforms_modes_and_mistakes_get_pytorchs_own(device, products):
    x, weight, bias = affine_inputs(device)
    with torch.autocast(device, torch.bfloat16):
        assert linear(x, weight, bias).dtype == torch.bfloat16
    torch.func.grad(lambda x: linear(x, weight).sum())(x)
    with FlopCounterMode(display=False) as counter:
        linear(x, weight)
    assert counter.get_total_flops() == 2 * 40 * 8 * 12
    with ef.use_backend("torch_native"):
        linear(x, weight)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(x, weight.t())
    assert not products


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_hand_written_layer_uses_it_when_compiled_but_not_when_exported(strict, device, products):
    layer = ef.nn.SAGEConv(8, 8).to(device)
    inputs = (torch.randn(40, 8, device=device), random_edges(40, 40, 200).to(device))
    torch.export.export(layer, inputs, strict=strict).module()(*inputs)
    assert not products
    torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)
    assert len(products) == 2


class Net(torch.nn.Module):
    """Layers with kernels of their own, and one that the compiler fuses."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            kind(8, 8)
            for kind in (pyg.GCNConv, pyg.SAGEConv, pyg.TransformerConv, pyg.ResGatedGraphConv)
        )

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index).tanh()
        return x


def gradients(model, forward, *inputs):
    model.zero_grad()
    forward(*inputs).square().sum().backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled", "padded"])
def test_accelerated_layers_use_it(way, device, products):
    torch.manual_seed(0)
    plain = Net().to(device)
    model = ef.accelerate(copy.deepcopy(plain))
    x, edge_index = torch.randn(40, 8, device=device), random_edges(40, 40, 200).to(device)
    is_kept = x[:, 0] > 0
    forward = {
        "checkpointed": lambda *given: checkpoint(model, *given, use_reentrant=False),
        "compiled": torch.compile(model, fullgraph=True, backend="aot_eager"),
    }.get(way, model)

    def step():
        return gradients(model, lambda: forward(x, edge_index)[is_kept])

    if way == "padded":  # the mask makes it trace the step
        runner = Runner(step, None, 1, on_cpu=device == "cpu")
        for _ in range(2):
            products.clear()
            got = runner.run(((), {}))
        assert runner.padded
    else:
        got = step()
    assert len(products) >= 20
    want = gradients(plain, lambda: plain(x, edge_index)[is_kept])
    assert_close(got, want, rtol=1e-4, atol=1e-4)
