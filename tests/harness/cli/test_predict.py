"""From tables to predictions, as a user would get there, and scores on data that has changed."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, r2_score, roc_auc_score
from support.tables import save, shops
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_model,
    train,
)

import edgefuse as ef
from edgefuse import harness
from edgefuse.harness.cli import predict, validate
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.inference import prediction

pytestmark = pytest.mark.usefixtures("scratch")
FIXTURES = Path(__file__).parent


def fit(nodes, edges, *flags, epochs=25, **keys):
    model = small_model(conv_type="sage", out_channels=16)
    return train(
        "--dataset", save(nodes, edges, **keys), *model, *settings(epochs), *flags, out="run"
    )


def predicted(*flags, out="p.csv"):
    assert predict.main(["--checkpoint", "run", "--out", out, *flags]) == 0
    return pd.read_parquet(out) if out.endswith("parquet") else pd.read_csv(out)


def scores(*flags):
    assert validate.main(["--checkpoint", "run", "--json-out", "s.json", *flags]) == 0
    return read("s.json", ".")


def names_in(part):
    keys = torch.load("run/ckpts/best_model.pth", weights_only=True)["data"]["split"][part]
    data = ef.data.read_graph("data_edges.csv", features="data_nodes.csv")
    return np.array(data.node_ids)[torch.isin(node_keys(data), keys)]


def test_the_predictions_give_the_scores_of_the_run(device, capsys):
    nodes, edges = shops()
    history = fit(nodes, edges, "--device", device)
    printed = capsys.readouterr().out
    assert "shop -> id; age -> scaled number with gaps filled; region -> 4 categories" in printed
    assert "payer -> source; payee -> target; weight -> weight" in printed
    table = predicted("--device", device).set_index("id")
    assert list(table) == ["prediction", "p_fraud", "p_ok"]
    assert sorted(table.index) == sorted(nodes.shop)

    test, truth = table.loc[names_in("test")], nodes.set_index("shop").label[names_in("test")]
    expected = {
        "acc": (test.prediction == truth).mean(),
        "majority_baseline": (truth == "ok").mean(),
        "macro_f1": f1_score(truth, test.prediction, average="macro"),
        "roc_auc": roc_auc_score(truth == "fraud", test.p_fraud),
        "average_precision": average_precision_score(truth == "fraud", test.p_fraud),
    }
    assert {key: history[f"test_{key}"] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert history["test_acc"] > history["test_majority_baseline"]


def test_next_months_columns_are_matched_by_name():
    fit(*shops())
    nodes, edges = shops(200, seed=1)
    nodes = nodes.drop(columns="label").replace({"region": {"east": "abroad"}})
    first = predicted("--dataset", save(nodes, edges, "a"))
    assert len(first) == 200
    shuffled = nodes.assign(note="new column").iloc[::-1, ::-1]
    second = predicted("--dataset", save(shuffled, edges.iloc[:, ::-1], "b"))
    pd.testing.assert_frame_equal(first, second, check_exact=True)


def test_next_months_marks_for_missing_values_mean_the_same():
    nodes, edges = shops()
    fit(nodes, edges, epochs=1, missing_values=["-999"])
    marked = save(nodes.fillna({"age": -999}), edges, "b")
    pd.testing.assert_frame_equal(harness.predict("run", marked), harness.predict("run"))


def test_predicting_reads_no_labels():
    nodes, edges = shops()
    fit(nodes.assign(label=nodes.index / 7), edges, epochs=1)
    pending = save(nodes.assign(label="pending"), edges, "b")
    pd.testing.assert_frame_equal(harness.predict("run", pending), harness.predict("run"))


def test_true_and_false_stay_words():
    nodes, edges = shops()
    fit(nodes.assign(label=nodes.label == "ok"), edges, epochs=1)
    table = predicted()
    assert (list(table), table.prediction.dtype) == (
        ["id", "prediction", "p_False", "p_True"],
        bool,
    )


def test_a_prediction_depends_on_no_node_that_is_far_away():
    nodes, edges = shops()
    fit(nodes, edges)
    alone = pd.DataFrame({"shop": ["a", "b"], "age": [1e4, None], "region": ["aa", "zz"]})
    grown = harness.predict("run", save(pd.concat([nodes, alone]), edges, "grown"))
    pd.testing.assert_frame_equal(grown[2:].reset_index(drop=True), harness.predict("run"))


@pytest.mark.parametrize("command", [predict, validate])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda nodes, edges: (nodes.drop(columns="age"), edges), "no feature column 'age'"),
        (lambda nodes, edges: (nodes.assign(age="old"), edges), "'age' holds text"),
        (lambda nodes, edges: (nodes, edges.drop(columns="weight")), "has no edge weights"),
    ],
)
def test_data_that_lacks_an_input_is_refused_by_name(command, change, message, capsys):
    fit(*shops(), epochs=1)
    assert command.main(["--checkpoint", "run", "--dataset", save(*change(*shops()), "b")]) == 2
    assert message in error_line(capsys)


def test_classes_are_matched_by_name(capsys):
    nodes, edges = shops()
    fit(nodes, edges)
    is_ok = predicted().set_index("id").prediction[names_in("test")] == "ok"
    only_ok = scores("--dataset", save(nodes.assign(label="ok"), edges, "b"))
    assert only_ok["test_acc"] == pytest.approx(is_ok.mean())
    assert "test_roc_auc" not in only_ok
    renamed = save(nodes.replace({"label": {"fraud": "scam"}}), edges, "c")
    assert validate.main(["--checkpoint", "run", "--dataset", renamed]) == 2
    assert "has the class 'scam'" in error_line(capsys)


def test_another_column_does_not_stand_in_for_the_labels(capsys):
    nodes, edges = shops()
    history = fit(nodes, edges, epochs=1)
    nodes = nodes.rename(columns={"label": "class"})
    assert validate.main(["--checkpoint", "run", "--dataset", save(nodes, edges, "b")]) == 2
    assert "no labels in a column 'label'" in error_line(capsys)
    named = save(nodes, edges, "b", label_column="class")
    assert scores("--dataset", named)["test_loss"] == history["test_loss"]


def test_nodes_keep_their_parts_when_labels_come_and_go():
    nodes, edges = shops()
    history = fit(nodes.assign(label=nodes.label.where(nodes.index >= 10)), edges)
    save(nodes.assign(label=nodes.label.mask(nodes.shop.isin(names_in("train")[:5]))), edges)
    now = scores()
    assert (now["test_loss"], now["new_nodes"]) == (history["test_loss"], 10)


def test_a_training_node_is_never_scored():
    nodes, edges = shops()
    fit(nodes, edges, epochs=1)
    held_out = len(nodes) - len(names_in("train"))
    assert (
        scores("--dataset", save(nodes.assign(split="test"), edges, "b"))["test_nodes"] == held_out
    )
    redrawn = scores("--split", "1")
    assert 0 < redrawn["val_nodes"] + redrawn["test_nodes"] < held_out * 0.7


def test_on_another_graph_every_labelled_node_is_a_test_node():
    fit(*shops(), epochs=1)
    other = scores("--dataset", save(*shops(prefix="other"), "b"))
    assert other["test_nodes"] == 150
    assert "val_loss" not in other


def test_a_regression_keeps_the_targets_units():
    nodes, edges = shops()
    nodes["label"] = 5000.5 + 30 * nodes.age.fillna(50)
    history = fit(nodes, edges, epochs=40)
    table, test = predicted(out="p.parquet").set_index("id"), names_in("test")
    r2 = r2_score(nodes.set_index("shop").label[test], table.prediction[test])
    assert history["test_r2"] == pytest.approx(r2, abs=1e-4)
    assert r2 > 0.8
    rescaled = save(nodes.assign(label=10 * nodes.label + 1000), edges, "b")
    assert scores("--dataset", rescaled)["test_r2"] < 0


@pytest.mark.parametrize("are_flags", [True, False])
def test_several_label_columns_with_gaps(are_flags):
    nodes, edges = shops()
    old, north = nodes.age.fillna(50), (nodes.region == "north") * 1
    labels = {
        "old": (old > 50) * 1 if are_flags else old,
        "north": north.where(nodes.index % 4 > 0),
    }
    nodes = nodes.drop(columns="label").assign(**labels)
    history = fit(nodes, edges, epochs=40, label_column=["old", "north"])
    assert history["test_roc_auc" if are_flags else "test_r2"] > 0.8
    shares = ["p_old", "p_north"] if are_flags else []
    assert list(predicted()) == ["id", "prediction_old", "prediction_north", *shares]
    swapped = save(nodes, edges, "b", label_column=["north", "old"])
    assert scores("--dataset", swapped)["test_loss"] == history["test_loss"]


def test_a_graph_with_no_features_learns_its_communities():
    rng = np.random.default_rng(0)
    ends = rng.integers(200, size=(3000, 2))
    ends = ends[(ends[:, 0] % 2 == ends[:, 1] % 2) | (rng.random(3000) < 0.1)]
    nodes = pd.DataFrame({"id": range(200), "label": np.arange(200) % 2})
    assert fit(nodes, pd.DataFrame(ends, columns=["source", "target"]))["test_acc"] > 0.9
    assert (predicted().prediction == nodes.label).mean() > 0.9


def test_a_label_that_only_the_weights_reveal_is_learned():
    rng = np.random.default_rng(0)
    x, heavy, light = rng.normal(size=400), rng.permutation(400), rng.permutation(400)
    nodes = pd.DataFrame({"id": range(400), "x": x, "label": (x[heavy] > 0) * 1})
    edges = pd.DataFrame({"source": [*heavy, *light], "target": [*range(400)] * 2})
    edges["weight"] = np.repeat([1000, 1], 400)
    keys = {"undirected": False, "self_loops": False}
    assert fit(nodes, edges, **keys)["test_acc"] > 0.9
    assert fit(nodes, edges, "--overwrite", edge_weights=False, **keys)["test_acc"] < 0.85


def test_class_weights_favour_the_rare_class(capsys):
    def share_of_fraud(weights):
        fit(*shops(), *settings(8, "w.yaml", class_weights=weights), "--overwrite")
        assert scores()["test_loss"] == read("history.json", "run")["test_loss"]
        return predicted().p_fraud.mean()

    assert share_of_fraud(None) < share_of_fraud("balanced") < share_of_fraud({"fraud": 50})
    with pytest.raises(AssertionError):
        share_of_fraud({"frod": 2})
    assert "no class 'frod'; did you mean 'fraud'?" in capsys.readouterr().err


def test_layer_by_layer_gives_the_same_rows(device, monkeypatch):
    fit(*shops())
    whole = harness.predict("run", embeddings=True, device=device)
    batched = harness.predict("run", embeddings=True, device=device, batch_size=32)
    pd.testing.assert_frame_equal(batched, whole, atol=1e-5)

    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr(prediction, "_on_whole_graph", run_out)
    pd.testing.assert_frame_equal(
        harness.predict("run", embeddings=True, device=device), whole, atol=1e-5
    )


def test_the_embeddings_are_what_the_head_reads():
    fit(*shops())
    table = predicted("--embeddings", "e.parquet")
    hidden = pd.read_parquet("e.parquet").set_index("id")
    assert (list(hidden.index), hidden.shape[1]) == (list(table.id), 16)
    weights = torch.load("run/ckpts/best_model.pth", weights_only=True)["model_state_dict"]
    logits = torch.tensor(hidden.to_numpy()) @ weights["head.weight"].T + weights["head.bias"]
    np.testing.assert_allclose(logits.softmax(1)[:, 0], table.p_fraud, atol=1e-5)


def test_ids_and_classes_are_those_of_the_files():
    ids = np.arange(1, 121, 2)
    nodes = pd.DataFrame({"id": ids, "x": np.sin(ids), "label": 1 + 2 * (np.sin(ids) > 0)})
    fit(nodes, pd.DataFrame({"source": ids[:50], "target": ids[1:51]}), epochs=1)
    table = predicted(out="p.parquet")
    assert (list(table.id), list(table)) == (list(ids), ["id", "prediction", "p_1", "p_3"])
    assert set(table.prediction) <= {1, 3}


def test_text_stays_text_in_a_spreadsheet():
    nodes, edges = shops(prefix="=cmd;")
    fit(nodes.replace({"label": {"ok": "@ok", "fraud": "-2+3"}}), edges, epochs=1)
    table = predicted()
    assert list(table.id) == ["'" + name for name in sorted(nodes.shop)]
    assert set(table.prediction) <= {"'@ok", "'-2+3"}
    assert list(predicted(out="p.parquet").id) == sorted(nodes.shop)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (predict, ["--out", "data_nodes.csv"]),
        (predict, ["--embeddings", "link.csv"]),
        (predict, ["--out", "p.csv", "--embeddings", "./p.csv"]),
        (predict, ["--out", "p.xlsx"]),
        (validate, ["--json-out", "data.yaml", "--dataset", "data.yaml"]),
        (validate, ["--json-out", "run/history.json"]),
    ],
)
def test_no_output_replaces_an_input(command, flags):
    fit(*shops(), epochs=1)
    os.symlink("data_edges.csv", "link.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert command.main(["--checkpoint", "run", *flags]) == 2
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_a_full_disk_leaves_the_earlier_predictions(monkeypatch, capsys):
    fit(*shops(), epochs=1)
    before = predicted()

    def fill_the_disk(_, file, **keys):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", fill_the_disk)
    assert predict.main(["--checkpoint", "run", "--out", "p.csv"]) == 2
    assert "No space left on device: 'p.csv'" in capsys.readouterr().err
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), before)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_format_opens_whole(version):
    """`expected.json` has what the release that wrote the run gave after 3 and after 6 epochs."""
    shutil.copytree(FIXTURES / f"run_format_{version}", ".", dirs_exist_ok=True)
    expected, moved = json.loads(Path("expected.json").read_text()), ["--dataset", "data.yaml"]
    assert scores(*moved)["test_loss"] == pytest.approx(expected["test_loss"], abs=1e-5)
    table = predicted(*moved)
    assert list(table) == ["id", "prediction", "p_old", "p_young"]
    resumed = train(*moved, *settings(6), "--device", "cpu", "--resume", out="run")
    assert resumed["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)


def test_format_1_learns_its_columns_and_split_from_the_training_data(capsys):
    shutil.copytree(FIXTURES / "run_format_1", ".", dirs_exist_ok=True)
    nodes, edges = pd.read_csv("nodes.csv"), pd.read_csv("edges.csv")
    swapped = save(nodes.iloc[:, ::-1], edges, "b")
    assert scores("--dataset", swapped)["test_loss"] == scores()["test_loss"]
    nodes.assign(label=nodes.label[1:]).to_csv("nodes.csv", index=False)
    assert validate.main(["--checkpoint", "run"]) == 2
    assert "the data that it was trained on has changed" in capsys.readouterr().err
