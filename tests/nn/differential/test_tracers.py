"""The layers under a compiler, a tracer, TorchScript and ONNX."""

import pytest
import torch
from support.differential import QUIET, Programs, assert_alike, assert_every_layer_does_as_pygs
from support.layers import (
    LAYERS,
    default_inputs,
    layer_pair,
)
from torch import func
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = QUIET
PROGRAMS = Programs()


@PROGRAMS.add(slow=True)
def compiled_and_rewritten(case):
    is_ours = type(case.layer) is not case.pyg_class
    torch.compiler.reset()
    call = torch.compile(case.layer, backend="aot_eager", fullgraph=True) if is_ours else case.layer
    out = call(case.x, case.edges if is_ours else case.edges.clone(), *case.rest)
    case.edges.copy_(case.other)
    return case.with_gradients(out + call(case.x, case.edges, *case.rest))


def traced(mode, **options):
    def run(case):
        parameters = dict(case.layer.named_parameters()) | dict(case.layer.named_buffers())

        def call(parameters, *inputs):
            return func.functional_call(case.layer, parameters, inputs)

        case()
        trace = make_fx(call, tracing_mode=mode, **options)
        module = trace(parameters, case.x, case.edges, *case.rest)
        return module(parameters, case.x, case.other, *case.rest)

    return run


PROGRAMS.add(traced("real"), name="make_fx_real")
PROGRAMS.add(traced("real", pre_dispatch=True), name="make_fx_pre_dispatch", slow=True)
PROGRAMS.add(traced("symbolic"), name="make_fx_symbolic", slow=True)


@PROGRAMS.add(slow=True)
def make_fx_of_the_gradient(case):
    def gradient(x, edges):
        return torch.autograd.grad(case(x, edges).sin().sum(), x)

    gradient(case.x, case.edges)
    return make_fx(gradient)(case.x, case.edges)(case.x, case.other)


@PROGRAMS.add
def fake_tensors(case):
    case()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        out = case(mode.from_tensor(case.x), mode.from_tensor(case.edges))
    return list(out.shape), case()


@PROGRAMS.add
def meta_tensors(case):
    inputs = [each.detach().to("meta") for each in (case.x, case.edges, *case.rest)]
    out = case.layer.to("meta")(inputs[0].requires_grad_(), *inputs[1:])
    out.sum().backward()
    return list(out.shape)


@PROGRAMS.add(slow=True)
def scripted_and_called_again(case):
    model = Wrapper(case.layer) if not case.rest else WrapperWithEdgeInput(case.layer)
    kind, scripted = type(case.layer), torch.jit.script(model)
    assert model.conv is case.layer
    assert type(case.layer) is kind
    return scripted(case.x, case.edges, *case.rest), case()


class Wrapper(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor):
        return self.conv(x, edge_index)


class WrapperWithEdgeInput(Wrapper):
    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, values: torch.Tensor):
        return self.conv(x, edge_index, values)


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_layer_does_as_pygs(program, device):
    assert_every_layer_does_as_pygs(program, device)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_onnx(name, tmp_path):
    import onnxruntime

    ours, theirs = (layer.eval() for layer in layer_pair(name))
    example, inputs = default_inputs(name), default_inputs(name, seed=3)
    ours(*example)
    torch.onnx.export(Flat(ours), example, tmp_path / "layer.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_alike(torch.from_numpy(session.run(None, feed)[0]), theirs(*inputs))


class Flat(Wrapper):
    def forward(self, *inputs):
        return self.conv(*inputs)
