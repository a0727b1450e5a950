import math
from pathlib import Path

import numpy as np
import pytest
import torch

from edgefuse.data import read_graph

TRIANGLE = "0,1\n1,2\n2,0\n"


@pytest.mark.parametrize(
    "table",
    [
        "id,age,member,label\n2,30.5,true,0\n0,10,False,1\n1,20,TRUE,\n",
        "\ufeffnode;age;member;Class\r\n2;30,5;1;0\r\n0;10;0;1\r\n1;20;1;\r\n;;;\r\n",
        "age,label,member,node_id\n30.5,0.0,1,2.0\n10,1.0,0,0.0\n20,NaN,1,1.0\n",
        ",id,age,member,y\n0,2,30.5,1,0\n1,0,10,0,1\n2,1,20,1,NA\n",
        ",0,1,target\n2,30.5,1,0\n0,10,0,1\n1,20,1,\n",
    ],
)
def test_rows_are_joined_by_id(write, table):
    data = read_graph(write(TRIANGLE), features=write(table, "nodes.csv"))
    assert data.x.tolist() == [[10, 0], [20, 1], [30.5, 1]]
    assert data.y.tolist() == [1, -1, 0]


def test_names_are_numbered_across_all_files(write):
    data = read_graph(
        write("from,to\nNA,bob\n"),
        features=write("who,a,b,topic\nbob,1,2,9\nann,3,4,9\nNA,5,6,9\n", "x.csv"),
        labels=write("who,topic,fold\nann,sport,train\nbob,art,Valid\n", "y.csv"),
        label_column="topic",
        split_column="fold",
    )
    assert (data.node_ids, data.edge_index.tolist()) == (["NA", "ann", "bob"], [[0], [2]])
    # The labels' copy in the other table did not become a feature.
    assert (data.feature_names, data.x.tolist()) == (["a", "b"], [[5, 6], [3, 4], [1, 2]])
    assert (data.class_names, data.y.tolist()) == (["art", "sport"], [-1, 1, 0])
    assert data.train_mask.tolist() == [False, True, False]
    assert data.val_mask.tolist() == [False, False, True]


def test_a_table_with_no_header_loses_no_row(write):
    nodes = write("35\t0\t1\tTheory\n40\t1\t0\tRules\n", "nodes.content")
    data = read_graph(write("40 35\n"), features=nodes, label_column=3, relabel=True)
    assert (data.x.tolist(), data.y.tolist()) == ([[0, 1], [1, 0]], [1, 0])
    data = read_graph(write("ann,bob\n"), labels=write("bob,cat\nann,dog\n", "y.csv"))
    assert data.y.tolist() == [1, 0]


def test_a_gap_in_integer_ids_is_a_node_with_nothing(write):
    data = read_graph(write("1,2\n"), features=write("id,f,label\n1,5,0\n2,6,1\n3,7,0\n", "x.csv"))
    assert (data.x.flatten().tolist(), data.y.tolist()) == ([0, 5, 6, 7], [-1, 0, 1, 0])


def test_each_column_takes_its_role(write):
    table = "id,age,city,a,b,train_mask\n0,1,Rome,1,0,1\n1,,Oslo,0,,0\n2,3,,1,1,1\n"
    data = read_graph(write(TRIANGLE), features=write(table, "n.csv"), label_column=["a", "b"])
    assert repr(data.x.tolist()) == repr([[1.0, 1.0], [math.nan, 0.0], [3.0, math.nan]])
    assert (data.feature_names, data.categories) == (["age", "city"], {"city": ["Oslo", "Rome"]})
    assert repr(data.y.tolist()) == repr([[1.0, 0.0], [0.0, math.nan], [1.0, 1.0]])
    assert (data.label_names, data.train_mask.tolist()) == (["a", "b"], [True, False, True])
    roles = ["source", "target", "id", "feature", "category", "label", "label", "split"]
    assert list(data.column_roles.values()) == roles
    assert data.column_roles["n.csv: city"] == "category"


@pytest.mark.parametrize("table", ["id,f\n0,1\n1,2\n2,3\n", "id,f,churn\n0,1,\n1,2,\n2,3,\n"])
def test_data_to_predict_on_needs_no_labels(write, table):
    options = {"label_column": "churn", "require_labels": False}
    data = read_graph(write(TRIANGLE), features=write(table, "n.csv"), **options)
    assert (data.feature_names, data.y) == (["f"], None)


def test_x_and_y_are_coordinates(write):
    data = read_graph(write("0,1\n"), features=write("id,x,y\n0,1,2\n1,3,4\n", "x.csv"))
    assert (data.x.tolist(), data.y) == ([[1, 2], [3, 4]], None)


@pytest.mark.parametrize(
    ("cells", "task", "y", "classes"),
    [
        (["True", "False", ""], "auto", [1, 0, -1], None),
        (["0.5", "2", ""], "auto", [0.5, 2.0, math.nan], None),
        (["-3", "900", ""], "regression", [-3.0, 900.0, math.nan], None),
        (["-1", "1", "1"], "classification", [0, 1, 1], ["-1", "1"]),
        (["2020", "1999", ""], "classification", [1, 0, -1], ["1999", "2020"]),
        (["a", "A", "1"], "classification", [2, 1, 0], ["1", "A", "a"]),
    ],
)
def test_labels_are_classes_or_targets(write, cells, task, y, classes):
    labels = write("id,it\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells)), "y.csv")
    data = read_graph(write(TRIANGLE), labels=labels, task=task)
    assert (repr(data.y.tolist()), data.get("class_names")) == (repr(y), classes)


def test_json_lists_each_nodes_feature_ids(write):
    features = write('{"2": [3, 3], "0": [0, 1], "1": []}', "x.json")
    data = read_graph(write(TRIANGLE), features=features)
    assert data.x.tolist() == [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("role", "table", "options", "message"),
    [
        (
            "features",
            "id,f\n0,1\n1,2\n",
            {},
            "no features for 1 of the edges' 3 nodes, such as '2'",
        ),
        ("features", "id,f\n0,1\n1,2\n2,3\n1,4\n", {}, "line 5: node '1' has a second row"),
        ("features", "id,f\n0,1\n1,l\n2,3\n", {}, "line 3: 'l' in column 'f' is not a"),
        (
            "features",
            "id,f\n0,1\n1,2\n2,3\nTotal,6\n",
            {},
            "line 5: 'Total' looks like a row of totals",
        ),
        ("features", "id,f,y\n0,1,1\n", {"feature_columns": ["f", "y"]}, "'y' holds the labels"),
        ("labels", "id,a,b\n0,1,1\n", {}, "set label_column to the column with the labels: a, b"),
        ("labels", "id,a,b\n0,1,1\n", {"label_column": "c"}, "no column is named 'c'"),
        ("labels", "key,y\n70,1\n80,0\n", {}, "only 0 of its 2 ids are in edges; if the"),
        ("labels", "key,n,y\n70,0,1\n80,1,0\n", {}, "'key' and 'n' could both hold the node ids"),
        ("labels", "id,y\n0,-1\n1,1\n", {}, "line 2: label '-1' is negative"),
        ("labels", "id,y\n0,1\n1,l\n2,0\n", {}, "line 3: 'l' in column 'y' is not a number"),
        (
            "labels",
            "id,y\n0,cat\n1,Cat\n",
            {},
            "line 3: 'Cat' in column 'y' is nearly the same as 'cat'",
        ),
        ("labels", "id,y,s\n0,1,dev\n", {"split_column": "s"}, "line 2: the split 'dev' is not"),
    ],
)
def test_a_bad_table_is_named(write, refusal, role, table, options, message):
    found = refusal(write(TRIANGLE), **{role: write(table, "nodes.csv")}, **options)
    assert found.startswith("nodes.csv: ")
    assert message in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"0": [1', "invalid JSON"),
        ("[[1], [2]]", "expected {"),
        ('{"0": [0.5], "1": []}', "node '0': expected a list of feature ids"),
        ('{"0": [0, 1, 1], "1": [1, 0, 0], "2": [0, 0, 1]}', "set json_lists: values or ids"),
        ('{"0": [1], "1": [], "2": [], "0": [2]}', "entry 4: node '0' has a second row"),
        ('{"0": [99999999999]}', "past the limit"),
        ('{"0": [500000000], "1": [], "2": []}', "make 500,000,001 columns, and only 1 are used"),
        ('{"0": [1e99], "1": [1], "2": [1]}', "not a finite number"),
    ],
)
def test_bad_json_is_named(write, refusal, text, message):
    assert message in refusal(write(TRIANGLE), features=write(text, "x.json"))


def test_huge_gaps_are_not_filled_with_features(write, refusal):
    nodes = write("id,f\n0,1\n1,1\n2,1\n2000000000,1\n", "x.csv")
    assert "set relabel: true" in refusal(write(TRIANGLE), features=nodes, relabel=False)


def test_a_column_option_needs_its_table(write, refusal):
    assert "need a table" in refusal(write(TRIANGLE), label_column="y")


@pytest.mark.parametrize("labels", [None, "id,label,Split\n0,1,train\n1,0,Valid\n2,1,test\n"])
def test_a_column_named_split_is_the_split(write, labels):
    nodes = write("id,f,split,label\n2,7,test,1\n0,5,train,1\n1,6,val,0\n", "nodes.csv")
    data = read_graph(write(TRIANGLE), features=nodes, labels=labels and write(labels, "y.csv"))
    assert data.feature_names == ["f"]
    masks = [data.train_mask, data.val_mask, data.test_mask]
    assert [mask.nonzero().item() for mask in masks] == [0, 1, 2]


def test_numbers_named_split_are_a_feature(write):
    data = read_graph(write(TRIANGLE), features=write("id,split\n0,2\n1,3\n2,4\n", "nodes.csv"))
    assert (data.feature_names, "train_mask" in data) == (["split"], False)


def test_a_misspelt_first_split_is_named(write, refusal):
    labels = write("id,label,split\n0,1,trian\n1,0,val\n2,1,test\n", "y.csv")
    assert "line 2: the split 'trian' is not" in refusal(write(TRIANGLE), labels=labels)


def test_a_row_of_totals_is_not_a_node(write, refusal):
    nodes = write("id,f\nann,1\nbo,2\nTotal,3\n", "nodes.csv")
    message = refusal(write("from,to\nann,bo\n"), features=nodes)
    assert message == "nodes.csv: line 4: 'Total' looks like a row of totals; remove it"
    assert read_graph(write("from,to\nann,bo\nbo,Total\n"), features=nodes).num_nodes == 3


@pytest.mark.parametrize("dtype", ["<f4", ">f2", "i8"])
def test_an_array_of_features_is_mapped_and_never_written(write, tmp_path, dtype):
    np.save(file := tmp_path / "x.npy", np.arange(8).reshape(4, 2).astype(dtype))
    data = read_graph(write(TRIANGLE), features=file, labels=write("id,y\n3,1\n0,0\n", "y.csv"))
    assert (data.x.dtype, data.x[3].tolist()) == (torch.float32, [6, 7])
    assert (data.num_nodes, data.y.tolist()) == (4, [0, -1, -1, 1])
    assert (str(file) in Path("/proc/self/maps").read_text()) == (dtype == "<f4")
    data.x.zero_()
    assert np.load(file).sum() == 28


@pytest.mark.parametrize(
    ("array", "edges", "options", "message"),
    [
        (np.ones(3), TRIANGLE, {}, "x.npy: must be 2-D numbers, got float64 [3]"),
        (np.ones((3, 1), object), TRIANGLE, {}, "x.npy: is not a whole .npy array of numbers"),
        (np.ones((2, 1)), TRIANGLE, {}, "x.npy: has 2 rows for 3 nodes"),
        (np.ones((2, 1)), "source,target\nb,a\n", {}, "the graph's ids are others"),
        (np.ones((2, 1)), "5,9\n", {"relabel": True}, "x.npy: has a row for each integer id"),
    ],
)
def test_an_array_must_fit_the_graph(write, tmp_path, refusal, array, edges, options, message):
    np.save(tmp_path / "x.npy", array)
    assert message in refusal(write(edges), features=tmp_path / "x.npy", **options)


def test_an_array_that_is_cut_short_or_absent_is_refused(write, tmp_path, refusal):
    assert refusal(write(TRIANGLE), features=tmp_path / "x.npy").startswith("x.npy: ")
    np.save(file := tmp_path / "x.npy", np.ones((3, 9)))
    for length in (150, 20, 0):
        file.write_bytes(file.read_bytes()[:length])
        assert "x.npy: is not a whole" in refusal(write(TRIANGLE), features=file)
