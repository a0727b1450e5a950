"""Tables of many graphs, with a column that says which graph each row is of."""

from pathlib import Path

import pytest

from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.sources import load_data

TABLES = {
    "path": "graph_id,source,target,weight\nb,1,2,0.5\na,1,2,1.5\nb,3,1,2.5\n",
    "features": "graph_id,id,charge\nb,2,0.2\na,1,1.1\nb,1,0.1\nc,7,2.7\na,2,1.2\nb,3,0.3\n",
    "labels": "graph_id,label,split\nb,toxic,test\na,inert,train\n",
}


def read(keys=None, **changed):
    files = {key: text for key, text in (TABLES | changed).items() if text is not None}
    for key, text in files.items():
        Path(f"{key}.csv").write_text(text)
    paths = {key: f"{key}.csv" for key in files}
    settings = {"task": "graph_classification", "undirected": False, **paths, **(keys or {})}
    return load_data(DatasetSettings(**settings))


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


GLOBAL_IDS = {
    "path": "from,to,weight\nb1,b2,0.5\na1,a2,1.5\nb3,b1,2.5\n",
    "features": "Molecule ID;node;charge\r\nb;b2;0,2\r\na;a1;1,1\r\nb;b1;0,1\r\n"
    "c;c7;2,7\r\na;a2;1,2\r\nb;b3;0,3\r\n",
    "labels": "id,label,split\nb,toxic,test\na,inert,train\n",
}
OTHER_NAME = {key: text.replace("graph_id", "compound") for key, text in TABLES.items()}


@pytest.mark.parametrize(
    ("keys", "tables"), [({}, {}), ({}, GLOBAL_IDS), ({"graph_column": "compound"}, OTHER_NAME)]
)
def test_rows_in_any_order_make_graphs_with_their_own_nodes(keys, tables):
    data = read(keys, **tables)
    assert data.batch.tolist() == [0, 0, 1, 1, 1, 2]
    assert data.x.flatten().tolist() == pytest.approx([1.1, 1.2, 0.1, 0.2, 0.3, 2.7])
    assert data.edge_index.T.tolist() == [[2, 3], [0, 1], [4, 2]]
    assert data.edge_weight.tolist() == [0.5, 1.5, 2.5]
    graphs = data.graphs
    assert (graphs.node_ids, graphs.y.tolist()) == (["a", "b", "c"], [0, 1, -1])
    assert graphs.test_mask.tolist() == [False, True, False]


def test_with_no_node_table_the_edges_give_the_nodes():
    data = read(features=None)
    assert (data.batch.tolist(), data.x) == ([0, 0, 1, 1, 1], None)


def test_a_copy_of_the_label_among_the_nodes_is_no_feature():
    features = "graph_id,id,q,active\na,1,5,0\na,2,6,0\nb,1,7,1\nb,2,8,1\nb,3,9,1\n"
    data = read(features=features, labels="graph_id,active\na,0\nb,1\n")
    assert data.feature_names == ["q"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"path": "graph_id,source,target\na,1,3\n"}, "line 2: features.csv has no node '3'"),
        ({"path": "source,target\n1,2\n"}, "the edges need a graph column too"),
        (GLOBAL_IDS | {"path": "from,to\na1,b1\n"}, "no node 'b1' in this edge's graph"),
        ({"features": TABLES["features"] + "a,1,9\n"}, "line 8: node '1' has a second row"),
        ({"labels": "graph_id,label\na,x\na,y\n"}, "line 3: graph 'a' has a second row"),
        ({"labels": "graph_id,label\na,x\nz,y\n"}, "line 3: graph 'z' has no nodes"),
        ({"labels": "graph_id,label\na,toxic\nb,Toxic\n"}, "is nearly the same as 'toxic'"),
        ({"path": "graph,u,v\ng1,1,2\ng1,2,3\nG1,3,4\n", "features": None}, "'G1' occurs once"),
        (OTHER_NAME, "set graph_column"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(tables, message):
    with pytest.raises(InputError, match=message):
        read(**tables)
