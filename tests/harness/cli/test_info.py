import subprocess
import sys

import pytest
import torch

from edgefuse.backends import backend_states
from edgefuse.harness.cli.info import main
from edgefuse.native import describe_toolchain


def test_it_reports_versions_compilers_and_every_backend(capsys):
    assert main([]) == 0
    out = capsys.readouterr().out
    assert torch.__version__ in out
    assert all(text in out for text in describe_toolchain().values())
    backends = out.partition("\nBackends\n")[2].splitlines()
    for state, line in zip(backend_states(), backends, strict=True):
        assert line.split()[:2] == [state.name, "available" if state.available else "unavailable"]
        assert state.detail in line
        assert ("not been run against the real library" in line) == (state.name == "cugraph")


@pytest.mark.slow
def test_with_the_core_alone_info_works_and_the_others_say_what_to_install():
    program = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "rich", "scipy", "torch_geometric", "yaml"]))
from edgefuse.harness.cli import benchmark, info, train
print([command.main([]) for command in (info, train, benchmark)])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[0, 2, 2]"], done.stderr
    assert done.stderr.count("pip install pydantic rich scipy torch-geometric\n") == 2
