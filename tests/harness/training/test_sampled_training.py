"""gnn-train and gnn-validate with a fan-out, in one process."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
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
)

import edgefuse as ef
from edgefuse.harness.cli import profile, validate
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.model import CONV_TYPES, PLAIN_CONV_TYPES, ModelConfig
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.task import Task
from edgefuse.harness.edge_weights import EdgeWeights
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.trainers import sampled
from edgefuse.sampling import NeighborLoader

pytestmark = pytest.mark.usefixtures("scratch")

LAYERS = [
    *(
        (kind, conv)
        for kind in ("residual_block", "prenorm_block")
        for conv in CONV_TYPES
        if conv != "dot_aggr"
    ),
    *(("plain", conv) for conv in PLAIN_CONV_TYPES),
]


def random_task():
    """Directed, with nodes that only send and nodes that only receive."""
    torch.manual_seed(0)
    edge_index = torch.stack([torch.randint(5, 40, (150,)), torch.randint(35, (150,))])
    graph, labels = ef.Graph.from_edge_index(edge_index, 40), torch.randint(3, (40,))
    nodes = {"train": torch.arange(0, 40, 4)}
    return Task(graph, torch.randn(40, 4), 0.0, "classification", "accuracy", labels, 3, nodes)


@pytest.mark.parametrize(("layer_type", "conv_type"), LAYERS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_layer_is_exact_at_full_fan_out_and_layer_by_layer(
    layer_type, conv_type, is_weighted
):
    task = random_task()
    if is_weighted:
        weights = EdgeWeights.of(task.graph._edge_list()[0], torch.rand(150), 40)
        task = replace(task, edge_weights=weights)
    layer = {"layer_type": layer_type, "conv_type": conv_type, "heads": 2, "residual": True}
    config = ModelConfig.model_validate({"layers": [{**layer, "out_channels": 4, "repeat": 2}]})
    model = NodeClassifier(config, 4, 3)
    expected = model(neighbourhood(task.graph, task.edge_weights), task.features)
    loader = sampled.build_loader(task, TrainingSettings(num_neighbors=[-1, -1], batch_size=16))
    (batch,) = loader
    out = sampled._seed_outputs(model, batch, 0.0)
    torch.testing.assert_close(out, expected[batch.n_id[:10]])
    torch.testing.assert_close(sampled.predict_by_layer(model, loader, use_amp=False), expected)


@pytest.mark.parametrize(("layer_type", "conv_type"), LAYERS)
def test_an_edge_of_weight_three_is_three_edges(layer_type, conv_type, device):
    torch.manual_seed(0)
    edge_index, counts = (
        torch.randint(30, (2, 80)).to(device),
        torch.randint(1, 4, (80,)).to(device),
    )
    layer = {"layer_type": layer_type, "conv_type": conv_type, "heads": 2, "out_channels": 4}
    model = NodeClassifier(ModelConfig.model_validate({"layers": [layer]}), 4, 3).to(device)
    x, weights = torch.randn(30, 4).to(device), EdgeWeights.of(edge_index, counts.float(), 30)
    repeated = ef.Graph.from_edge_index(edge_index.repeat_interleave(counts, dim=1), 30)
    out = model(neighbourhood(ef.Graph.from_edge_index(edge_index, 30), weights), x)
    torch.testing.assert_close(out, model(repeated, x))


@pytest.mark.parametrize("norm", [None, "symmetric", "random_walk"])
def test_a_sampled_sum_is_unbiased(norm):
    task, draws = random_task(), 4000
    data = sampled.build_loader(task, TrainingSettings(num_neighbors=[2])).data
    (batch,) = NeighborLoader(data, [2], list(range(10)) * draws, batch_size=10 * draws, seed=0)
    sums = ef.aggregate(sampled._graphs_of(batch)[0], batch.x, norm=norm).view(draws, 10, -1)
    error = sums.mean(0) - ef.aggregate(task.graph, task.features, norm=norm)[:10]
    assert (error.abs() <= 4 * sums.std(0) / draws**0.5 + 1e-5).all()


@pytest.mark.parametrize("regression", [False, True])
def test_accumulated_batches_of_full_fan_out_train_as_the_whole_graph_does(regression, device):
    flags = [*small_data(regression=regression), *small_model(repeat=2), "--device", device]
    whole = train(*flags, *settings(clip_grad_norm=0.5), out="whole")
    keys = {"num_neighbors": [-1, -1], "batch_size": 16, "accumulation_steps": 3}
    batched = train(*flags, *settings(clip_grad_norm=0.5, **keys), out="batched")
    assert batched == {key: pytest.approx(value, abs=1e-4) for key, value in whole.items()}


@pytest.mark.parametrize("keep_on_host", [None, "features", "all"])
def test_a_sampled_run_learns_resumes_and_validates(keep_on_host, device, capsys):
    # Full batches would leave one of the 40 training nodes over, too few for a batch norm.
    keys = {"num_neighbors": [2], "batch_size": 13, "keep_on_host": keep_on_host, "use_amp": True}
    keys["cuda_graph"] = False  # replayed batches do not resume bit for bit
    model = small_model(conv_type="sage", norm="batch", dropout=0.1)
    flags = [*small_data(feature_dropout=0.05), *model, "--device", device]
    unbroken = train(*flags, *settings(6, **keys), out="unbroken")
    assert unbroken["test_acc"] > 0.7
    train(*flags, *settings(2, **keys), out="broken")
    loader = {"num_workers": 2, "pin_memory": True, "cache_mib": 1}
    assert train(*flags, *settings(6, **keys, **loader), "--resume", out="broken") == unbroken
    assert "no effect" not in capsys.readouterr().err

    assert main([*flags, *settings(6, **keys | {"batch_size": 8}), "--resume", "broken"]) == 2
    assert "training.batch_size was 13 and is 8" in error_line(capsys)
    assert (
        validate.main(["--checkpoint", "broken", "--device", device, "--json-out", "s.json"]) == 0
    )
    assert read("s.json", ".")["test_loss"] == unbroken["test_loss"]


def test_a_mapped_file_trains_as_loaded_features_do_and_is_not_copied(device, monkeypatch):
    rng = np.random.default_rng(0)
    x, edges = rng.normal(size=(60, 4)).astype("f4"), rng.integers(60, size=(200, 2))
    np.save("x.npy", x)
    np.savez("graph.npz", edges=edges, y=x.argmax(1))
    np.savez("whole.npz", edges=edges, y=x.argmax(1), x=x)
    addresses, build_loader = [], sampled.build_loader

    def noting(task, settings):
        addresses.append(task.features.data_ptr())
        return build_loader(task, settings)

    def run(name, **files):
        Path("own.yaml").write_text(json.dumps({"dataset": files | {"allow_random_split": True}}))
        keys = settings(2, num_neighbors=[2], keep_on_host="features", cache_mib=1)
        return train("--dataset", "own.yaml", *small_model(), *keys, "--device", device, out=name)

    expected = run("loaded", path="whole.npz")
    monkeypatch.setattr(sampled, "build_loader", noting)
    arrays, open_memmap = [], np.lib.format.open_memmap
    monkeypatch.setattr(
        np.lib.format,
        "open_memmap",
        lambda *a, **k: arrays.append(open_memmap(*a, **k)) or arrays[-1],
    )
    assert run("mapped", path="graph.npz", features="x.npy") == expected
    assert addresses == [arrays[-1].ctypes.data]


def test_validation_takes_the_loader_flags(monkeypatch):
    train(*small_data(), *small_model(), *settings(1, num_neighbors=[2]), out="run")
    sizes, apply_head = [], NodeClassifier.apply_head
    monkeypatch.setattr(
        NodeClassifier, "apply_head", lambda self, x: sizes.append(len(x)) or apply_head(self, x)
    )
    flags = ["--batch-size", "50", "--num-workers", "1", "--pin-memory"]
    assert validate.main(["--checkpoint", "run", *flags]) == 0
    assert sizes == [50, 50, 20]


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        ({"name": "exponential", "gamma": 0.5}, [1, 0.5]),
        ({"name": "exponential", "gamma": 0.5, "step_on_batch": True}, [1, 0.5**4]),
        ({"name": "cosine_warmup", "warmup_steps": 8}, [0.5, 1]),
        ({"name": "cosine_warmup", "warmup_epochs": 2, "step_on_batch": True}, [1 / 8, 5 / 8]),
    ],
)
def test_a_schedule_counts_epochs_or_steps(scheduler, rates):
    config = settings(2, scheduler=scheduler, num_neighbors=[2], batch_size=10)
    train(*small_data(), *small_model(), *config, out="run")
    assert read("logs/metrics.json", "run")["lr"] == pytest.approx([0.03 * rate for rate in rates])


def test_a_profile_counts_batches():
    config = settings(num_neighbors=[2], batch_size=10)
    assert profile.main([*small_data(), *small_model(), *config, "--out", "trace"]) == 0
    (trace,) = Path("trace").glob("*.pt.trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(e["name"] == "forward" and e["cat"] == "user_annotation" for e in events) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_neighbors": [2, 2]}, "2 fan-out(s), and the model has 1 layer(s)"),
        ({"num_neighbors": [0]}, "should be at least 1, or -1"),
        ({"num_neighbors": 10}, "training.num_neighbors"),
        ({"num_neighbors": [2], "cuda_graph": True, "accumulation_steps": 2}, "cannot replay"),
        ({"num_neighbors": [2], "keep_on_host": "feature"}, "did you mean 'features'?"),
        ({"num_neighbors": [2], "batch_size": 1}, "a batch norm needs batches of 2"),
    ],
)
def test_a_mistake_gives_one_line(keys, message, capsys):
    assert main([*small_data(), *small_model(norm="batch"), *settings(**keys)]) == 2
    assert message in error_line(capsys)
    assert not Path("runs").exists()
