import json
from pathlib import Path

import numpy as np
import pytest
import torch

from edgefuse.backends import BackendError
from edgefuse.harness.bench.runner import Benchmark
from edgefuse.harness.cli.benchmark import main
from edgefuse.harness.models.convs import Reduction

QUICK = ["--iters", "3", "--warmup", "1"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def benchmark(*flags, status=0):
    assert main([*QUICK, *flags, "--json_out", "out/result.json"]) == status
    return json.loads(Path("out/result.json").read_text())


def test_the_defaults_time_gcn_on_a_random_graph():
    result = benchmark()
    expected = {"backend": "auto", "conv_type": "gcn", "feature_dim": 128, "heads": 1, "iters": 3}
    assert result.items() >= expected.items()
    assert (result["num_nodes"], result["checked_edges"]) == (20_000, result["num_edges"])
    assert result["ms_quartiles"][0] <= result["ms_per_iter"] <= result["ms_quartiles"][1]
    assert result["memory"] >= 20_000 * 128 * 4 / 2**20  # the output
    assert (result["gpu_name"] is None) == (result["device"] == "cpu")


def test_backends_are_set_side_by_side(device, capsys):
    ours = torch.device(device).type
    flags = "--layer gat_v2 --scope aggr --heads 4 --mode train --num_nodes 500 --avg-degree 30"
    result = benchmark(*flags.split(), "--backend", ours, "pyg")
    fused, peer = result["results"]
    assert (fused["ran"], peer["ran"]) == ([ours], ["pyg"])
    one_message_an_edge = result["num_edges"] * 128 * 4 / 2**20
    assert fused["memory"] < one_message_an_edge < peer["memory"]
    peer_row = capsys.readouterr().out.splitlines()[-1].split()
    assert peer_row[0] == "pyg"
    assert f"{peer['ms_per_iter'] / fused['ms_per_iter']:.2f}" in peer_row


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
@pytest.mark.parametrize("layer", ["max_aggr", "gt"])
def test_half_precision_passes_the_check(amp, layer, device):
    flags = ["--layer", layer, "--amp", amp, "--mode", "backward", "--device", str(device)]
    result = benchmark(*flags, "--num-nodes", "100", "--feature-dim", "32")
    assert result["relative_error"] < 3e-2


def test_a_graph_comes_from_a_config_or_a_file():
    assert benchmark("--dataset", "xor")["num_nodes"] == 2000
    np.savez("my_[bold].npz", indptr=[0, 0, 3, 3], indices=[0, 1, 2])
    assert benchmark("--dataset", "my_[bold].npz")["num_edges"] == 2 + 3
    assert benchmark("--dataset=my_[bold].npz", "--no-self-loops")["num_edges"] == 3
    Path("edges.csv").write_text("from,to\nann,bo\nbo,cy\n")
    assert benchmark("--dataset", "edges.csv")["num_edges"] == 2 + 3
    assert benchmark("--dataset", "edges.csv", "--undirected")["num_edges"] == 4 + 3


def test_heads_are_ignored_by_a_layer_that_has_none(capsys):
    assert benchmark("--heads", "4", "--num-nodes", "9")["heads"] == 1
    assert "--heads is ignored" in capsys.readouterr().err


def test_a_files_name_cannot_drive_the_terminal(capsys):
    Path("\x1b[2J.csv").write_text("0,1\n")
    assert benchmark("--dataset", "\x1b[2J.csv")["dataset"] == "\x1b[2J.csv"
    assert "\n\\x1b[2J.csv: 2 nodes" in capsys.readouterr().out


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert main([*QUICK, "--num-nodes=9", "--backend=torch_native", "--json-out=~/b.json"]) == 0
    assert (tmp_path / "home/b.json").is_file()


def test_an_earlier_result_is_kept(capsys):
    first = benchmark("--num-nodes", "10")
    benchmark("--num-nodes", "20")
    assert json.loads(Path("out/result.1.json").read_text()) == first
    assert "result.1.json" in capsys.readouterr().err


def test_a_graph_may_have_no_edges():
    flags = "--num-nodes 5 --avg-degree 0 --no-self-loops --mode train"
    result = benchmark(*flags.split())
    assert (result["num_edges"], result["relative_error"]) == (0, 0)


def test_one_failing_backend_does_not_lose_the_others(monkeypatch, capsys):
    measure = Benchmark._measure

    def refuse_pyg(self, backend, *counts):
        if backend == "pyg":
            raise BackendError("not [here]")
        return measure(self, backend, *counts)

    monkeypatch.setattr(Benchmark, "_measure", refuse_pyg)
    failed, ran = benchmark("--backend", "pyg", "auto", "--num-nodes", "50", status=1)["results"]
    assert (failed["failure"], failed["ms_per_iter"]) == ("not [here]", None)
    assert ran["ms_per_iter"] > 0
    assert "pyg: unsupported: not [here]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer gatv2", "did you mean 'gat_v2'?"),
        ("--backend auto pygg", "did you mean 'pyg'?"),
        ("--backend cpu cuda", "different devices"),
        ("--layer gt --heads 3 --num-nodes 9", "not a multiple of 3 heads"),
        ("--dataset \x1b[2J.csv", "\\x1b[2J.csv: no such file"),
        ("--iters 0", "outside 1 to"),
        ("--num-nodes 1000000000", "past the limit"),
        ("--dataset xor --num-nodes 5", "for a random graph"),
        ("--dataset absent.npz", "absent.npz"),
        ("--json-out .", "is a folder"),
        ("--backend pyg_compile", "did you mean 'pyg_compiled'?"),
    ],
)
def test_a_mistake_gives_one_line(flags, message, capsys):
    assert main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_exact_iters_makes_no_other_call(monkeypatch):
    calls, forward = [], Reduction.forward
    monkeypatch.setattr(Reduction, "forward", lambda *args: calls.append(1) or forward(*args))
    result = benchmark("--num-nodes", "50", "--mode", "train", "--exact-iters")
    assert len(calls) == 3 + 1
    assert (result["memory"], result["relative_error"], result["checked_edges"]) == (None, None, 0)
