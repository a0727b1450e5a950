import sys

import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, r2_score, roc_auc_score

from edgefuse.errors import InputError
from edgefuse.harness.config.training import OptimizerSettings, SchedulerSettings
from edgefuse.harness.storage.formats import write_checkpoint, write_json
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.trainers import metrics
from edgefuse.harness.trainers.optimizers import build_optimizer, build_scheduler
from edgefuse.harness.trainers.step import FeatureDropout


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop", "adagrad", "lion"])
def test_an_optimizer_takes_its_own_keys_and_allows_the_others(name):
    if name == "lion":
        pytest.importorskip("lion_pytorch")
    settings = OptimizerSettings(name=name, lr=0.5, momentum=0.8, betas=[0.7, 0.9], eps=1e-4)
    optimizer = build_optimizer(torch.nn.Linear(2, 2), settings)
    assert type(optimizer).__name__.lower() == name
    for key, value in {"lr": 0.5, "momentum": 0.8, "betas": (0.7, 0.9), "eps": 1e-4}.items():
        assert optimizer.defaults.get(key, value) == value


@pytest.mark.parametrize(("spared", "expected"), [(True, [0.1, 0.0]), (False, [0.1, 0.1])])
def test_biases_can_be_spared_from_weight_decay(spared, expected):
    model = torch.nn.Linear(2, 2)
    settings = OptimizerSettings(weight_decay=0.1, no_decay_norm_bias=spared)
    groups = build_optimizer(model, settings).param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    assert [decay[model.weight], decay[model.bias]] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"name": "sgd", "nesterov": True}, "momentum"), ({"name": "lion"}, "pip install lion")],
)
def test_an_impossible_optimizer_is_refused(settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "lion_pytorch", None)
    with pytest.raises(InputError, match=message):
        build_optimizer(torch.nn.Linear(2, 2), OptimizerSettings(**settings))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "step", "step_size": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5]),
        ({"name": "multistep", "milestones": [1, 3], "gamma": 0.5}, [1, 0.5, 0.5, 0.25]),
        ({"name": "exponential", "gamma": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"name": "cosine", "T_max": 3}, [1, 0.75, 0.25, 0]),
        ({"name": "cosine_warmup", "warmup_epochs": 2, "eta_min": 0.2}, [0.5, 1, 1, 0.6]),
        ({"name": "warm_restarts", "T_0": 2}, [1, 0.5, 1, 0.5]),
        (
            {"name": "onecycle", "pct_start": 0.5, "div_factor": 2, "final_div_factor": 5},
            [0.5, 1, 0.55, 0.1],
        ),
    ],
)
def test_each_schedule_gives_its_rates(settings, expected):
    optimizer = build_optimizer(torch.nn.Linear(2, 2), OptimizerSettings(lr=1.0))
    scheduler = build_scheduler(optimizer, SchedulerSettings(**settings), epochs=4)
    rates = []
    for epoch in range(4):
        if epoch:
            scheduler.step()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize("levels", [1, 3, 1000], ids=["all tied", "many ties", "few ties"])
def test_ranking_scores_are_scikit_learns(levels, device):
    torch.manual_seed(0)
    scores, labels = torch.randint(levels, (3, 300)).float(), (torch.rand(3, 300) < 0.2).long()
    labels[1, :100], labels[2] = -1, 1  # some are unknown, and the last row has no negative
    found = metrics.ranking_scores(*(t.to(device) for t in (scores, labels == 1, labels == 0)))
    for key, oracle in {
        "roc_auc": roc_auc_score,
        "average_precision": average_precision_score,
    }.items():
        expected = oracle(labels[0], scores[0]) + oracle(labels[1, 100:], scores[1, 100:])
        assert found[key].item() == pytest.approx(expected / 2)


def test_macro_f1_is_scikit_learns(device):
    torch.manual_seed(0)
    predicted, labels = torch.randint(1, 5, (100,)), torch.randint(4, (100,))
    found = metrics.macro_f1(predicted.to(device), labels.to(device), 7)
    assert found.item() == pytest.approx(f1_score(labels, predicted, average="macro"))


def test_r2_is_scikit_learns():
    torch.manual_seed(0)
    targets = torch.randn(50, 3) * torch.tensor([1.0, 100.0, 0.0])
    predictions = targets + torch.randn(50, 3)
    assert metrics.r2(predictions, targets).item() == pytest.approx(r2_score(targets, predictions))


@pytest.mark.parametrize("share", [0.05, 1.0], ids=["sparse", "dense"])
def test_feature_dropout_draws_anew_and_rescales(share, device):
    torch.manual_seed(0)
    features = ((1 + torch.rand(400, 200)) * (torch.rand(400, 200) < share)).t().to(device)
    drop = FeatureDropout(features, 0.75)
    first, second = drop().clone(), drop()
    assert not torch.equal(first, second)
    torch.testing.assert_close(second, 4 * features * (second != 0))
    kept = second.count_nonzero() / features.count_nonzero()
    assert kept.item() == pytest.approx(0.25, abs=0.03)


def test_a_failed_write_leaves_the_earlier_checkpoint_whole(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "best.pth", {"epoch": 1})

    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(tmp_path / "best.pth", {"epoch": 2})
    (checkpoint,) = tmp_path.iterdir()
    assert torch.load(checkpoint, weights_only=True) == {"format_version": 2, "epoch": 1}


def test_overwriting_removes_the_old_runs_and_nothing_else(tmp_path):
    folder = RunFolder(tmp_path / "run[1]")
    for run in (folder, folder.member(0, 1)):
        write_checkpoint(run.checkpoint(90), {})
        write_json(run.description, {})
    (folder.path / "ckpts" / "checkpoint_epoch_90_kept.pth").write_text("mine")
    with folder.claimed(overwrite=True):
        left = {path.name for path in folder.path.rglob("*")}
    assert left == {".lock", "ckpts", "checkpoint_epoch_90_kept.pth"}
