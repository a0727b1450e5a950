"""The scripts that drive gnn-train."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.training import (
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    write_yaml,
)

pytestmark = pytest.mark.usefixtures("scratch")


def test_the_pipeline_script_runs_each_launcher(monkeypatch):
    # `echo` for Python gives the command lines, which run here without three slow imports.
    script = Path(__file__).with_name("launch_training_pipeline.sh")
    (_, dataset), (_, model) = small_data(), small_model()
    files = {"DATASET": dataset, "MODEL": model, "CONFIG": settings()[1], "RESULTS": "out"}
    environment = os.environ | files | {"PYTHON": "echo"}
    for line in subprocess.check_output([script], env=environment, text=True).splitlines():
        launcher, _, flags = line.partition(" --")
        monkeypatch.setattr(sys, "argv", [launcher, *f"--{flags}".split()])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(launcher, run_name="__main__")
    trained, validated = read("train/history.json", "out"), read("validation.json", "out")
    assert validated["test_loss"] == trained["test_loss"]
    assert list(Path("out/profile").glob("*.pt.trace.json"))


def test_the_accuracy_script_chooses_the_depth_by_validation(capsys, monkeypatch):
    path = Path(__file__).parents[2] / "benchmarks" / "accuracy.py"
    spec = importlib.util.spec_from_file_location("accuracy", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    row = script.Row(small_data(metric="roc_auc")[1], "tolokers_gcn", script.PLATONOV)
    monkeypatch.setitem(script.ROWS, "ring", row)
    short = write_yaml("short.yaml", training={"epochs": 2, "splits": [0, 1], "use_amp": False})
    script.main(["ring", "--config", short, "--depths", "1", "2"])
    *tried, second, result = map(json.loads, capsys.readouterr().out.splitlines())
    best = max(tried, key=lambda run: run["val"])
    assert [run["depth"] for run in tried] == [1, 2]
    assert (second["split"], second["depth"], result["depth"]) == (1, best["depth"], best["depth"])
    assert result["mean"] == pytest.approx((best["test"] + second["test"]) / 2, abs=0.01)
