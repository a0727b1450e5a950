"""Each script under examples/ runs on our kernels and learns its task."""

import runpy
from pathlib import Path

import pytest
import torch
from support.layers import on_our_kernels

import edgefuse as ef

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = [
    "node_classification",
    "graph_classification",
    "link_prediction",
    "heterogeneous",
    "neighbour_sampling",
]


@pytest.mark.slow
def test_own_layer(capsys):
    runpy.run_path(str(EXAMPLES / "own_layer.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "NearestAttention: fused"
    assert float(lines[-1].split(": ")[1]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("script", ["mesh_simulator", "force_field", "knowledge_graph"])
def test_example_for_the_compiler_learns(script, capsys):
    names = runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert all(each.startswith("fused") for each in ef.nn.fusion_report(names["model"]).values())
    assert float(capsys.readouterr().out.splitlines()[-1].split(": ")[1]) > 0.8


@pytest.mark.parametrize("script", ["sampled_link_prediction", "temporal_tables"])
def test_a_pyg_program_learns_with_only_its_loader_imported_from_us(script, capsys):
    assert (EXAMPLES / f"{script}.py").read_text().count("edgefuse") == 1
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.splitlines()[-1].split(": ")[1]) > 0.85


@pytest.mark.parametrize("script", SCRIPTS)
def test_example_learns(script, capsys):
    with on_our_kernels("cuda" if torch.cuda.is_available() else "cpu"):
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    metric, score = capsys.readouterr().out.splitlines()[-1].split(": ")
    assert metric.startswith("test ")
    assert float(score) > 0.8  # Guessing scores 0.5 at best.
