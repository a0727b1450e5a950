import math

import pytest
import torch
from torch_geometric.data import Data

import edgefuse
from edgefuse.data.topology import edges_of
from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetConfig, DatasetSettings
from edgefuse.harness.data.node_task import prepare_graph, prepare_task
from edgefuse.harness.data.sources import load_data
from edgefuse.harness.data.splits import num_splits

CPU = torch.device("cpu")
EYE = torch.eye(4, dtype=torch.bool)


def config(kernel=None, **settings):
    return DatasetConfig(dataset={"name": "mine", **settings}, kernel_related_kwargs=kernel)


def labelled(**more):
    fields = {"x": torch.ones(4, 2), "y": torch.tensor([0, 1, 2, 0])}
    masks = {"train_mask": EYE[0] | EYE[1], "val_mask": EYE[2], "test_mask": EYE[3]}
    return Data(edge_index=torch.tensor([[0], [1]]), **fields | masks | more)


@pytest.fixture(scope="module")
def xor():
    return load_data(DatasetSettings(name="xor"))


@pytest.mark.parametrize("name", ["simple", "split", "xor"])
def test_built_in_data_is_seeded_and_joins_near_points(name):
    data, again = (load_data(DatasetSettings(name=name)) for _ in range(2))
    assert torch.equal(data.x, again.x)
    assert torch.equal(data.edge_index, again.edge_index)
    assert data.is_undirected()
    assert not data.has_self_loops()
    assert 0.45 < data.y.float().mean() < 0.55
    src, dst = data.edge_index
    assert (data.x[src] - data.x[dst]).norm(dim=1).max() < 0.25


def test_every_node_gets_exactly_one_self_loop():
    data = Data(edge_index=torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]), num_nodes=3)
    edges = sorted(edges_of(data, self_loops=True).t().tolist())
    assert edges == [[0, 0], [0, 1], [0, 1], [1, 1], [2, 2]]
    assert torch.equal(edges_of(data, self_loops=False), data.edge_index)


def test_a_random_split_is_60_20_20_and_must_be_allowed(xor):
    with pytest.raises(InputError, match="allow_random_split"):
        prepare_task(xor, config(), CPU)
    nodes = prepare_task(xor, config(allow_random_split=True), CPU).nodes
    assert [len(ids) for ids in nodes.values()] == [1200, 400, 400]
    assert len(torch.cat(list(nodes.values())).unique()) == 2000
    assert num_splits(xor) == 1


def test_one_of_several_splits_is_chosen():
    data = labelled(train_mask=EYE[:, [0, 1]], val_mask=EYE[:, [1, 2]], test_mask=EYE[:, 3])
    task = prepare_task(data, config(split=1, self_loops=False), CPU)
    assert [ids.tolist() for ids in task.nodes.values()] == [[1], [2], [3]]
    assert (task.kind, task.metric, task.num_outputs) == ("classification", "accuracy", 3)
    assert (num_splits(data), task.graph.num_edges) == (2, 1)
    with pytest.raises(InputError, match="splits 0 to 1"):
        prepare_task(data, config(split=2), CPU)


def test_targets_are_standardised_on_the_training_nodes_alone():
    data = labelled(y=torch.tensor([10.0, 30.0, 50.0, 0.0]))
    task = prepare_task(data, config(), CPU)
    assert (task.kind, task.metric, task.num_outputs) == ("regression", "r2", 1)
    assert task.labels[:3].tolist() == [[-1], [1], [3]]
    assert prepare_task(data, config(standardize_targets=False), CPU).labels[2] == 50


def test_the_task_or_the_metric_overrules_the_labels_type():
    assert prepare_task(labelled(), config(metric="r2"), CPU).kind == "regression"
    data = labelled(y=torch.tensor([[0.0], [math.nan], [1], [1]]))
    assert prepare_task(data, config(task="classification"), CPU).labels.tolist() == [0, -1, 1, 1]


def test_features_are_scaled_as_asked():
    data = labelled(x=torch.tensor([[1.0, 3], [5, 3], [9, 3], [9, 3]]))
    assert prepare_task(data, config(normalize_features=True), CPU).features[0, 0] == 0.25
    assert prepare_task(data, config(standardize_features=True), CPU).features[0].tolist() == [
        -1,
        0,
    ]


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"y": None}, {}, "has no node labels"),
        ({"x": torch.tensor([[0], [math.inf], [0], [0]])}, {}, "feature 0 of node 1 is inf"),
        ({"y": torch.tensor([0, 1, 10**9, 0])}, {}, "dataset.task: regression"),
        ({"y": torch.full((4, 3), 2)}, {}, "3 labels a node"),
        ({"y": torch.full((4,), 0.5)}, {"task": "classification"}, "0.5, which is not a class"),
        ({"train_mask": EYE[0] & EYE[1], "val_mask": ~EYE[3]}, {}, "train split is empty"),
        ({"y": torch.ones(4).long()}, {}, "of one class"),
        ({}, {"metric": "roc_auc"}, "needs 2 classes, and there are 3"),
        ({"y": torch.tensor([0, 1, 1, 0])}, {"metric": "roc_auc"}, "both classes in split 'val'"),
        ({}, {"metric": "r2", "task": "classification"}, "not a metric for classification"),
    ],
)
def test_data_that_cannot_train_is_refused(fields, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_task(labelled(**fields), config(**settings), CPU)


@pytest.mark.parametrize(
    "kernel",
    [
        {"graph_reordering": "rcm", "index_dtype": "torch.int64"},
        {"graph_reordering": "degree", "huge_degree_threshold_quantile": 0.5},
        {"graph_reordering_partition_size": 8},
        {"huge_degree_threshold_quantile": "none"},
    ],
)
def test_kernel_settings_change_no_result(xor, device, kernel):
    if "graph_reordering_partition_size" in kernel:
        pytest.importorskip("pymetis")

    def seen_by_the_model(kernel):
        task = prepare_task(xor, config(kernel, allow_random_split=True), torch.device(device))
        summed = edgefuse.aggregate(task.graph, task.features)
        return {part: (summed[ids], task.labels[ids]) for part, ids in task.nodes.items()}

    torch.testing.assert_close(seen_by_the_model(kernel), seen_by_the_model(None))


@pytest.mark.parametrize(
    ("kernel", "chunks"),
    [
        ({}, (None, None)),
        ({"huge_degree_threshold_quantile": 1}, (30, 1)),
        ({"forward_huge_degree_threshold_quantile": 0.5}, (0, None)),
        (
            {"huge_degree_threshold_quantile": 1.0, "backward_huge_degree_threshold_quantile": -1},
            (30, 2**31 - 1),
        ),
    ],
)
def test_quantiles_are_of_in_degrees_forward_and_out_degrees_backward(kernel, chunks):
    star = Data(edge_index=torch.stack([torch.arange(30), torch.full((30,), 30)]), num_nodes=31)
    graph, _ = prepare_graph(star, config(kernel, self_loops=False), CPU)
    assert graph._store.chunks == chunks


def split_of(**masks):
    """Of 20 nodes, whose last has no label."""
    nodes = torch.arange(20)
    masks = {f"{part}_mask": torch.isin(nodes, torch.tensor(ids)) for part, ids in masks.items()}
    y = (nodes % 2).masked_fill(nodes == 19, -1)
    data = Data(torch.ones(20, 1), torch.tensor([[0], [1]]), y=y, **masks)
    return {
        part: set(ids.tolist()) for part, ids in prepare_task(data, config(), CPU).nodes.items()
    }


def test_no_node_is_in_two_parts_or_without_a_label(caplog):
    split = split_of(train=[0, 1], val=[1, 2, 3], test=[0, 3, 4, 19])
    assert split == {"train": {0, 1}, "val": {2}, "test": {3, 4}}
    assert "2 node(s) of the val split are in another one too" in caplog.text
    assert "1 node(s) of the test split have no label" in caplog.text


@pytest.mark.parametrize("given", [["train"], ["test"], ["train", "test"]])
def test_the_masks_that_there_are_hold(given):
    parts = {"train": range(10), "test": range(10, 19)}
    split = split_of(**{part: parts[part] for part in given})
    assert (split["train"] | split["val"], split["test"]) == tuple(map(set, parts.values()))
    assert (len(split["train"]), len(split["val"])) == (8, 2)
