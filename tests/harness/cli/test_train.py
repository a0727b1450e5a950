import importlib.util
import json
import os
import pickle
import runpy
import shutil
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score
from support.tables import save, shops
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    train,
    weights,
    write_yaml,
)
from torch_geometric.datasets import Planetoid

from edgefuse.graph import Graph
from edgefuse.harness.cli import command
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.loader import load_model_config
from edgefuse.harness.data.sources import dataset_config, load_data
from edgefuse.harness.data.task import prepare_task
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.training import experiment, plot
from edgefuse.harness.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")

EVERY_MODEL_KEY = """
architecture: node_classifier
num_classes: 2
dropout: 0.1
encoder:
  layers:
    - layer_type: residual_block
      in_channels: auto
      out_channels: 8
      conv_type: null
      backend: null
      heads: 2
      bias: false
      dropout: 0.1
      residual: true
      conv_kwargs: {dropout: 0.1, negative_slope: 0.1}
      norm: batch
      activation: prelu
    - {layer_type: prenorm_block, in_channels: 8, out_channels: 8, heads: 2, repeat: 2,
       feed_forward_ratio: 2}
    - {layer_type: plain, out_channels: 4, heads: 2, norm: rms}
"""
EVERY_TRAINING_KEY = """
training:
  epochs: 12
  batch_size: 32
  accumulation_steps: 2
  use_amp: true
  clip_grad_norm: 1.0
  patience: 20
  device: cpu
  num_workers: 4
  pin_memory: true
  log_interval: 4
  checkpoint_interval: 6
  profile: true
  seed: 7
optimizer:
  name: adamw
  lr: 1e-2
  weight_decay: 5e-4
  betas: [0.9, 0.999]
  eps: 1e-8
  momentum: 0.9
  nesterov: true
  amsgrad: true
  foreach: true
  fused: false
  no_decay_norm_bias: true
scheduler:
  name: cosine_warmup
  step_size: 5
  gamma: 0.5
  milestones: [4, 8]
  eta_min: 1e-6
  T_max: 12
  T_0: 4
  T_mult: 2
  warmup_epochs: 5
  warmup_steps: 2
  max_lr: 0.1
  pct_start: 0.3
  div_factor: 25
  final_div_factor: 1e4
  step_on_batch: true
profiler: {wait: 1, warmup: 1, active: 1, repeat: 1, with_stack: false, profile_memory: true,
           output_dir: traces}
"""


@pytest.fixture
def small():
    return [*small_data(), *small_model()]


def outputs_and_labels(run, part):
    """Recomputed from the best checkpoint, without the harness's own evaluation."""
    config = dataset_config("graph.yaml")
    task = prepare_task(load_data(config.dataset), config, torch.device("cpu"))
    model = NodeClassifier(load_model_config("model.yaml"), 4, task.num_outputs).eval()
    model.load_state_dict(weights(f"{run}/ckpts/best_model.pth"))
    nodes = task.nodes[part]
    return model(task.graph, task.features)[nodes].detach(), task.labels[nodes]


@pytest.mark.slow
def test_with_no_flags_it_learns_xor_and_writes_the_run(monkeypatch):
    monkeypatch.setattr(experiment, "plot_curves", plot.plot_curves)
    assert main([]) == 0
    history, metrics, run = read("history.json"), read("logs/metrics.json"), read("run.json")
    assert 0.95 <= history["test_acc"] <= 1
    lengths = {len(history[key]) for key in ("train_loss", "train_acc", "val_loss", "val_acc")}
    assert lengths == {len(metrics["epoch_time"])}
    assert run["backends"] == ["cuda" if torch.cuda.is_available() else "cpu"]
    assert run["versions"]["torch"] == torch.__version__
    assert run["config"]["training"]["optimizer"]["lr"] == metrics["lr"][0]
    assert imread("runs/train/curves.png").std() > 0


def test_files_with_every_key(capsys):
    Path("model.yaml").write_text(EVERY_MODEL_KEY)
    Path("training.yaml").write_text(EVERY_TRAINING_KEY)
    flags = ["--model", "model.yaml", "--config", "training.yaml", "--config", "disabled"]
    history = train(*small_data(), *flags, "--conv_type", "gat", "--backend", "cpu", out="run")
    assert history["train_loss"][-1] < history["train_loss"][0]
    assert read("logs/metrics.json", "run")["lr"][:2] == pytest.approx([0.005, 0.01])
    assert read("run.json", "run")["seed"] == 7
    assert Path("run/ckpts/checkpoint_epoch_12.pth").exists()
    assert len(list(Path("traces").glob("*.pt.trace.json"))) == 1
    printed = capsys.readouterr()
    logged = [int(line.split()[1]) for line in printed.out.splitlines() if line.startswith("epoch")]
    assert logged == [1, 4, 8, 12]
    assert "batch_size, num_workers, pin_memory" in printed.err


@pytest.mark.slow
def test_the_quick_start_on_cora(device, shared_data, monkeypatch):
    monkeypatch.setattr(Planetoid, "download", lambda _: pytest.fail("tried to download"))
    Path("data/Cora/raw").mkdir(parents=True)
    for file in (shared_data / "planetoid" / "Cora" / "raw").iterdir():
        shutil.copyfile(file, Path("data/Cora/raw") / file.name)
    history = train(
        *["--dataset", "configs/datasets/pyg_cora.yaml", "--model", "configs/models/gcn.yaml"],
        *["--config", "configs/training/base.yaml", "--conv_type", "gcn", "--backend", device],
        out="cora",
    )
    assert history["test_acc"] >= 0.79
    assert read("run.json", "cora")["backends"] == [device]


@pytest.mark.parametrize("layer_type", ["residual_block", "prenorm_block", "plain"])
@pytest.mark.parametrize("conv_type", ["sage", "gat_v2", "gt"])
def test_each_layer_type_learns(layer_type, conv_type, device):
    model = small_model(layer_type=layer_type, heads=2, residual=layer_type != "plain")
    flags = [*model, *settings(40, use_amp=True), "--conv-type", conv_type, "--device", device]
    history = train(*small_data(), *flags, out="run")
    assert history["train_loss"][-1] < 0.7 * history["train_loss"][0]


def test_it_stops_early_and_tests_the_best_weights(small):
    flags = settings(200, patience=3, monitor="val_loss", optimizer={"lr": 0.3})
    history = train(*small, *flags, "--backend", "cpu", out="run")
    best = history["val_loss"].index(min(history["val_loss"])) + 1
    assert (history["best_epoch"], len(history["val_loss"])) == (best, best + 3)
    checkpoint = torch.load("run/ckpts/best_model.pth", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["metrics"]["epoch"]) == (2, best)
    loss = torch.nn.functional.cross_entropy(*outputs_and_labels("run", "test"))
    assert loss.item() == pytest.approx(history["test_loss"], rel=1e-5)


def test_roc_auc_picks_the_best_epoch_and_is_reported(device):
    flags = [*small_data(metric="roc_auc"), *small_model(), *settings(15), "--device", device]
    history = train(*flags, out="run")
    assert history["val_roc_auc"][history["best_epoch"] - 1] == max(history["val_roc_auc"])
    logits, labels = outputs_and_labels("run", "test")
    assert history["test_roc_auc"] == pytest.approx(roc_auc_score(labels, logits.softmax(1)[:, 1]))
    assert history["test_acc"] == pytest.approx((logits.argmax(1) == labels).float().mean())


def test_with_a_common_class_the_loss_picks_the_epoch():
    history = train("--dataset", save(*shops()), *small_model(), *settings(30), out="run")
    assert history["val_loss"][history["best_epoch"] - 1] == min(history["val_loss"])


@pytest.mark.slow
def test_the_defaults_learn_minesweeper_from_csv_files(shared_data):
    arrays = np.load(shared_data / "labelled" / "minesweeper" / "minesweeper.npz")
    nodes = (
        pd.DataFrame(arrays["node_features"]).add_prefix("f").assign(label=arrays["node_labels"])
    )
    edges = pd.DataFrame(arrays["edges"], columns=["source", "target"])
    dataset = save(nodes.reset_index(names="id"), edges, undirected=None)
    history = train("--dataset", dataset, out="run")
    assert history["test_roc_auc"] >= 0.85
    assert history["test_acc"] > history["test_majority_baseline"]


def test_regression(device):
    flags = [*small_data(regression=True), *small_model(), *settings(60), "--device", device]
    history = train(*flags, out="run")
    assert history["test_r2"] > 0.7
    assert "test_acc" not in history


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


def test_the_seed_decides_the_run(device):
    flags = [*small_data(), *small_model(dropout=0.5), *settings(), "--device", device]
    first, again, other = (
        train(*flags, "--seed", seed, out=f"run{index}") for index, seed in enumerate("112")
    )
    assert first == again != other
    assert read("run.json", "run2")["seed"] == 2


def test_eval_interval_thins_the_curves_and_changes_no_weight(small):
    each = train(*small, *settings(7), out="each")
    thinned = train(*small, *settings(7, eval_interval=3), out="thinned")
    assert thinned["epoch"] == [3, 6, 7]
    assert thinned["val_loss"] == [each["val_loss"][epoch - 1] for epoch in (3, 6, 7)]


@pytest.mark.parametrize("conv_type", ["gcn", "gat_v2", "gt"])
@pytest.mark.parametrize("use_amp", [False, True], ids=["fp32", "bf16"])
@pytest.mark.gpu
def test_a_captured_step_trains_like_an_eager_one(conv_type, use_amp):
    # No dropout, because capture moves the random stream.
    model = small_model(out_channels=16, heads=2, norm="layer", conv_type=conv_type)
    shared = {
        "optimizer": {"lr": 3e-3, "weight_decay": 0.0},
        "use_amp": use_amp,
        "clip_grad_norm": 1.0,
        "accumulation_steps": 2,
        "scheduler": {"name": "step", "step_size": 6, "gamma": 1e-6},
    }
    eager = train(*model, *settings(10, cuda_graph=False, **shared), out="eager")
    captured = train(*model, *settings(10, cuda_graph=True, **shared), out="captured")
    losses = captured["train_loss"]
    assert losses == pytest.approx(eager["train_loss"], rel=2e-2 if use_amp else 1e-3)
    # The schedule reaches the replayed step: learning stops after epoch 6.
    assert losses[6] != pytest.approx(losses[5], abs=1e-4)
    assert losses[9] == pytest.approx(losses[6], abs=1e-4)


def test_amp_and_clipping_take_effect(small):
    sgd = {"name": "sgd", "lr": 0.1}
    plain, amp, clipped = (
        train(*small, *settings(optimizer=sgd, **keys), out=f"run{index}")["val_loss"]
        for index, keys in enumerate([{}, {"use_amp": True}, {"clip_grad_norm": 1e-9}])
    )
    assert amp != plain
    assert amp == pytest.approx(plain, rel=2e-2)
    assert clipped[-1] == pytest.approx(clipped[0], abs=1e-6)
    assert plain[-1] != pytest.approx(plain[0], abs=1e-6)


def test_accumulation_averages_passes_that_differ_only_by_dropout():
    def losses(steps, dropout):
        flags = settings(optimizer={"name": "sgd", "lr": 0.1}, accumulation_steps=steps)
        flags += [*small_data(), *small_model(dropout=dropout), "--overwrite"]
        return train(*flags, out="run")["val_loss"]

    assert losses(3, 0.0) == pytest.approx(losses(1, 0.0), rel=1e-5)
    assert losses(3, 0.5) != pytest.approx(losses(1, 0.5), rel=1e-5)


def test_the_loader_keys_change_no_result(small):
    loader = settings(name="loader.yaml", batch_size=8, num_workers=2, pin_memory=True)
    assert train(*small, *loader, out="loader") == train(*small, *settings(), out="plain")


def test_feature_dropout_acts_in_training_only():
    flags = [*small_model(), *settings(1, optimizer={"lr": 1e-30})]
    plain = train(*small_data(), *flags, out="plain")
    dropped = train(*small_data(feature_dropout=0.5), *flags, out="dropped")
    assert dropped["train_loss"] != plain["train_loss"]
    assert dropped["val_loss"] == plain["val_loss"]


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


def test_the_pipeline_script_runs_each_launcher(small, monkeypatch):
    # `echo` for Python gives the command lines, which run here without three slow imports.
    script = Path(__file__).parents[2] / "integration" / "launch_training_pipeline.sh"
    _, dataset, _, model = small
    files = {"DATASET": dataset, "MODEL": model, "CONFIG": settings()[1], "RESULTS": "out"}
    environment = os.environ | files | {"PYTHON": "echo"}
    for line in subprocess.check_output([script], env=environment, text=True).splitlines():
        launcher, _, flags = line.partition(" --")
        monkeypatch.setattr(sys, "argv", [launcher, *f"--{flags}".split()])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(launcher, run_name="__main__")
    trained, validated = read("train/history.json", "out"), read("validation.json", "out")
    assert validated["test_loss"] == trained["test_loss"]
    assert list(Path("out/profile").glob("*.pt.trace.json"))


def test_the_accuracy_script_chooses_the_depth_by_validation(capsys, monkeypatch):
    path = Path(__file__).parents[3] / "benchmarks" / "accuracy.py"
    spec = importlib.util.spec_from_file_location("accuracy", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    row = script.Row(small_data(metric="roc_auc")[1], "tolokers_gcn", script.PLATONOV)
    monkeypatch.setitem(script.ROWS, "ring", row)
    short = write_yaml("short.yaml", training={"epochs": 2, "splits": [0, 1], "use_amp": False})
    script.main(["ring", "--config", short, "--depths", "1", "2"])
    *tried, second, result = map(json.loads, capsys.readouterr().out.splitlines())
    best = max(tried, key=lambda run: run["val"])
    assert [run["depth"] for run in tried] == [1, 2]
    assert (second["split"], second["depth"], result["depth"]) == (1, best["depth"], best["depth"])
    assert result["mean"] == pytest.approx((best["test"] + second["test"]) / 2, abs=0.01)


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


def test_training_runs_on_the_graph_that_optimize_returns(monkeypatch):
    made, used, forward = [], set(), NodeClassifier.forward

    def optimize(graph):
        made.append(Graph(graph._store))
        return made[-1]

    def record(model, graph, *inputs):
        used.add(graph)
        return forward(model, graph, *inputs)

    monkeypatch.setattr(Graph, "optimize", optimize)
    monkeypatch.setattr(NodeClassifier, "forward", record)
    train(*small_data(), *small_model(), *settings(), out="run")
    assert list(used) == made


@pytest.mark.parametrize("extra", [[], [(3, 3)]], ids=["plain", "with a loop"])
def test_the_default_model_takes_edges_listed_once_to_be_undirected(extra):
    def run(out, more=(), *flags, undirected=None):
        nodes, _ = shops(60, prefix="n")
        pairs = [*((i, i + step) for step in (1, 2) for i in range(58)), *extra, *more]
        edges = pd.DataFrame([(f"n{a}", f"n{b}") for a, b in pairs], columns=["source", "target"])
        dataset = save(nodes, edges, undirected=undirected)
        history = train("--dataset", dataset, *settings(2), *flags, out=out)
        return history, read("run.json", out)["config"]["dataset"]["dataset"]["undirected"]

    assert run("inferred") == run("stated", undirected=True)
    assert main(["--resume", "inferred", *settings(3)]) == 0
    assert run("listed", undirected=False)[1] is False
    assert run("directed", [(1, 0)])[1] is None
    assert run("other model", (), *small_model())[1] is None


def test_a_config_that_asks_for_cuda_runs_with_no_gpu_but_a_flag_does_not(
    small, monkeypatch, capsys
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train(*small, *settings(1, device="cuda"), out="run")
    assert "there is no GPU; using the CPU" in error_line(capsys)
    assert main([*small, "--device", "cuda"]) == 2
