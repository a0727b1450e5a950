"""What gnn-train learns, and what each of its settings does to that."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score
from support.tables import save, shops
from support.training import (
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    train,
    weights,
)
from torch_geometric.datasets import Planetoid

from edgefuse.graph import Graph
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.loader import load_model_config
from edgefuse.harness.data.node_task import prepare_task
from edgefuse.harness.data.sources import dataset_config, load_data
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.training import experiment, plot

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
