"""What gnn-train says when it cannot do as it is told."""

import warnings
from pathlib import Path

import pytest
import torch
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    train,
    write_yaml,
)

from edgefuse.harness.cli import command
from edgefuse.harness.cli.train import main

pytestmark = pytest.mark.usefixtures("scratch")


def test_divergence_is_reported_and_gives_no_test_figure(small, capsys):
    assert main([*small, *settings(20, optimizer={"name": "sgd", "lr": 1e12})]) == 2
    assert "the loss is not finite" in capsys.readouterr().err
    assert "test_acc" not in read("history.json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--conv_type=gatv2"], "did you mean 'gat_v2'?"),
        (["--backend", "torch-native"], "did you mean 'torch_native'?"),
        (["--modle", "gcn"], "did you mean '--model'?"),
        (["--epochs", "3"], "write --set epochs=VALUE"),
        (["--weight_decay=0.1"], "write --set weight_decay=VALUE"),
        (["--gpu"], "'--gpu'; --help lists the flags"),
        (["graph.yaml"], "as in --dataset graph.yaml"),
        (["--model", "gat"], "gat is a conv type, not a model config; pass --conv-type gat"),
        (["--config", "graph.yaml"], "dataset: unknown key here (it goes in a data set config"),
        (["--dataset", "my_data.yaml"], "my_data.yaml: no such file"),
        (["--backend", "cuda"], "needs a GPU"),
        (["--seed", "-1"], "outside 0 to"),
        (["--split", "first"], "split numbers or 'all'"),
        (["--split", "all"], "has none of its own"),
        (["--dataset", "graph.yaml", "--splits", "0", "3"], "has splits 0 to 2, not 3"),
        (["--profile", "mine.yaml"], "mine.yaml: no such file"),
        (["--config", "monitor.yaml"], "monitor.yaml: training.monitor: this task has no 'val_r2'"),
        (["--resume", "--overwrite"], "not allowed with"),
        (["--conv-type", "dot_aggr"], "gcn.yaml: layers[0]: 'dot_aggr'"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_no_files(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    small_data()
    write_yaml("monitor.yaml", training={"monitor": "val_r2"})
    assert main(flags) == 2
    assert message in error_line(capsys)
    assert not Path("runs").exists()


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: None if name == "rich" else name)
    assert main([]) == 2
    assert error_line(capsys).endswith("`harness` extra; install it, or run: pip install rich")


def test_our_own_warnings_are_one_plain_line():
    def body(_):
        for file in (command.__file__, "my_net.py"):
            texts.append(warnings.formatwarning("slow", UserWarning, file, 1))
        return 0

    texts, usual = [], warnings.formatwarning
    assert command.Parser("gnn-test", None).run(body, []) == 0
    assert texts == ["warning: slow\n", "my_net.py:1: UserWarning: slow\n"]
    assert warnings.formatwarning is usual


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"edgefuse {command.edgefuse.__version__}\n"


@pytest.mark.parametrize(
    "keys",
    [
        {"scheduler": {"name": "exponential", "gamma": 1e300}},
        {"scheduler": {"name": "multistep", "gamma": 1e300, "milestones": [1, 1]}},
        {"scheduler": {"name": "onecycle", "max_lr": 1e300}},
        {"scheduler": {"name": "step", "step_size": 1, "gamma": 1e300}, "num_neighbors": [2]},
        {"optimizer": {"lr": 1e300}},
        {"optimizer": {"name": "sgd", "weight_decay": 1e300}},
    ],
)
def test_a_rate_that_overflows_gives_one_line(keys, capsys):
    assert main([*small_data(), *small_model(), *settings(5, **keys)]) == 2
    assert "lower optimizer.lr" in error_line(capsys)


def test_a_config_that_asks_for_cuda_runs_with_no_gpu_but_a_flag_does_not(
    small, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train(*small, *settings(1, device="cuda"), out="run")
    assert "there is no GPU; using the CPU" in error_line(capsys)
    assert main([*small, "--device", "cuda"]) == 2
