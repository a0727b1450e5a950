"""`--dataset` and the libraries' loaders, which read small made-up folders here."""

import socket
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from support.own_models import own
from support.processes import run_python
from support.training import train, write_yaml
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid

from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness.cli.train import main
from edgefuse.harness.config.dataset import DatasetConfig, DatasetSettings
from edgefuse.harness.data.graph_task import prepare_graph_task
from edgefuse.harness.data.libraries.ogb import OGB_NAMES
from edgefuse.harness.data.libraries.pyg import is_pyg_name
from edgefuse.harness.data.link_task import prepare_link_task
from edgefuse.harness.data.node_task import prepare_task
from edgefuse.harness.data.sources import dataset_config, load_data
from edgefuse.harness.data.splits import num_splits
from edgefuse.harness.training import experiment
from edgefuse.library_imports import import_dgl
from edgefuse.resources import resource_dir

CPU = torch.device("cpu")
PATH_EDGES = [[node, node + 1] for node in range(11)]
PART_OF_NODE = np.arange(12) % 3


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*_, **__):
        pytest.fail("a loader asked the network or the user")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr("builtins.input", refuse)
    monkeypatch.chdir(tmp_path)


def needs(package):
    """Unlike `importorskip`, this does not import it: how to is part of what is tested."""
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


def task_of(reference):
    config = dataset_config(str(reference))
    return prepare_task(load_data(config.dataset), config, CPU)


def save_heterophilous(folder, name):
    folder.mkdir(parents=True)
    masks = {
        f"{part}_masks": np.stack([i == PART_OF_NODE, (i + 1) % 3 == PART_OF_NODE])
        for i, part in enumerate(["train", "val", "test"])
    }
    features = np.arange(24, dtype=np.float32).reshape(12, 2)
    nodes = {"node_features": features, "node_labels": np.arange(12) % 2}
    np.savez(folder / f"{name}.npz", edges=PATH_EDGES, **nodes, **masks)


def test_every_shipped_config_is_found_by_name_and_names_known_data():
    root = resource_dir("configs") / "datasets"
    assert {"main", "secondary"} <= {folder.name for folder in root.iterdir()}
    for file in root.rglob("*.yaml"):
        config = dataset_config(file.relative_to(root).with_suffix("").as_posix())
        name = config.dataset.name
        assert config.origin == str(file)
        assert is_pyg_name(name) or name in OGB_NAMES or config.dataset.source == "builtin"
        assert DatasetConfig.model_validate(config.model_dump()).dataset == config.dataset
    assert dataset_config("cora").dataset == dataset_config("secondary/cora").dataset


def test_a_graph_file_trains_as_listed_and_says_so(tmp_path, write, caplog):
    np.savez("g.npz", edges=PATH_EDGES, node_features=np.eye(12), node_labels=np.arange(12) % 2)
    task = task_of("g.npz")
    assert (task.graph.num_edges, len(task.nodes["train"])) == (11 + 12, 7)
    assert "11 of 11 have no reverse" in caplog.text

    caplog.clear()
    for undirected, edges in (("true", 22), ("false", 11)):
        text = f"dataset: {{path: g.npz, undirected: {undirected}, allow_random_split: true}}"
        assert task_of(write(text, "g.yaml")).graph.num_edges == edges + 12
    assert not caplog.text


@pytest.mark.parametrize(("scale", "warns"), [(1.0, True), (250.0, False), (0.5, False)])
def test_classes_stored_as_floats_are_pointed_out(scale, warns, caplog):
    np.savez("g.npz", edges=PATH_EDGES, x=np.eye(12), y=PART_OF_NODE * scale)
    assert task_of("g.npz").kind == "regression"
    assert ("dataset.task: classification" in caplog.text) == warns


def test_advice_for_a_bare_file_says_where_the_key_goes(write):
    with pytest.raises(InputError, match=r"set header: .* beside dataset\.path in a YAML file"):
        task_of(write("user,friend\nann,bo\nbo,cy\n"))


@pytest.mark.parametrize(
    ("name", "shown"), [("a\x1b[2Jb", "a\\x1b[2Jb"), ("caf\udce9", "caf\\udce9"), ("图 é", "图 é")]
)
def test_a_name_holds_nothing_that_a_terminal_or_a_plot_would_choke_on(write, name, shown):
    assert dataset_config(str(write("0,1\n", f"{name}.csv"))).dataset.name == shown


def test_a_yaml_file_reaches_the_files_beside_it(tmp_path, write):
    (tmp_path / "set").mkdir()
    write("km,a,b\n" + "".join(f"1,{u + 50},{v + 50}\n" for u, v in PATH_EDGES), "set/roads.csv")
    rows = [f"{i + 50},{i},x,{i * 1000},{['train', 'val', 'test'][i % 3]}\n" for i in range(12)]
    write("key,f,note,price,fold\n" + "".join(rows), "set/nodes.csv")
    settings = {"path": "roads.csv", "edge_columns": ["a", "b"], "weight_column": "km"}
    settings |= {"relabel": True, "undirected": True, "features": "nodes.csv", "task": "regression"}
    settings |= {"feature_columns": ["f"], "label_column": "price", "split_column": "fold"}
    write(yaml.dump({"dataset": settings}), "set/mine.yaml")
    assert dataset_config("set/mine.yaml").dataset.name == "roads"
    task = task_of("set/mine.yaml")
    assert (task.kind, task.graph.num_edges) == ("regression", 22 + 12)
    assert task.nodes["val"].tolist() == [1, 4, 7, 10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: {name: corra}", "did you mean 'cora'"),
        ("dataset: {name: ogbn-arxive}", "did you mean 'ogbn-arxiv'"),
        ("dataset: {name: ogbn-mag}", "not a single graph"),
        ("dataset: {name: edges.csv}", "give it as dataset.path"),
        ("dataset: {name: Planetoid}", "loader_kwargs: Planetoid: missing .*'name'"),
        ("dataset: {name: cora, relabel: true}", "dataset.relabel: is for a graph file"),
        ("dataset: {name: a, source: file}", "needs the key 'path'"),
        ("dataset: {path: a.csv, source: pyg}", "dataset.path: cannot be read by"),
        ("dataset: {path: a.csv, label_column: 1.5}", "dataset.label_column: must be"),
        ("dataset: {path: edges.csv, relabel: false}", "ids make 2,000,000,001 nodes; set"),
        ("dataset: {name: xor, metric: auc}", "did you mean 'roc_auc'"),
        ("kernel_related_kwargs: {huge_degree_threshold_quantile: 99}", "from 0 to 1"),
        ("kernel_related_kwargs: {graph_reordering_partition_size: 0}", "number of parts"),
        ("kernel_related_kwargs: {index_dtype: int16}", "index_dtype: unknown value"),
    ],
)
def test_a_wrong_setting_is_named(write, text, message):
    write("0,2000000000\n")
    text = text if text.startswith("dataset") else "dataset: {name: xor}\n" + text
    with pytest.raises(InputError, match=message):
        task_of(write(text, "d.yaml"))


def test_a_wrong_reference_is_named(tmp_path, write):
    (tmp_path / "twitch").mkdir()
    write("0,1\n")
    for reference, message in [
        ("none.csv.gz", "no such file$"),
        ("twitch", "is a folder"),
        ("pubmet", "did you mean 'pubmed'"),
        ("edges.csv", "no node labels.*dataset.labels"),
    ]:
        with pytest.raises(InputError, match=message):
            task_of(reference)


def test_a_pyg_class_name_is_a_data_set():
    assert load_data(DatasetSettings(name="KarateClub")).num_nodes == 34
    fake = DatasetSettings(name="FakeDataset", loader_kwargs={"num_graphs": 2})
    with pytest.raises(InputError, match="not a single graph"):
        load_data(fake)


def test_a_failed_download_says_where_the_files_belong(tmp_path, monkeypatch):
    def download(_):
        raise ConnectionError("no route")

    monkeypatch.setattr(Planetoid, "download", download)
    with pytest.raises(InputError, match="no route") as caught:
        load_data(DatasetSettings(name="pubmed", root=str(tmp_path)))
    assert str(tmp_path / "PubMed" / "raw") in str(caught.value)


@pytest.mark.parametrize("name", ["tolokers", "minesweeper"])
def test_the_heterophilous_sets_are_symmetric_and_scored_by_roc_auc(tmp_path, name):
    save_heterophilous(tmp_path / "data" / name / "raw", name)
    task = task_of(name)
    assert (task.metric, task.graph.num_edges) == ("roc_auc", 22 + 12)


@pytest.mark.filterwarnings("ignore:n_quantiles")
@pytest.mark.parametrize(
    ("name", "kind", "outputs"),
    [("city-roads-M", "regression", 1), ("tolokers-2", "classification", 2)],
)
def test_graphland_trains_despite_its_missing_values(tmp_path, name, kind, outputs):
    folder = tmp_path / "data" / name / "raw" / name
    folder.mkdir(parents=True)
    columns = {"numerical": ["n", "f"], "fraction": ["f"], "categorical": ["c"]}
    info = {f"{key}_features_names": names for key, names in columns.items()}
    (folder / "info.yaml").write_text(yaml.dump(info | {"task": kind, "target_name": "t"}))
    holed = np.where(np.arange(12) == 3, np.nan, np.arange(12))
    pd.DataFrame({"n": holed, "f": holed / 12, "c": PART_OF_NODE}).to_csv(folder / "features.csv")
    pd.DataFrame({"t": holed % 2}).to_csv(folder / "targets.csv")
    masks = {part: i == PART_OF_NODE for i, part in enumerate(["train", "val", "test"])}
    pd.DataFrame(masks).to_csv(folder / "split_masks_RL.csv")
    pd.DataFrame(PATH_EDGES).to_csv(folder / "edgelist.csv", index=False)

    task = task_of(name)
    assert (task.kind, task.num_outputs, task.features.shape) == (kind, outputs, (12, 5))
    assert task.nodes["train"].tolist() == [0, 6, 9]
    assert all(task.labels[ids].isfinite().all() for ids in task.nodes.values())


def save_arxiv(folder):
    tables = {
        "raw/edge": PATH_EDGES,
        "raw/num-node-list": [12],
        "raw/num-edge-list": [11],
        "raw/node-feat": np.eye(12),
        "raw/node_year": np.arange(12),
        "raw/node-label": np.arange(12) % 4,
        "split/time/train": [0, 1, 2],
        "split/time/valid": [5],
        "split/time/test": [7, 11],
    }
    save_ogb_tables(folder, tables)


def save_ogb_tables(folder, tables):
    for name, rows in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv.gz", header=False, index=False)


@needs("ogb")
@pytest.mark.parametrize("has_release_file", [True, False])
def test_ogb_loads_with_its_split_and_asks_nothing(tmp_path, capsys, caplog, has_release_file):
    save_arxiv(tmp_path / "data" / "ogbn_arxiv")
    if has_release_file:
        (tmp_path / "data" / "ogbn_arxiv" / "RELEASE_v1.txt").touch()
    for _ in ("raw files", "OGB's cache"):
        task = task_of("ogbn-arxiv")
        assert [ids.tolist() for ids in task.nodes.values()] == [[0, 1, 2], [5], [7, 11]]
        assert (task.labels.tolist(), task.graph.num_edges) == ([0, 1, 2, 3] * 3, 22 + 12)
    assert sys.modules["ogb.version"].check_outdated is None
    assert Data in torch.serialization.get_safe_globals()
    assert capsys.readouterr().out == ""
    assert ("no RELEASE file" in caplog.text) != has_release_file


@needs("ogb")
def test_ogb_does_not_delete_an_incomplete_folder(tmp_path):
    raw = tmp_path / "data" / "ogbn_arxiv" / "raw"
    save_arxiv(raw.parent)
    (raw / "node-feat.csv.gz").unlink()
    with pytest.raises(InputError, match="is incomplete"):
        load_data(DatasetSettings(name="arxiv", source="ogbn"))
    assert (raw / "edge.csv.gz").exists()


@needs("ogb")
def test_ogbs_links_keep_their_split_and_no_held_out_pair_carries_messages(tmp_path, caplog):
    folder = tmp_path / "data" / "ogbl_ddi"
    sizes = {"raw/num-node-list": [12], "raw/num-edge-list": [11]}
    save_ogb_tables(folder, {"raw/edge": PATH_EDGES, **sizes})
    (folder / "split/target").mkdir(parents=True)
    parts = {"train": PATH_EDGES, "valid": [[0, 5]], "test": [[1, 0], [2, 9]]}
    for part, edges in parts.items():
        content = {"edge": np.array(edges), "edge_neg": np.array([[3, 7], [4, 8], [5, 9]])}
        torch.save(content, folder / f"split/target/{part}.pt")

    settings = DatasetSettings(name="ogbl-ddi", task="link_prediction", self_loops=False)
    task = prepare_link_task(load_data(settings), settings, torch.device("cpu"))
    assert (task.metric, task.links["test"].T.tolist()) == ("hits_at_20", parts["test"])
    assert task.non_links["val"].T.tolist() == [[3, 7], [4, 8], [5, 9]]
    assert (task.graph.num_edges, int(task.edge_tensors["edge_index"].min())) == (20, 1)
    assert "2 training edge(s) join a held-out pair" in caplog.text
    with pytest.raises(InputError, match=r"needs dataset\.task: link_prediction"):
        load_data(DatasetSettings(name="ogbl-ddi"))


@needs("ogb")
def test_ogbs_molecules_train_one_hot_or_as_codes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(experiment, "plot_curves", lambda *_: None)
    tables = {
        "raw/edge": [[0, 1], [1, 2]] * 8,
        "raw/num-node-list": [3] * 8,
        "raw/num-edge-list": [2] * 8,
        "raw/node-feat": np.arange(48).reshape(24, 2) % 3,
        "raw/edge-feat": np.arange(16) % 2,
        "raw/graph-label": np.arange(8) % 2,
        "split/scaffold/train": [0, 1, 2, 3],
        "split/scaffold/valid": [4, 5],
        "split/scaffold/test": [6, 7],
    }
    save_ogb_tables(tmp_path / "data" / "ogbg_molhiv", tables)
    keys = {"name": "ogbg-molhiv", "task": "graph_classification"}
    settings = DatasetSettings(**keys)
    task = prepare_graph_task(load_data(settings), settings, torch.device("cpu"))
    batch = task.batch(task.nodes["test"])
    assert (task.metric, task.nodes["test"].tolist()) == ("roc_auc", [6, 7])
    assert batch.x[0].tolist() == [1, 0, 0, 0, 1, 0]
    assert batch.edge_attr[:7].tolist() == [[1, 0]] * 2 + [[0, 1]] * 2 + [[0, 0]] * 3

    flags = ["--dataset", write_yaml("hiv.yaml", dataset=keys), "--set", "epochs=1"]
    assert "test_roc_auc" in train(*flags, "--model", "torch_geometric.nn:GAT", out="one_hot")
    flags.append("encode_features=false")
    assert "test_roc_auc" in train(*flags, *own("Molecules"), out="codes")
    assert main([*flags, "feature_dropout=0.5", *own("Molecules")]) == 2
    assert "dataset.feature_dropout needs floats" in capsys.readouterr().err


def test_a_pyg_loader_with_a_split_argument_is_asked_for_each_part(monkeypatch):
    def loader(root, split="train"):
        count = {"train": 3, "val": 1, "test": 2}[split]
        return [Data(torch.ones(2, 1), torch.tensor([[0], [1]]), y=torch.tensor([count]))] * count

    monkeypatch.setattr("torch_geometric.datasets.ZINC", loader)
    graphs = load_data(DatasetSettings(name="zinc", task="graph_regression")).graphs
    labels = [
        graphs.y[graphs[f"{part}_mask"]].flatten().tolist() for part in ("train", "val", "test")
    ]
    assert labels == [[3, 3, 3], [1], [2, 2]]


@needs("dgl")
def test_a_dgl_graph_or_block_becomes_a_graph_with_its_edges_in_order():
    dgl, ends = import_dgl(), ([3, 0, 3, 1], [0, 1, 0, 1])
    whole = dgl.graph(ends, num_nodes=5)
    block = dgl.create_block(ends, num_src_nodes=6, num_dst_nodes=2)
    typed = dgl.heterograph({("a", "to", "b"): ends, ("b", "to", "a"): ([0], [0])})
    cases = (whole, 5, 5), (whole.int().formats("csc"), 5, 5), (block, 6, 2)
    for source, *sizes in (*cases, (typed["a", "to", "b"], 4, 2)):
        graph = Graph.from_dgl(source)
        assert [graph.num_src, graph.num_dst] == sizes
        assert tuple(end.tolist() for end in graph.endpoints()) == ends
    with pytest.raises(ValueError, match="has 2 edge types"):
        Graph.from_dgl(typed)
    with pytest.raises(TypeError, match="must be a DGLGraph"):
        Graph.from_dgl(ends)


@needs("dgl")
def test_dgl_gives_the_graph_that_pyg_gives(tmp_path):
    # DGL names the folder after a hash of the address that it would download from.
    with pytest.MonkeyPatch.context() as unloaded:
        unloaded.setattr(import_dgl().data.DGLDataset, "_load", lambda _: None)
        folder = import_dgl().data.TolokersDataset(raw_dir="data").raw_path
    save_heterophilous(tmp_path / folder, "tolokers")
    save_heterophilous(tmp_path / "data" / "tolokers" / "raw", "tolokers")
    ours, pyg = (load_data(DatasetSettings(name="tolokers", source=s)) for s in ("dgl", "pyg"))
    assert sorted(ours.edge_index.t().tolist()) == sorted(pyg.edge_index.t().tolist())
    for key in ("x", "y", "train_mask", "val_mask", "test_mask"):
        assert torch.equal(ours[key], pyg[key])
    assert num_splits(ours) == 2
    assert load_data(DatasetSettings(name="KarateClubDataset", source="dgl")).num_edges == 156
    with pytest.raises(InputError, match="did you mean 'cora'"):
        load_data(DatasetSettings(name="corra", source="dgl"))


@pytest.mark.parametrize(("package", "source"), [("ogb", "ogbn"), ("dgl", "dgl")])
def test_a_missing_library_says_how_to_install_it(monkeypatch, package, source):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"is not installed; run: pip install {package}$"):
        load_data(DatasetSettings(name="ogbn-arxiv", source=source))


@needs("ogb")
@needs("dgl")
@pytest.mark.slow
def test_importing_dgl_does_not_start_ogbs_version_check():
    done = run_python("""
        import socket, sys
        del socket.getaddrinfo  # should the check start, it gets nowhere
        from edgefuse.library_imports import import_dgl
        import_dgl()
        print(sys.modules["ogb.version"].check_outdated)
    """)
    assert done.stdout == "None\n"
