"""Which changes in Python make a recording stale. The GPU's part is played by a list of tensors."""

import functools
import types

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import edgefuse as ef
from edgefuse.cuda_graphs.state.memory import hold_all_tensors
from edgefuse.cuda_graphs.state.survey import Survey
from edgefuse.graph.capture import Addresses

FEATURES, STRENGTH = torch.ones(3), 0.5


def guards_of(step, *read):
    survey = Survey(step, [])
    step()
    guards = survey.guards(Addresses([[tensor.data_ptr() for tensor in read]]))
    return lambda: [guard.name for guard in guards.broken()]


class Scaled(torch.nn.Module):
    def forward(self, x):
        return STRENGTH * x + FEATURES


class Trainer:
    __slots__ = ("calls", "data", "epoch", "last", "model")

    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.5), Scaled())
        self.data = {"train": [Data(x=torch.ones(2, 3), y=torch.ones(2))]}
        self.calls, self.epoch, self.last = 0, 0, torch.ones(1)

    def step(self):
        self.calls += 1
        self.last = self.model(self.data["train"][-1].x)


CHANGES = {
    "`Dropout.training`": lambda trainer: trainer.model[1].eval(),
    "`Dropout.p`": lambda trainer: setattr(trainer.model[1], "p", 0.1),
    "`dict.x`": lambda trainer: setattr(trainer.data["train"][0], "x", torch.ones(2, 3)),
    "the length of a list": lambda trainer: trainer.data["train"].append(None),
    "`dict.train`": lambda trainer: trainer.data.pop("train"),
    "`Trainer.model`": lambda trainer: setattr(trainer, "model", torch.nn.Identity()),
    "`dict.bias`": lambda trainer: setattr(trainer.model[0], "bias", None),
    "a tensor's": lambda trainer: setattr(trainer.model[0].bias, "data", torch.ones(3)),
    "a hook of Linear": lambda trainer: trainer.model[0].register_forward_hook(print),
}


@pytest.mark.parametrize("wrap", [lambda step: step, functools.partial, torch.no_grad()])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_the_step_would_see_is_named(name, wrap):
    trainer = Trainer()
    broken = guards_of(wrap(trainer.step), trainer.data["train"][0].x)
    assert not broken()
    CHANGES[name](trainer)
    assert broken()[0].startswith(name)


def test_what_the_step_only_writes_or_never_reads_may_change():
    trainer = Trainer()
    broken = guards_of(trainer.step, trainer.data["train"][0].x)
    trainer.calls, trainer.epoch, trainer.last = 7, 1, torch.zeros(1)
    trainer.data["train"][0].y = torch.zeros(2)
    trainer.model.eval().train()
    assert not broken()


@pytest.mark.parametrize(("name", "value"), [("FEATURES", torch.ones(3)), ("STRENGTH", 0.25)])
def test_a_global_that_a_submodule_loads(name, value, monkeypatch):
    broken = guards_of(Trainer().step)
    monkeypatch.setitem(globals(), name, value)
    assert broken() == [f"`{name}`"]


def test_a_graph_an_edge_index_and_a_number_on_the_cpu():
    ids, scale = torch.tensor([[0], [1]]), torch.tensor(2.0)
    held = types.SimpleNamespace(graph=ef.Graph.from_edge_index(ids), edges=EdgeIndex(ids))
    broken = guards_of(lambda: (held, scale), ids)
    held.graph, held.edges = held.graph.reversed(), EdgeIndex(ids.clone())
    scale.add_(1)
    assert set(broken()) == {
        "`SimpleNamespace.graph`",
        "`SimpleNamespace.edges`",
        "a number in a tensor on the CPU",
    }


def test_a_step_that_replaces_its_own_input_is_never_current():
    state = torch.ones(3)

    def step():
        nonlocal state
        state = state + 1

    assert guards_of(step, state)() == ["`state`"]


def test_a_value_that_the_compiler_has_put_off_has_no_memory():
    def layer(x, ids):
        messages = x[ids].tanh()
        held = hold_all_tensors([])
        assert any(type(tensor) is torch.Tensor and tensor.shape == (7, 3) for tensor, _ in held)
        assert not any(Addresses([[]]).touch(memory) for _, memory in held)
        return x.index_add(0, ids, messages)

    ef.accelerate(layer)(torch.ones(4, 3, requires_grad=True), torch.arange(7) % 4)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse.*:UserWarning")
def test_the_memory_of_every_kind_of_tensor_is_found():
    sparse, lazy = torch.eye(2).to_sparse_csr(), torch.nn.UninitializedParameter()
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    touched = Addresses([[sparse.values().data_ptr() + 4]])
    found = [tensor for tensor, memory in hold_all_tensors([lazy, fake]) if touched.touch(memory)]
    assert any(tensor is sparse for tensor in found)
    assert not any(tensor is lazy or tensor is fake for tensor in found)
