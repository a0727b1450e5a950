import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from support.training import error_line, write_yaml
from support.tuning import found

from edgefuse.backends.fused import plans
from edgefuse.harness.bench.graphs import GraphSource
from edgefuse.harness.cli.autotune import main
from edgefuse.harness.config.autotune import load_optuna_config
from edgefuse.harness.config.dataset import GRAPH_SETTINGS
from edgefuse.harness.config.model import CONV_TYPES
from edgefuse.harness.models.convs import CONVS, ConvSpec
from edgefuse.resources import resource_dir
from edgefuse.tuning.space import build_space

SMALL = ["--num-nodes", "200", "--avg-degree", "4", "--in-ch", "8", "--device", "cpu"]
SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture(autouse=True)
def _own_folders(empty_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("edgefuse.harness.tuning.command.plot_search", lambda *_: None)


def autotune(*flags):
    assert main([*flags, "--json-out", "out.json"]) == 0
    return json.loads(Path("out.json").read_text())


def optuna_file(text):
    Path("space.yaml").write_text(text)
    return ["--optuna-config", "space.yaml"]


def small_graph():
    source = GraphSource.random("random", 200, 4)
    return source.prepare(source.topology(), torch.device("cpu"))


@pytest.mark.slow
def test_tpe_on_a_data_set_with_turbo_gnns_flags(clock, capsys):
    clock.milliseconds = lambda lanes, **_: 1 / lanes
    space = optuna_file("""
parameters:
  lanes: {type: int, low: 2, high: 12, log: true}
  fault: {type: categorical, choices: [none, output]}
dataset_related_parameters:
  huge_degree_threshold_quantile: {type: float, low: 0.9, high: 0.99, step: 0.01}
  graph_reordering: {type: categorical, choices: [none, rcm]}
""")
    flags = ["--conv_type", "gcn", "--backend", "knobs", "--dataset", "xor", "--in-ch", "4", *space]
    first = autotune(*flags, "--n-trials", "6", "--amp", "none")
    result = autotune(*flags, "--n_trials", "14")
    assert result["trials"][:6] == first["trials"]
    assert len(result["trials"]) == 14
    for trial in result["trials"]:
        config = trial["config"]
        assert config["lanes"] in (2, 4, 8)
        assert config["huge_degree_threshold_quantile"] in [n / 100 for n in range(90, 100)]
        assert trial["ms_per_iter"] == (1 / config["lanes"] if config["fault"] == "none" else None)
    assert result["best_config"].items() >= {"lanes": 8, "fault": "none"}.items()
    assert (result["best_ms_per_iter"], result["speedup"]) == (1 / 8, 2)
    assert result["stored_in"] is None
    out = capsys.readouterr().out
    assert "Best of 14 trials, 6 from earlier runs" in out
    assert "edgefuse.use_backend('knobs', lanes=8, fault='none')" in out
    assert imread("out.png").std() > 0.05
    assert json.loads(Path("out.1.json").read_text()) == first
    assert Path("out.1.png").is_file()


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize("inline", [True, False])
def test_a_full_grid_with_turbo_gnns_flags(inline, clock):
    clock.milliseconds = lambda lanes, unroll, **_: 1 / lanes - unroll / 100
    Path("grid.yaml").write_text(text := "{lanes: [1, '2', 8, 8], unroll: [0, 1]}")
    flags = [
        "--layer",
        "gcn",
        "--backend",
        "knobs",
        "--out-ch",
        "4",
        "--iters",
        "2",
        "--warmup",
        "0",
    ]
    result = autotune(*SMALL, *flags, "--param-space", text if inline else "grid.yaml")
    tried = [tuple(trial["config"].values()) for trial in result["trials"]]
    assert tried == [(lanes, unroll) for lanes in (1, 2, 8) for unroll in (False, True)]
    assert json.dumps(result["best_config"]) == '{"lanes": 8, "unroll": true}'
    assert result["width"] == 4


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize("conv_type", CONV_TYPES)
def test_the_layer_that_was_named_finds_the_winner(conv_type, clock, monkeypatch):
    clock.favour(c64=0.5)
    flags = ["--layer", conv_type, "--heads", "2", "--param-space", "chunk_size: 64"]
    assert autotune(*SMALL, *flags, "--study", "one.db")["auto_config"] == {"chunk_size": 64}

    answers, look_up = [], plans.stored_settings
    monkeypatch.setattr(
        plans, "stored_settings", lambda *a: answers.append(look_up(*a)) or answers[-1]
    )
    CONVS[conv_type](ConvSpec(8, heads=2))(small_graph(), torch.randn(200, 8))
    assert {"chunk_size": 64} in answers


@pytest.mark.usefixtures("no_plot")
def test_a_setting_that_wins_only_with_a_graph_setting_is_not_stored(clock, monkeypatch):
    def milliseconds(self, point, **_):
        is_alone = "graph_reordering" not in point
        return {32: 1.0 if is_alone else 0.5, 64: 0.5}.get(point.get("chunk_size"), 1.0)

    monkeypatch.setattr("edgefuse.tuning.problem.Problem.milliseconds", milliseconds)
    result = autotune(*SMALL, "--param-space", "{chunk_size: 32, graph_reordering: rcm}")
    assert (result["is_faster"], found(small_graph())) == (True, {})
    autotune(*SMALL, "--param-space", "{chunk_size: 64, graph_reordering: rcm}")
    assert found(small_graph()) == {"chunk_size": 64}


@pytest.mark.usefixtures("no_plot")
def test_a_change_in_the_data_sets_own_graph_settings_is_another_study():
    studies = set()
    for quantile in (0.5, 0.9):
        own = {"huge_degree_threshold_quantile": quantile}
        write_yaml("data.yaml", dataset={"name": "xor"}, kernel_related_kwargs=own)
        flags = ["--dataset", "data.yaml", "--in-ch", "2", "--param-space", "chunk_size: 64"]
        studies.add(autotune(*flags)["study"])
    assert len(studies) == 2


@pytest.mark.parametrize(("script", "trials"), [("autotune.py", 50), ("kernel_tune.py", 7)])
@pytest.mark.slow
def test_each_script_has_its_own_kind_of_search(script, trials, monkeypatch, capsys):
    monkeypatch.setattr("edgefuse.tuning.search.DEFAULT_TRIALS", 7)
    monkeypatch.setattr(sys, "argv", [script, *SMALL, "--backend", "knobs"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    assert f"Best of {trials} trials" in capsys.readouterr().out
    assert Path("runs/autotune/knobs-gcn.png").is_file()


def test_no_right_trial_is_a_failure_and_writes_no_result(capsys):
    flags = ["--backend", "knobs", "--param-space", "fault: nan", "--json-out", "out.json"]
    assert main([*SMALL, *flags]) == 1
    assert "fault=nan: wrong result" in error_line(capsys)
    assert not Path("out.json").exists()


def test_the_shipped_files_fit_their_backends():
    for file in resource_dir("configs").glob("optuna/*.yaml"):
        for backend in ["cusparse"] if "cusparse" in file.name else ["cpu", "cuda"]:
            assert build_space(backend, load_optuna_config(file.stem)[0], GRAPH_SETTINGS).size > 1


def test_turbo_gnns_block_sizes_are_accepted():
    sizes = [2**power for power in range(11)]
    assert build_space("cusparse", {"block_dim": sizes}, GRAPH_SETTINGS).size == 11


QUANTILE = "huge_degree_threshold_quantile"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("tile: {type: int, low: 1, high: 2}", "backend 'knobs' has no setting 'tile'"),
        ("lanes: {type: categorical, choices: [3]}", "lanes: 'knobs' takes 4, 1, 2, 8, 16, not 3"),
        ("lanes: {type: categorical, choices: [[1]]}", "a list of one or more"),
        ("lanes: {type: categorical, choices: []}", "parameters.lanes.choices"),
        ("lanes: {type: categorical}", "choices: the type 'categorical' needs this key"),
        ("lanes: {type: categorical, choices: [1], low: 0}", "low: is not for the type"),
        ("lanes: {type: int, low: 5, high: 7}", "none of them is in 5 to 7"),
        ("lanes: {type: int, low: 1}", "high: the type 'int' needs this key"),
        ("lanes: {type: int, low: 4, high: 1}", "4 is above high"),
        ("lanes: {type: int, low: 1.5, high: 4}", "low: should be a whole number"),
        ("lanes: {type: int, low: 0, high: 4, log: true}", "needs a low above 0"),
        ("lanes: {type: int, low: 1, high: 4, log: true, step: 2}", "cannot go with a step"),
        ("lanes: {type: int, low: 1, high: 4, step: 0}", "parameters.lanes.step"),
        ("lanes: {type: int, low: 1, hihg: 4}", "did you mean 'high'"),
        ("lanes: {type: integer, low: 1, high: 4}", "did you mean 'int'"),
        ("lanes: [1, 2]", "parameters.lanes: expected 'key: value' lines"),
        (f"{QUANTILE}: {{type: float, low: 0.5, high: 2}}", "must be from 0 to 1"),
        (f"{QUANTILE}: {{type: float, low: -1, high: 1}}", "-1 cannot be the end of a range"),
        ("graph_reordering: {type: categorical, choices: [rmc]}", "did you mean 'rcm'"),
        ("", "names no setting"),
    ],
)
def test_a_mistake_in_the_optuna_file_is_one_line(entry, message, capsys, clock):
    assert main([*SMALL, "--backend", "knobs", *optuna_file(f"parameters:\n  {entry}\n")]) == 2
    line = error_line(capsys)
    assert "space.yaml: " in line
    assert message in line
    assert not clock.calls


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--param-space", "{tile: [1]}"], "--param-space: backend 'cpu' has no setting 'tile'"),
        (["--param-space", "{chunk_size: [32"], "--param-space, line 1: invalid YAML"),
        (["--param-space", "grid.yaml"], "grid.yaml: no such file"),
        (["--param-space", "a: 1", "--optuna-config", "b"], "not allowed with"),
        (["--search", "grid", "--n-trials", "3"], "--n-trials is for TPE"),
        (["--search", "grid", "--optuna-config", "example_graph_layout"], "not a range"),
        (["--backend", "torch_native"], "has no settings to tune"),
        (["--backend", "cuda_test", "--mode", "train"], "has no backward pass"),
        (["--layer", "gt", "--heads", "3"], "not a multiple of 3 heads"),
        (["--json-out", "same.png"], "must be different files"),
        (["--plot", "plot.txt"], "must end in"),
        (["--dataset", "xor"], "are for a random graph"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line(flags, message, capsys, clock):
    assert main([*SMALL, *flags]) == 2
    assert message in error_line(capsys)
    assert not clock.calls


@pytest.mark.usefixtures("no_plot")
def test_turbo_gnns_own_settings_are_translated_or_named(capsys):
    space = optuna_file("""
        parameters:
          edges_per_block_heavy_nodes: {type: int, low: 60, high: 130}
          warps_per_block: {type: categorical, choices: [1, 2]}
    """)
    trials = autotune(*SMALL, *space)["trials"]
    assert [trial["config"] for trial in trials] == [{"chunk_size": 64}, {"chunk_size": 128}]
    assert "no effect, as turbo-gnn's own: warps_per_block" in capsys.readouterr().err
