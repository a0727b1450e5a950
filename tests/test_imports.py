"""What `import edgefuse` loads. import-linter holds the rest of the layout."""

import os
import subprocess
import sys

import pytest

import edgefuse as ef

HARNESS_DEPENDENCIES = """
    comet_ml jinja2 matplotlib networkx openai optuna pandas psutil pyarrow pydantic rich ruamel
    scipy sklearn yaml
"""
RIVALS = "cudnn dgl edgefuse.backends.baselines pylibcugraphops torch_geometric triton"


def test_importing_compiles_nothing_and_loads_no_rival_and_nothing_of_the_harness(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "import sys, edgefuse; print(*sys.modules)"],
        env=os.environ | {"EDGEFUSE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = set(done.stdout.split())
    assert "edgefuse.ops" in loaded
    assert not loaded & {*HARNESS_DEPENDENCIES.split(), *RIVALS.split()}
    assert not loaded & {"edgefuse.harness", "torch._dynamo"}
    assert not list(tmp_path.iterdir())


def test_the_names_that_need_pyg_are_listed_with_it_and_ask_for_it_otherwise(monkeypatch):
    assert {"accelerate", "explain", "fusion_report"} <= set(dir(ef))
    assert ef.fusion_report is ef.nn.fusion_report
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    assert "accelerate" not in dir(ef)
    with pytest.raises(ModuleNotFoundError, match="accelerate needs PyG; run: pip install torch-"):
        ef.accelerate(print)
