"""Link prediction and graph-level tasks, from their splits to their predictions."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from support.own_models import absolute, graph_data, link_data, own
from support.torchrun import run_ranks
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
from torch_geometric.data import Batch, Data

from edgefuse.harness import predict
from edgefuse.harness.cli import predict as predict_command
from edgefuse.harness.cli import validate
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.graph_task import prepare_graph_task
from edgefuse.harness.data.libraries.loading import as_collection
from edgefuse.harness.data.link_task import prepare_link_task
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.trainers.metrics import read_link_scores

pytestmark = pytest.mark.usefixtures("scratch")

CPU = torch.device("cpu")
LINKS = DatasetSettings(name="links", task="link_prediction")
GRAPHS = DatasetSettings(name="graphs", task="graph_classification")


def unordered(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist()}


@pytest.mark.parametrize("seed", range(3))
def test_held_out_links_reach_neither_the_messages_nor_the_features(seed):
    """The graph has one-way edges, reverses, repeats and self-loops, and no features of its own."""
    torch.manual_seed(seed)
    edges = torch.randint(60, (2, 400))
    edges = torch.cat([edges, edges[:, :200].flip(0), edges[:, 100:300]], dim=1)
    data = Data(edge_index=edges, edge_weight=torch.rand(800), num_nodes=60)
    task = prepare_link_task(data, LINKS.model_copy(update={"split": seed}), CPU)
    train_links, val, test = (unordered(task.links[part]) for part in ("train", "val", "test"))
    links = {pair for pair in unordered(edges) if len(pair) == 2}
    assert train_links | val | test == links
    assert (len(val), len(test)) == (len(links) // 20, len(links) // 10)
    assert sum(pairs.size(1) for pairs in task.links.values()) == len(links)
    assert {p for p in unordered(task.edge_tensors["edge_index"]) if len(p) == 2} == train_links
    non_links = unordered(torch.cat(list(task.non_links.values()), dim=1))
    assert len(non_links) == len(val | test)
    assert all(len(pair) == 2 and pair not in links for pair in non_links)

    # Other held-out links beside the same training edges change none of the model's inputs.
    kept = torch.tensor([frozenset(pair) not in val | test for pair in edges.T.tolist()])
    other = Data(edge_index=edges[:, kept], edge_weight=data.edge_weight[kept], num_nodes=60)
    other.val_links, other.test_links = task.non_links.values()
    twin = prepare_link_task(other, LINKS, CPU)
    assert twin.features.equal(task.features)
    torch.testing.assert_close(twin.edge_tensors, task.edge_tensors, rtol=0, atol=0)


def test_link_scores_are_the_usual_ones():
    torch.manual_seed(0)
    links, non_links = (torch.randn(200) + 1).round(decimals=1), torch.randn(300).round(decimals=1)
    scores = read_link_scores("test", links, non_links, torch.zeros(()))
    truth, logits = np.arange(500) < 200, torch.cat([links, non_links])
    assert scores["test_roc_auc"] == pytest.approx(roc_auc_score(truth, logits))
    assert scores["test_average_precision"] == pytest.approx(average_precision_score(truth, logits))
    for k in (20, 50, 100):
        expected = (links > non_links.topk(k).values[-1]).double().mean()
        assert scores[f"test_hits_at_{k}"] == pytest.approx(float(expected))
    ranks = [1 + int((non_links > x).sum()) + int((non_links == x).sum()) / 2 for x in links]
    assert scores["test_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))


@pytest.mark.parametrize("model", [[], own("Autoencoder")], ids=["blocks", "own"])
def test_links_are_learned_validated_and_predicted(model, device, capsys):
    flags = [*link_data(), *(model or small_model()), "--device", device]
    history = train(*flags, *settings(20), out="run")
    assert history["test_roc_auc"] > 0.8
    stored = ["--checkpoint", "run", *model, "--device", device]
    assert validate.main([*stored, "--json-out", "s.json"]) == 0
    assert read("s.json", ".")["test_loss"] == pytest.approx(history["test_loss"], rel=1e-4)

    names = [f"n{node}" for node in range(120)]
    every = pd.DataFrame(itertools.product(names[::-1], names), columns=["source", "target"])
    every.to_csv("pairs.csv", index=False)
    assert predict_command.main([*stored, "--pairs", "pairs.csv", "--out", "scores.csv"]) == 0
    scores = pd.read_csv("scores.csv")
    assert scores[["source", "target"]].equals(every)

    assert predict_command.main([*stored, "--top-k", "3", "--embeddings", "z.csv"]) == 0
    best, known = pd.read_csv("predictions.csv"), pd.read_csv("links.csv").to_numpy()
    known = set(map(frozenset, known))
    is_new = [a != b and frozenset((a, b)) not in known for a, b in every.to_numpy()]
    expected = scores[is_new].groupby("source").score.nlargest(3)
    assert best.score.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    assert best["rank"].tolist() == [1, 2, 3] * 120
    assert not known & set(map(frozenset, best[["source", "target"]].to_numpy()))
    assert len(pd.read_csv("z.csv")) == 120

    capsys.readouterr()
    Path("pairs.csv").write_text("source,target\nn1,nobody\n")
    assert predict_command.main([*stored, "--pairs", "pairs.csv"]) == 2
    assert "not in the graph, such as 'nobody'" in error_line(capsys)
    assert validate.main([*stored, "--split", "1"]) == 2
    assert "would score links that were trained on" in error_line(capsys)


def test_a_batch_is_what_pyg_collates_and_the_split_is_stratified():
    torch.manual_seed(0)
    graphs = [
        Data(
            torch.randn(size, 3),
            torch.randint(size, (2, edges)),
            torch.randn(edges, 2),
            y=torch.tensor([int(index % 4 == 0)]),
        )
        for index, (size, edges) in enumerate([(1, 0), (5, 9), (3, 2), (4, 0), (2, 3)] * 8)
    ]
    plain = GRAPHS.model_copy(update={"self_loops": False})
    task, chosen = prepare_graph_task(as_collection(graphs, {}), plain, CPU), [7, 0, 31, 3, 6]
    batch, expected = (
        task.batch(torch.tensor(chosen)),
        Batch.from_data_list([graphs[i] for i in chosen]),
    )
    assert sorted(batch.keys()) == ["batch", "edge_attr", "edge_index", "ptr", "x"]
    assert all(value.equal(expected[key]) for key, value in batch)
    counts = [task.labels[ids].bincount().tolist() for ids in task.nodes.values()]
    assert counts == [[24, 8], [3, 1], [3, 1]]


@pytest.mark.parametrize("model", [[], own("Net")], ids=["blocks", "own"])
def test_graphs_are_classified_and_new_ones_predicted(model, device):
    flags = [*graph_data(), *(model or small_model(conv_type="gin")), "--device", device]
    history = train(*flags, *settings(6, batch_size=16), out="run")
    assert history["test_acc"] == 1
    assert validate.main(["--checkpoint", "run", *model, "--json-out", "s.json"]) == 0
    scores = read("s.json", ".")
    assert (scores["test_graphs"], scores["test_acc"]) == (6, 1)

    # With no labels, other ids, and the columns in another order.
    nodes, edges = (pd.read_csv(f"{name}.csv").iloc[::-1, ::-1] for name in ("nodes", "edges"))
    for name, table in (("new_nodes", nodes), ("new_edges", edges)):
        table.assign(graph_id="new " + table.graph_id).to_csv(f"{name}.csv", index=False)
    write_yaml("new.yaml", dataset={"path": "new_edges.csv", "features": "new_nodes.csv"})
    named = {"model": model[1] if model else None}
    old, new = predict("run", **named), predict("run", "new.yaml", batch_size=7, **named)
    assert new.id.tolist() == ("new " + old.id).tolist()
    assert new.p_toxic.to_numpy() == pytest.approx(old.p_toxic.to_numpy(), abs=1e-5)
    truth = pd.read_csv("graphs.csv").set_index("graph_id").label
    assert old.prediction.tolist() == truth[old.id].tolist()


def test_a_graph_regression_is_scored_in_its_own_units():
    flags = [*graph_data(regression=True), *small_model(), *settings(8, batch_size=16)]
    history = train(*flags, out="run")
    assert history["best_epoch"] == np.argmin(history["val_mae"]) + 1
    table = predict("run").merge(pd.read_csv("graphs.csv"), left_on="id", right_on="graph_id")
    test = torch.load("run/ckpts/best_model.pth")["data"]["split"]["test"]
    keys = Data(node_ids=table.id.tolist(), num_nodes=len(table))
    errors = (table.prediction - table.label)[torch.isin(node_keys(keys), test).numpy()]
    assert history["test_mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)
    assert history["test_rmse"] == pytest.approx((errors**2).mean() ** 0.5, rel=1e-3)
    assert history["test_r2"] > 0.8


@pytest.mark.parametrize("data", [link_data, graph_data])
def test_a_run_resumes_with_the_same_bits(data):
    flags = [*data(feature_dropout=0.1), *small_model(norm="batch", dropout=0.2), "--device=cpu"]
    unbroken = train(*flags, *settings(4), out="unbroken")
    train(*flags, *settings(2), out="broken")
    assert train(*flags, *settings(4), "--resume", out="broken") == unbroken


@pytest.mark.slow
def test_two_ranks_train_on_graphs_as_one_does_and_learn_links():
    flags = [*graph_data(), *own("Net"), "--device=cpu"]
    alone = train(*flags, *settings(batch_size=12), out="alone")
    run_ranks(2, *absolute([*flags, *settings(batch_size=6)]), "--out", "graphs")
    together = read("history.json", "rank0/graphs")
    assert together == {key: pytest.approx(value, abs=1e-4) for key, value in alone.items()}

    flags = absolute([*link_data(), *small_model(norm="batch"), *settings(20), "--device=cpu"])
    alone = train(*flags, out="alone_links")
    run_ranks(2, *flags, "--out", "links")
    together = read("history.json", "rank0/links")
    assert together["train_loss"][0] == pytest.approx(alone["train_loss"][0], rel=0.2)
    assert together["test_roc_auc"] > 0.8


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (link_data, ["num_neighbors=[2]"], "num_neighbors is for predicting nodes"),
        (link_data, ["metric=accuracy"], "not a metric for link prediction"),
        (graph_data, ["metric=mrr"], "not a metric for classification"),
        (graph_data, ["dataset.labels=null"], "dataset.labels names a table"),
        (graph_data, ["graph_column=molecule"], "no column is named 'molecule'"),
        (small_data, ["graph_column=g"], "is for the tasks graph_classification"),
        (lambda: link_data(edges=9), [], "has too few edges for val links"),
        (lambda: link_data(nodes=8, groups=1), [], "nearly every pair of nodes is linked"),
        (lambda: ["--dataset", "xor"], ["task=graph_regression"], "needs many graphs"),
    ],
)
def test_a_mistake_gives_one_line(data, changes, message, capsys):
    assert main([*data(), "--set", "epochs=1", *changes]) == 2
    assert message in error_line(capsys)
