import csv
import html
import re
import runpy
import socket
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from edgefuse.backends import registry
from edgefuse.backends.torch_native import TorchNativeBackend
from edgefuse.harness.bench import floor
from edgefuse.harness.bench.compare.datasets import sweep_sources
from edgefuse.harness.bench.compare.plan import plan_trials
from edgefuse.harness.bench.runner import Benchmark
from edgefuse.harness.cli.compare import main
from edgefuse.harness.config.sweep import load_sweep
from edgefuse.resources import resource_dir

QUICK = ["--iters", "1", "--warmup", "0"]
SMALL = "datasets: {random: {num_nodes: 30, avg_degree: 4}}\n"
LISTED_COLUMNS = (
    "conv_type mode graph_mode precision dataset backend num_nodes num_edges avg_node_degree "
    "forward_ms backward_ms forward_memory_mb backward_memory_mb"
)


class Probe(TorchNativeBackend):
    """A backend with a setting, which also goes wrong in each way at a width of its own."""

    name = "probe"
    settings = {"tile": (8, 16, 32)}  # noqa: RUF012

    def __init__(self):
        self.tiles_seen = set()

    def unsupported_reason(self, call):
        return "no <b>half</b>" if call.dtype == torch.float16 else None

    def aggregate(self, graph, messages, reduce):
        self.tiles_seen.add(self.setting("tile"))
        width = messages.x.size(1)
        if width == 5:
            raise torch.OutOfMemoryError
        return super().aggregate(graph, messages, reduce) * (2 if width == 6 else 1)


class Absent(TorchNativeBackend):
    name = "absent"

    def unavailable_reason(self):
        return "not installed"


@pytest.fixture(autouse=True)
def probe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(floor, "_COPY_BYTES", {"cpu": 2**20, "cuda": 2**20})
    monkeypatch.setitem(registry._backends, "probe", Probe())
    monkeypatch.setitem(registry._backends, "absent", Absent())
    return registry._backends["probe"]


def read_rows(path="out.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compare(sweep, flags="", status=0):
    Path("sweep.yaml").write_text(sweep)
    common = [*QUICK, "--conv_params_grid", "sweep.yaml", "--out", "out.csv"]
    assert main([*common, *flags.split()]) == status
    return read_rows()


def save_path_graph(path, num_nodes=6):
    """The directed edges 0 -> 1 -> 2 and so on."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, indptr=[0, *range(num_nodes)], indices=range(num_nodes - 1))


@pytest.mark.slow
def test_the_launcher_runs_the_default_sweep(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gnn-compare", *QUICK])
    launcher = Path(__file__).parents[3] / "scripts" / "kernel_launch_comparison.py"
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(launcher), run_name="__main__")
    rows = read_rows("runs/compare/results.csv")
    ours = "cuda" if torch.cuda.is_available() else "cpu"
    assert {(row["backend"], row["ran"], row["status"]) for row in rows} == {
        (name, name, "ok") for name in (ours, "pyg", "pyg_sparse", "torch_native")
    }
    assert Path("runs/compare/results.html").is_file()


def test_a_sweep_with_every_key(device, probe):
    save_path_graph("graphs/large/path.npz")
    save_path_graph("graphs/small/left_out.npz")
    save_path_graph("graphs/small/short.npz", 4)
    Path("graphs/small/pyg_short.yaml").write_text(
        yaml.safe_dump({"dataset": {"path": str(Path("graphs/small/short.npz").absolute())}})
    )
    rows = compare(
        f"""
        params_grid:
          all: {{feature_dim: [8], heads: [2], tile: [16, 32]}}
          pyg: {{feature_dim: [4]}}
        kernel_related_kwargs:
          all: {{index_dtype: [int64], graph_reordering_partition_size: [-1]}}
          {device}:
            huge_degree_threshold_quantile: [0.9, none]
            forward_huge_degree_threshold_quantile: 0.5
            backward_huge_degree_threshold_quantile: -1
        precisions: [fp32, bf16]
        graph_modes: [directed, undirected, undirected_directed_kernel]
        datasets:
          base_path: graphs
          dirs:
            large: {{all: true}}
            small: {{all: false, choices: [pyg_short]}}
        """,
        f"--conv_type sage --mode layer --backends pyg probe --target_backend {device} "
        f"--device {0 if device == 'cuda' else 'cpu'}",
    )
    assert list(rows[0])[:13] == LISTED_COLUMNS.split()
    assert len(rows) == 2 * 2 * 2 * (2 + 1 + 2)  # the two undirected modes are one case
    keys = ("backend", "feature_dim", "tile", "huge_degree_threshold_quantile")
    assert {tuple(row[key] for key in keys) for row in rows} == {
        (device, "8", "", "0.9"),
        (device, "8", "", "none"),
        ("pyg", "4", "", ""),
        ("probe", "8", "16", ""),
        ("probe", "8", "32", ""),
    }
    assert probe.tiles_seen == {16, 32}
    sizes = {(row["dataset"], row["graph_mode"][:10], row["num_edges"]) for row in rows}
    assert sizes == {  # with a self-loop on each node
        ("path", "directed", "11"),
        ("path", "undirected", "16"),
        ("pyg_short", "directed", "7"),
        ("pyg_short", "undirected", "10"),
    }
    for row in rows:
        assert (row["status"], row["mode"], row["conv_type"]) == ("ok", "layer", "sage")
        assert row["graph_reordering_partition_size"] == "-1"  # a number, so with no apostrophe
        assert 0 < float(row["forward_memory_mb"]) <= float(row["backward_memory_mb"])
        assert min(float(row[f"{name}_ms"]) for name in ("forward", "backward")) > 0


def test_reordering_reaches_the_graph_and_flags_win(monkeypatch):
    seen = []
    measure = Benchmark.measure

    def note_edges(self, *args, **kwargs):
        seen.append(self.graph.endpoints()[0].tolist())
        return measure(self, *args, **kwargs)

    monkeypatch.setattr(Benchmark, "measure", note_edges)
    sweep = "kernel_related_kwargs: {graph_reordering: [none, rcm]}\nprecisions: [fp32, bf16]\n"
    flags = "--conv_type gt --backends auto --target_backend auto --amp fp16 --dataset xor"
    rows = compare(sweep + SMALL, flags)
    assert [(row["dataset"], row["precision"]) for row in rows] == [("xor", "fp16")] * 2
    assert seen[0] != seen[1]


def test_the_table_and_the_page_show_the_ratios_of_the_csv(capsys):
    rows = compare("params_grid: {probe: {tile: [8, 16]}}\n" + SMALL, "--backends probe")
    ours, *peer = (float(row["forward_ms"]) + float(row["backward_ms"]) for row in rows)
    out, page = capsys.readouterr().out, Path("out.html").read_text()
    for shown in (
        re.search(r"\(([\d.]+)×\)\*", out),
        re.search(r"probe takes ([\d.]+)× the time", out),
        re.search(r">([\d.]+)×<tspan", page),
    ):
        assert float(shown[1]) == pytest.approx(min(peer) / ours, rel=0.01)
    floor_ms = float(rows[0]["forward_floor_ms"]) + float(rows[0]["backward_floor_ms"])
    shown = re.search(r"<b>([\d.,]+)×</b> the memory floor", page)[1]
    assert float(shown.replace(",", "")) == pytest.approx(ours / floor_ms, rel=0.01)
    assert not re.search(r"<script|<link|src=|url\(|https?:", page)


def test_what_cannot_be_measured_is_labelled_and_the_rest_goes_on(capsys):
    sweep = "params_grid: {feature_dim: [5, 6, 7]}\nprecisions: [fp32, fp16]\n" + SMALL
    rows = compare(sweep, "--backends probe absent", status=1)
    statuses = {}
    for row in rows:
        statuses.setdefault(row["backend"], []).append(row["status"])
        assert bool(row["forward_ms"]) == (row["status"] == "ok") != bool(row["reason"])
    assert statuses.pop("probe") == ["out of memory", "wrong", "ok", *["unsupported"] * 3]
    assert statuses.pop("absent") == ["unavailable"] * 6
    assert list(statuses.values()) == [["ok"] * 6]
    out, page = capsys.readouterr().out, Path("out.html").read_text()
    for label in ("out of memory", "wrong", "unsupported", "unavailable"):
        assert label in out
        assert label in page
    assert "no &lt;b&gt;half" in page


def test_a_backend_with_no_backward_pass_keeps_its_forward_figures(probe, capsys):
    probe.caveats = frozenset({"forward_only"})
    _, row = compare(SMALL, "--backends probe")
    assert (row["status"], row["backward_ms"]) == ("forward only", "")
    out = capsys.readouterr().out
    shown = re.search(r"forward only: ([\d.]+)", out)[1]
    assert float(shown) == pytest.approx(float(row["forward_ms"]), rel=0.01)
    assert "probe takes" not in out
    assert "1 forward only" in Path("out.html").read_text()


def test_heads_that_do_not_divide_the_width_are_unsupported_and_no_error():
    rows = compare(
        "params_grid: {feature_dim: 8, heads: [3, 4]}\n" + SMALL,
        "--conv_type gt gcn --backends pyg",
    )
    cases = {(row["conv_type"], row["heads"], row["status"]) for row in rows}
    assert cases == {("gt", "3", "unsupported"), ("gt", "4", "ok"), ("gcn", "1", "ok")}


def test_a_graph_that_does_not_load_loses_no_other():
    Path("broken.npz").write_text("not an archive")
    save_path_graph("path.npz")
    rows = compare("datasets: {names: [broken.npz, path.npz]}", "--backends pyg", status=1)
    assert [row["status"] for row in rows] == ["failed", "failed", "ok", "ok"]
    assert "broken.npz" in rows[0]["reason"]


def test_a_target_that_cannot_run_leaves_the_peers_figures():
    rows = compare(SMALL, "--target_backend cuda --backends pyg --device cpu")
    assert [row["status"] == "ok" for row in rows] == [False, True]
    assert "ran no case" in Path("out.html").read_text()


def test_finished_rows_are_on_disk_and_ctrl_c_still_writes_the_page(monkeypatch):
    measure, on_disk = Benchmark.measure, []

    def interrupt_third(self, backend, **options):
        on_disk.append(len(read_rows()))
        if backend == "torch_native":
            raise KeyboardInterrupt
        return measure(self, backend, **options)

    monkeypatch.setattr(Benchmark, "measure", interrupt_third)
    assert len(compare(SMALL, "--backends pyg torch_native", status=130)) == 2
    assert on_disk == [0, 1, 2]
    assert "2 of 3 planned" in Path("out.html").read_text()


def test_earlier_results_are_kept(capsys):
    first = compare(SMALL, "--backends pyg")
    page = Path("out.html").read_text()
    assert compare("precisions: fp64", status=2) == first
    compare(SMALL)
    assert (read_rows("out.1.csv"), Path("out.1.html").read_text()) == (first, page)
    assert "out.1.csv" in capsys.readouterr().err


def test_names_stay_text(capsys):
    formulas = ["=SUM(A1)", "+1", "-2", "@x", " =1"]
    others = ['<img onerror="x">', "{{ 7 }}", '[bold]a,"b"', "граф\x1b[2J"]
    for name in formulas + others:
        save_path_graph(f"mine/{name}.npz")
    sweep = "datasets: {base_path: ., dirs: {mine: {all: true}}}"
    rows = compare(sweep, "--backends auto --target_backend auto")
    assert {row["dataset"] for row in rows} == {*(f"'{name}" for name in formulas), *others}
    page = Path("out.html").read_text()
    assert "<img" not in page
    assert all(name in html.unescape(page) for name in formulas + others)
    printed = capsys.readouterr()
    assert "[bold]a" in printed.out
    assert "\x1b[2J" not in printed.out + printed.err


def test_comet_gets_the_figures_and_both_files(monkeypatch):
    for name, value in {
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_START_ONLINE": "false",
        "COMET_AUTO_LOG_ENV_DETAILS": "false",
        "COMET_OFFLINE_DIRECTORY": "comet",
    }.items():
        monkeypatch.setenv(name, value)
    connections = mock.Mock(side_effect=OSError("this test is offline"))
    monkeypatch.setattr(socket, "getaddrinfo", connections)
    pytest.importorskip("comet_ml")
    flags = "--use_comet --comet_workspace lab --comet_experiment_name_prefix night"
    compare(SMALL, f"{flags} --comet_project_name speed --backends pyg")
    (path,) = Path("comet").glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        logged = (archive.read("experiment.json") + archive.read("messages.json")).decode()
    for text in ("speed", "lab", "night_gcn_aggr", "pyg/forward_ms", "out.csv", "out.html"):
        assert f'"{text}"' in logged
    connections.assert_not_called()


@pytest.mark.parametrize(
    "path",
    sorted((resource_dir("configs") / "kernels_measurements").iterdir()),
    ids=lambda p: p.stem,
)
def test_a_shipped_sweep_is_valid_outside_the_checkout(path):
    sweep = load_sweep(f"configs/kernels_measurements/{path.name}")
    assert plan_trials(sweep, ["gt"], ["cuda", "pyg"])
    assert len(sweep_sources(sweep)) >= 3


@pytest.mark.parametrize(
    ("sweep", "flags", "message"),
    [
        ("param_grid: {}", "", "sweep.yaml: param_grid: unknown key; did you mean 'params_grid'?"),
        ("params_grid: {all: {feature_dims: 8}}", "", "params_grid.all.feature_dims: not a set"),
        ("params_grid: {all: {tile: 8}}", "--backends pyg", "all.tile: not a setting"),
        ("params_grid: {pyg: {tile: 8}}", "--backends pyg probe", "pyg.tile: not a setting"),
        ("params_grid: {all: {tile: 7}}", "--backends probe", "takes 8, 16, 32, not 7"),
        ("params_grid: {cdua: {heads: 2}}", "", "did you mean 'cuda'?"),
        ("params_grid: {all: {heads: []}}", "", "params_grid.all.heads: expected one value"),
        ("params_grid: {all: [8]}", "", "params_grid.all: expected 'key: [values]'"),
        ("params_grid: {heads: 1, all: {heads: 2}}", "", "also given"),
        ("params_grid: {heads: 1}\nkernel_related_kwargs: {heads: 2}", "", "also given"),
        ("params_grid: {all: {feature_dim: [0]}}", "", "whole number from 1"),
        ("params_grid: {all: {feature_dim: 64, 128}}", "", "params_grid.all.128"),
        ("kernel_related_kwargs: {all: {index_dtype: int33}}", "", "did you mean 'int32'?"),
        ("kernel_related_kwargs: {huge_degree_threshold_quantile: 99}", "", "from 0 to 1"),
        (
            f"params_grid: {{heads: {[*range(1, 400)]}, feature_dim: {[*range(1, 400)]}}}",
            "--conv_type gt",
            "past the limit",
        ),
        (
            "precisions: [fp32, bf15]",
            "",
            "precisions[1]: unknown value 'bf15'; did you mean 'bf16'?",
        ),
        ("graph_modes: []", "", "graph_modes: is empty"),
        ("datasets: {dirs: {mian: {all: true}}}", "", "did you mean 'main'?"),
        ("datasets: {dirs: {secondary: {choices: [core]}}}", "", "did you mean 'cora'?"),
        ("datasets: {dirs: {main: {all: false}}}", "", "names no graph"),
        ("datasets: {random: {num_nodes: 1000000000}}", "", "past the limit"),
        ("# nothing yet", "", "sweep.yaml: is empty"),
        ("", "--backends pygg", "did you mean 'pyg'?"),
        ("", "--target_backend cdua", "did you mean 'cuda'?"),
        ("", "--conv_type gatv2", "did you mean 'gat_v2'?"),
        ("", "--out .", "is a folder"),
        ("", "--out page.html", "name the CSV file"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_gives_one_line_and_writes_nothing(sweep, flags, message, capsys):
    Path("sweep.yaml").write_text(sweep)
    assert main(["--conv_params_grid", "sweep.yaml", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in Path().iterdir()] == ["sweep.yaml"]


def test_undirected_replaces_the_graph_modes_of_a_file_with_control_codes_in_its_name(capsys):
    Path("\x1b[2J.csv").write_text("0,1\n1,2\n")
    assert main([*QUICK, "--dataset", "\x1b[2J.csv", "--undirected", "--out", "u.csv"]) == 0
    rows = csv.DictReader(Path("u.csv").read_text().splitlines())
    assert {(row["graph_mode"], row["num_edges"]) for row in rows} == {("undirected", "7")}
    assert "\x1b" not in "".join(capsys.readouterr())


def test_turbo_gnns_settings_are_translated_or_named_and_each_case_is_planned_once(capsys):
    Path("theirs.yaml").write_text("""
        params_grid:
          all: {feature_dim: [32], average_heads: [true, false]}
          cuda:
            warps_per_block: [2, 8]
            forward_light_warps: [1, 2]
            edges_per_block_heavy_nodes: [64, 1024, 4096]
            features_per_block: [32, 128]
        kernel_related_kwargs:
          cuda: {huge_degree_threshold_quantile: [-1, none]}
        datasets:
          dirs: {graphland_remaining: {all: true}, main: {choices: [web-fraud, reddit]}}
    """)
    sweep = load_sweep("theirs.yaml")
    trials = plan_trials(sweep, ["min_aggr"], ["cuda", "pyg"])
    expected = [{"chunk_size": c, "strip_bytes": s} for c in (64, 1024) for s in (128, 512)]
    assert [trial.backend_settings for trial in trials] == [*expected, {}]
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith("average_heads, warps_per_block, forward_light_warps")
    names = [source.name for source in sweep_sources(sweep)]
    assert names == ["artnet-exp", "city-roads-L", "pokec-regions", "web-fraud", "reddit"]


def test_choices_take_turbo_gnns_spelling_and_graphland_sets_that_have_no_config():
    Path("theirs.yaml").write_text("""
        datasets:
          dirs:
            main: {choices: [tolokers_2, web_traffic, city-roads-L]}
            graphland_remaining: {choices: [city_roads_l, artnet_views, web_traffic]}
    """)
    sources = sweep_sources(load_sweep("theirs.yaml"))
    names = ["tolokers-2", "city-roads-L", "web-traffic", "artnet-views"]
    assert [source.name for source in sources] == names
    settings = [source.config.dataset for source in sources]
    assert [(each.source, each.name) for each in settings] == [("pyg", name) for name in names]


def test_a_choice_prefers_the_file_of_exactly_its_name():
    Path("mine").mkdir()
    for name in ("a-b", "a_b"):
        Path(f"mine/{name}.csv").write_text("0,1\n")
    Path("s.yaml").write_text("datasets: {base_path: ., dirs: {mine: {choices: [a-b, a_b]}}}")
    assert [source.name for source in sweep_sources(load_sweep("s.yaml"))] == ["a-b", "a_b"]


@pytest.mark.parametrize("mode", ["aggr", "layer"])
def test_pygs_sparse_path_is_checked_like_any_peer(mode):
    """The random graph has repeated edges."""
    Path("sweep.yaml").write_text(f"{SMALL}params_grid: {{feature_dim: 8}}")
    convs = ["gcn", "mean_aggr", "max_aggr", "sage", "gin", "gat"]
    flags = ["--conv_type", *convs, "--backends", "pyg_sparse", "--mode", mode, "--device", "cpu"]
    flags += ["--graph_mode", "directed", "--conv_params_grid", "sweep.yaml", "--out", "r.csv"]
    assert main([*flags, *QUICK]) == 0
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    states = [row["status"] for row in rows if row["backend"] == "pyg_sparse"]
    assert states == ["ok"] * 5 + ["unsupported"]
