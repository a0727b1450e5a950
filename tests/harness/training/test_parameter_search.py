"""gnn-train --search."""

from pathlib import Path

import pytest
from support.own_models import graph_data, link_data, own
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

from edgefuse.harness.cli.train import main
from edgefuse.harness.trainers.trainer import Trainer
from edgefuse.harness.training import loop

pytestmark = pytest.mark.usefixtures("scratch")

RATES = {"type": "float", "low": 1e-4, "high": 0.1, "log": True}


def space(trials=8, **parameters):
    parameters = parameters or {"lr": RATES, "layers.out_channels": [4, 8]}
    return ["--search", write_yaml("space.yaml", trials=trials, parameters=parameters)]


@pytest.fixture
def flags():
    return [*small_data(), *small_model(dropout=0.1), *settings(5), "--device", "cpu"]


def test_it_prunes_sees_the_test_split_once_and_leaves_the_best_run(flags, monkeypatch):
    parts, evaluate = [], Trainer.evaluate
    monkeypatch.setattr(
        Trainer, "evaluate", lambda t, part: parts.append(part) or evaluate(t, part)
    )
    history = train(*flags, *space(12), out="run")
    assert parts.index("test") == len(parts) - 1

    search = read("search.json", "run")
    assert {trial["state"] for trial in search["trials"]} == {"complete", "pruned"}
    assert min(len(trial["curve"]) for trial in search["trials"]) < 5
    scores = [
        trial["best"]["val_acc"] for trial in search["trials"] if trial["state"] == "complete"
    ]
    best = search["trials"][search["best_trial"]]["best"]
    assert best["val_acc"] == max(scores)
    assert history["val_loss"][history["best_epoch"] - 1] == best["val_loss"]
    assert not list(Path("run").glob("trial*"))

    configs = {"--dataset": "dataset", "--model": "model", "--config": "training"}
    again = [f"{flag}=run/best/{name}.yaml" for flag, name in configs.items()]
    assert train(*again, out="again") == history


def test_a_killed_search_ends_as_an_unbroken_one(flags, monkeypatch, capsys):
    unbroken = train(*flags, *space(), out="unbroken")
    monkeypatch.setattr(loop, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "_MOST_SHARE_OF_TIME_SAVING", 1e9)
    epochs, train_epochs = [], Trainer.train

    def stop_now_and_then(trainer, *args):
        epochs.append(trainer.epochs_done)
        if len(epochs) % 9 == 0:
            raise KeyboardInterrupt
        return train_epochs(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", stop_now_and_then)
        assert main([*flags, *space(), "--out", "broken"]) == 130
        while (status := main(["--resume", "broken"])) == 130:
            pass
    assert status == 0
    assert epochs[8] == epochs[9] > 0  # within a trial
    assert read("search.json", "broken") == read("search.json", "unbroken")
    assert read("history.json", "broken") == unbroken

    capsys.readouterr()
    assert main([*space(lr=[0.1]), "--resume", "broken"]) == 2
    assert "the search space has changed" in error_line(capsys)
    assert main([*flags, "--out", "broken"]) == 2


def test_more_trials_replace_the_run_with_a_better_one(flags):
    train(*flags, *space(1), out="run")
    first = read("run.json", "run")["config"]["training"]["optimizer"]["lr"]
    train(*space(8), "--resume", out="run")
    search = read("search.json", "run")
    rate = search["trials"][search["best_trial"]]["parameters"]["lr"]
    assert read("run.json", "run")["config"]["training"]["optimizer"]["lr"] == rate != first


def test_a_trial_that_cannot_run_does_not_end_the_search(flags):
    choices = {"layers.conv_type": ["gt"], "layers.heads": [2, 3], "num_neighbors": [[2], None]}
    train(*flags, *space(5, **choices), out="run")
    trials = read("search.json", "run")["trials"]
    outcomes = {(trial["parameters"]["layers.heads"], trial["state"]) for trial in trials}
    assert outcomes == {(2, "complete"), (3, "failed")}


def test_a_trial_that_keeps_the_data_elsewhere_is_checked_as_a_run_is(capsys):
    flags = [*small_data(), *own("Net"), *settings(1, num_neighbors=[2])]
    assert main([*flags, *space(1, keep_on_host=["features"])]) == 2
    assert "is validated on the whole graph" in error_line(capsys)


@pytest.mark.parametrize(
    ("parameters", "more", "message"),
    [
        ({"optimizer.rl": [1]}, [], "optimizer.rl: unknown key"),
        ({"lr": [0.1, -1]}, [], "should be greater than 0"),
        ({"dataset.split": [0, 1]}, [], "all trials must be scored alike"),
        ({"lr": [0.1]}, ["--splits", "0", "1"], "--search takes one split"),
        ({"layers.heads": [3]}, ["--conv-type", "gt"], "not a multiple of 3 heads"),
    ],
)
def test_a_mistake_gives_one_line(parameters, more, message, flags, capsys):
    assert main([*flags, *space(**parameters), *more]) == 2
    assert message in error_line(capsys)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("level", ["links", "graphs"])
def test_with_nothing_to_learn_a_search_stays_at_chance(level):
    """The bounds are three standard deviations of a ROC AUC at chance, on that many test items."""
    if level == "links":
        data, bound = link_data(nodes=800, edges=4000, groups=1), 0.062
    else:
        data, bound = graph_data(count=1000, shuffled=True), 0.175
    config = settings(15 if level == "links" else 3, batch_size=None if level == "links" else 200)
    history = train(*data, *small_model(out_channels=16), *config, *space(3, lr=RATES), out="run")
    assert history["test_roc_auc"] == pytest.approx(0.5, abs=bound)
