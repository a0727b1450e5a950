"""`training.cuda_graph`: when a step is replayed, and that the result stays the same."""

import warnings

import pytest
import torch
from support import replays
from support.own_models import graph_data, own
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    train,
    weights,
)

from edgefuse.cuda_graphs import CaptureError
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.training import TrainingConfig
from edgefuse.harness.trainers import batches, replay

pytestmark = pytest.mark.usefixtures("scratch")

PLAIN_SAGE = {"layer_type": "plain", "conv_type": "sage", "residual": False, "repeat": 2}


@pytest.mark.parametrize(
    ("content", "backend", "in_batches", "expected"),
    [
        ({}, None, False, "auto"),
        ({"training": {"accumulation_steps": 2}}, "cuda", False, "auto"),
        ({}, "auto", True, "auto"),
        ({"training": {"accumulation_steps": 2}}, None, True, False),
        ({"training": {"profile": True}}, None, False, False),
        ({"optimizer": {"name": "adagrad"}}, None, False, False),
        ({}, "pyg", False, False),
        ({"training": {"cuda_graph": "on", "profile": True}}, "pyg", False, True),
    ],
)
def test_auto_steps_aside_where_a_replay_is_unfit(content, backend, in_batches, expected):
    config = TrainingConfig.model_validate(content)
    settled = replay.settle_replay(config, [backend], in_batches=in_batches)
    assert settled.training.cuda_graph == expected


@pytest.mark.parametrize(
    ("error", "has_room", "tries"),
    [(CaptureError("no"), True, 4), (torch.OutOfMemoryError(), True, 4), (None, False, 3)],
)
def test_auto_goes_on_eagerly_and_loses_no_step(error, has_room, tries, monkeypatch):
    tried, made = [], []

    def captured(number):
        tried.append(number)
        if number >= replay.EAGER_STEPS:
            raise error
        made.append(number)

    monkeypatch.setattr(replay, "capture", lambda *_, **__: captured)
    monkeypatch.setattr(replay, "_has_room", lambda _: has_room)
    step = replay.replayed(made.append, None, None, "auto", torch.device("cuda"))
    for number in range(6):
        step(number)
    assert (made, tried) == (list(range(6)), list(range(tries)))


@pytest.mark.parametrize("anneals", [False, True])
def test_auto_leaves_a_model_eager_that_changes_a_python_number(anneals, monkeypatch):
    model, tried = torch.nn.Dropout(0.5), []

    def step():
        model.train()
        model.p *= 0.9 if anneals else 1

    monkeypatch.setattr(replay, "capture", lambda *_, **__: lambda: tried.append(step()))
    monkeypatch.setattr(replay, "_has_room", lambda _: True)
    replayed = replay.replayed(step, model, None, "auto", torch.device("cuda"))
    for _ in range(6):
        replayed()
    assert len(tried) == (replay.EAGER_STEPS if anneals else 6)


def test_a_run_resumes_with_the_setting_that_it_began_with():
    flags = [*small_data(), *small_model()]
    train(*flags, *settings(2, cuda_graph=False), out="run")
    assert len(train(*flags, *settings(3), "--resume", out="run")["epoch"]) == 3
    assert read("run.json", "run")["config"]["training"]["training"]["cuda_graph"] is False


def test_another_word_is_refused(capsys):
    assert main(settings(cuda_graph="always")) == 2
    assert "training.cuda_graph: should be true, false or 'auto'" in error_line(capsys)


@pytest.mark.gpu
@pytest.mark.parametrize("conv_type", ["gcn", "sage", "gat_v2"])
@pytest.mark.parametrize(
    "keys", [{}, {"num_neighbors": [2], "batch_size": 7}], ids=["whole", "sampled"]
)
def test_a_default_run_is_replayed_and_equals_an_eager_one(conv_type, keys, monkeypatch):
    launches, launch = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: launches.append(launch(self)))
    # No dropout, whose masks differ. Adam would turn a zero gradient's rounding into steps.
    flags = [*small_data(), *small_model(conv_type=conv_type, norm="batch")]
    keys = {"optimizer": {"name": "sgd", "momentum": 0.9}, "clip_grad_norm": 1.0, **keys}
    eager = train(*flags, *settings(8, cuda_graph=False, **keys), out="eager")
    assert not launches
    default = train(*flags, *settings(8, **keys), out="default")
    assert len(launches) >= 5
    for key in ("train_loss", "val_loss", "test_loss"):
        assert default[key] == pytest.approx(eager[key], rel=1e-4)
    ends = [weights(f"{run}/ckpts/resume_state.pth") for run in ("default", "eager")]
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "model", "keys"),
    [
        (graph_data, lambda: small_model(conv_type="gin", norm="batch"), {}),
        (graph_data, lambda: own("Net"), {}),
        (graph_data, lambda: ["--model", "xu_gin", "--set", "arguments.num_layers=1"], {}),
        (small_data, lambda: small_model(conv_type="gcn", norm="batch"), {"num_neighbors": [1]}),
        (small_data, lambda: small_model(**PLAIN_SAGE), {"num_neighbors": [1, 1]}),
        (small_data, lambda: own("Tutorial"), {"num_neighbors": [1]}),
    ],
)
def test_padded_batches_train_as_plain_ones_do(data, model, keys, device, monkeypatch):
    steps = []

    def padded(step, *_):
        steps.append(replays.replayed(step, device))
        return steps[-1]

    keys = {"optimizer": {"name": "sgd", "lr": 0.01}, "batch_size": 7, **keys}
    flags = [*data(), *model(), *settings(2, cuda_graph=False, **keys), "--device", device]
    plain = train(*flags, out="plain")
    monkeypatch.setattr(batches, "replayed", padded)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the step runs eagerly")
        replayed = train(*flags, out="replayed")
    assert steps[0].runner.padded is not None
    for key in ("train_loss", "val_loss"):
        assert replayed[key] == pytest.approx(plain[key], rel=1e-3)
