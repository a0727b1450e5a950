"""What gnn-train writes and shows: checkpoints, progress, traces and the run folder."""

import pickle
import statistics
from pathlib import Path

import pytest
import torch
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    train,
    write_yaml,
)

from edgefuse.harness.cli.train import main
from edgefuse.harness.trainers.trainer import Trainer
from edgefuse.harness.training import experiment, plot

pytestmark = pytest.mark.usefixtures("scratch")


def test_several_splits_and_seeds_give_a_mean_and_deviation(small, capsys, monkeypatch):
    monkeypatch.setattr(experiment, "plot_curves", plot.plot_curves)
    assert main([*small, *settings(), "--splits", "all", "--seeds", "4", "5", "--out", "all"]) == 0
    runs = [read("history.json", f"all/split{s}_seed{n}") for s in range(3) for n in (4, 5)]
    scores, summary = [run["test_acc"] for run in runs], read("summary.json", "all")
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    assert summary["mean"]["test_acc"] == pytest.approx(mean)
    assert summary["std"]["test_acc"] == pytest.approx(deviation)
    assert f"{mean:.4f} +/- {deviation:.4f} over 6 runs" in capsys.readouterr().out
    assert len({run["test_loss"] for run in runs}) == 6
    assert Path("all/curves.png").exists()
    assert runs[-1] == train(*small, *settings(), "--split", "2", "--seed", "5", out="one")


def test_the_last_five_periodic_checkpoints_are_kept(small):
    train(*small, *settings(14, checkpoint_interval=2), out="run")
    kept = {path.name for path in Path("run/ckpts").glob("checkpoint*")}
    assert kept == {f"checkpoint_epoch_{epoch}.pth" for epoch in (6, 8, 10, 12, 14)}


def test_a_checkpoint_that_falls_due_is_written_at_the_next_validation(small):
    train(*small, *settings(20, checkpoint_interval=6, eval_interval=4), out="run")
    kept = {path.name for path in Path("run/ckpts").glob("checkpoint*")}
    assert kept == {f"checkpoint_epoch_{epoch}.pth" for epoch in (8, 12, 20)}


def test_a_terminal_gets_a_progress_bar_and_a_log_file_does_not(small, capsys, monkeypatch):
    train(*small, *settings(), out="logged")
    assert "\x1b" not in capsys.readouterr().out
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TERM", "xterm")
    train(*small, *settings(), out="watched")
    assert "3/3" in capsys.readouterr().out


def test_the_profile_flag_writes_traces_and_changes_no_result(small):
    traced = train(*small, *settings(8), "--profile", "configs/benchmarks/profile.yaml", out="run")
    assert len(list(Path("run/profiler").glob("*.pt.trace.json"))) == 1
    assert traced == train(*small, *settings(8), "--overwrite", out="run")
    assert not Path("run/profiler").exists()


def test_a_run_too_short_for_a_trace_says_so(small, capsys):
    train(*small, *settings(1), "--profile", write_yaml("p.yaml", profiler={"wait": 5}), out="run")
    assert "no trace" in capsys.readouterr().err


def test_memory_snapshots_need_a_gpu(small, device, capsys):
    train(*small, *settings(), "--record_snapshots", "--device", device, out="run")
    if device == "cpu":
        assert "records CUDA memory" in error_line(capsys)
    else:
        snapshot = pickle.loads(Path("run/profiler/memory_snapshot.pickle").read_bytes())
        assert snapshot["segments"]
        assert any(snapshot["device_traces"])


def test_no_earlier_run_is_lost(small, capsys):
    flags = [*small, *settings()]
    assert [main([*flags, "--seed", seed]) for seed in "12"] == [0, 0]
    assert [read("run.json", run)["seed"] for run in ("runs/train", "runs/train-2")] == [1, 2]

    again = [*flags, "--seed", "3", "--out", "runs/train"]
    assert main(again) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main([*again, "--overwrite", "--conv_type", "dot_aggr"]) == 2
    assert read("run.json")["seed"] == 1
    assert main([*again, "--overwrite"]) == 0
    assert read("run.json")["seed"] == 3


def test_an_interrupted_run_keeps_its_curves_and_best_weights(small, monkeypatch):
    train_epochs = Trainer.train

    def interrupt_the_third(trainer, *args):
        if trainer.epochs_done == 2:
            raise KeyboardInterrupt
        return train_epochs(trainer, *args)

    monkeypatch.setattr(Trainer, "train", interrupt_the_third)
    assert main(small) == 130
    assert len(read("history.json")["val_acc"]) == 2
    assert torch.load("runs/train/ckpts/best_model.pth", weights_only=True)["epoch"] <= 2
