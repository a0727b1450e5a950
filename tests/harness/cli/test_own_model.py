"""--model with the user's own class, and --set."""

import json
import sys
import traceback
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import own_models
from support.own_models import graph_data, link_data, own
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    train,
    weights,
    write_yaml,
)

from edgefuse.backends import tuned
from edgefuse.compiler.codegen import launch
from edgefuse.graph import Graph
from edgefuse.harness import predict
from edgefuse.harness.cli import autotune, benchmark, profile, validate
from edgefuse.harness.cli import predict as predict_command
from edgefuse.harness.cli.train import main
from edgefuse.harness.data.sources import dataset_config, load_data
from edgefuse.harness.models import own as own_module
from edgefuse.tuning import generated

pytestmark = pytest.mark.usefixtures("scratch")

QUICK = ["--iters", "2", "--warmup", "0"]


def model_file(init="self.lin = nn.Linear(in_channels, out_channels)", forward="self.lin(x)"):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Mine(nn.Module):\n"
        "    def __init__(self, in_channels, out_channels):\n"
        f"        super().__init__(); {init}\n"
        "    def forward(self, x, edge_index):\n"
        f"        return {forward}\n"
    )
    return ["--model", "mine.py:Mine"]


def test_it_trains_and_its_weights_give_the_predictions_in_plain_pyg(device):
    data = small_data()
    flags = [*data, *own("Net"), "--set", "arguments.width=6", "--device", device]
    history = train(*flags, *settings(25), out="run")
    assert history["test_acc"] > 0.75
    assert validate.main(["--checkpoint", "run", *own("Net"), "--json-out", "s.json"]) == 0
    assert read("s.json", ".")["test_loss"] == pytest.approx(history["test_loss"], rel=1e-4)

    net, graph = own_models.Net(4, 2, width=6), load_data(dataset_config(data[1]).dataset)
    net.load_state_dict(weights("run/ckpts/best_model.pth"))
    expected = net(graph.x, graph.edge_index).softmax(1).detach().numpy()
    assert predict_command.main(["--checkpoint", "run", *own("Net")]) == 0
    for table in (pd.read_csv("predictions.csv"), predict("run", model=own("Net")[1])):
        assert table[["p_0", "p_1"]].to_numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("keys", [{}, {"num_neighbors": [2], "batch_size": 16}])
@pytest.mark.parametrize("model", [own("Tutorial"), ["--model", "torch_geometric.nn:GAT"]])
def test_pygs_styles_train_and_resume_on_the_whole_graph_and_on_samples(model, keys):
    flags = [*small_data(), *model, "--device", "cpu"]
    unbroken = train(*flags, *settings(4, **keys), out="unbroken")
    assert unbroken["train_loss"][-1] < unbroken["train_loss"][0]
    train(*flags, *settings(2, **keys), out="broken")
    assert train(*model, "--set", "epochs=4", "--resume", out="broken") == unbroken


def test_a_yaml_file_finds_the_class_and_its_neighbours_beside_it(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab").mkdir()
    Path("lab/lab_parts.py").write_text("from support.own_models import Net")
    Path("lab/net.py").write_text("from lab_parts import Net")
    write_yaml("lab/net.yaml", architecture="net.py:Net", arguments={"width": 3})
    train(*small_data(), "--model", "lab/net.yaml", *settings(1), out="run")
    assert weights("run/ckpts/best_model.pth")["embed.weight"].shape == (3, 4)


def test_a_stored_run_imports_nothing_that_is_not_named(monkeypatch, capsys):
    train(*small_data(), *model_file(), *settings(1), out="run")
    Path("mine.py").write_text("open('imported', 'w').close()")
    for command, flag in (
        (main, "--resume"),
        *((c.main, "--checkpoint") for c in (validate, predict_command)),
    ):
        assert command([flag, "run"]) == 2
        assert f"pass --model {Path('mine.py').resolve()}:Mine" in error_line(capsys)
    with pytest.raises(ValueError, match="only if you name it"):
        predict("run")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "absent.py:Net"], "absent.py: no such file"),
        (["--model", "mine.py"], "name the class too"),
        (["--model", "mine.py:Mien"], "has no class 'Mien'; did you mean 'Mine'?"),
        (["--model", "no_package.nets:Net"], "there is no module 'no_package'"),
        (["--model", "collections:OrderedDict"], "must be a subclass of torch.nn.Module"),
        (own("Gated"), "Gated: needs the argument width; pass --set arguments.width="),
        ([*own("Net"), "--set", "arguments.widht=3"], "no argument 'widht'; did you mean 'width'?"),
        (
            ["--model", "torch_geometric.nn:GCN", "--set", "arguments.depth=3"],
            "no argument 'depth'",
        ),
        (own("Molecules"), "forward needs edge_attr, which this data lacks"),
        ([*own("Net"), "--conv-type", "gcn"], "--conv-type is for a model of blocks"),
        ([*own("Net"), "--set", "dropout=0.5"], "dropout: is not for your own model"),
        (["--set", "epochs"], "expected key=value"),
        (["--set", "epocs=3"], "did you mean 'epochs'?"),
        (["--set", "name=x"], "could be dataset.name or"),
        (["--set", "optimizer.lr=-1"], "--set: optimizer.lr: should be greater than 0"),
        (["--set", "layers[3].heads=2"], "the list has only 1 entries"),
    ],
)
def test_a_mistake_gives_one_line(flags, message, capsys):
    model_file()
    assert main([*small_data(), *flags]) == 2
    assert message in error_line(capsys)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("forward", "found"),
    [("x", "float32 [120, 4]"), ("self.lin(x)[:5]", "float32 [5, 2]"), ("x, x", "a tuple")],
)
def test_a_wrong_output_is_named(forward, found, capsys):
    assert main([*small_data(), *model_file(forward=forward)]) == 2
    assert f"returned {found}, and must return floats of [120, 2]" in error_line(capsys)


@pytest.mark.parametrize("command", [main, benchmark.main])
@pytest.mark.parametrize(
    "code", [{"init": "len(3)"}, {"init": "import absent"}, {"forward": "open('absent')"}]
)
def test_an_error_in_the_users_code_keeps_its_traceback(code, command):
    with pytest.raises((TypeError, ImportError, RuntimeError)) as caught:
        command([*small_data(), *model_file(**code)])
    assert 'mine.py", line' in "".join(traceback.format_exception(caught.value))


def test_set_reaches_every_config_and_flags_win():
    changes = ["lr=0.5", "training.epochs=2", "layers.out_channels=4", "layers[1].norm=layer"]
    changes += ["feature_dropout=0.1", "model.layers.conv_type=gin", "num_neighbors=[2, 2]"]
    train(*small_data(), "--model", "gcn", "--conv-type", "sage", "--set", *changes, out="run")
    config = read("run.json", "run")["config"]
    assert config["training"]["optimizer"]["lr"] == 0.5
    assert config["training"]["training"]["num_neighbors"] == [2, 2]
    assert config["dataset"]["dataset"]["feature_dropout"] == 0.1
    layers = [(e["out_channels"], e["norm"], e["conv_type"]) for e in config["model"]["layers"]]
    assert layers == [(4, "none", "sage"), (4, "layer", "sage")]


@pytest.mark.parametrize("data", [small_data, link_data, graph_data])
def test_the_benchmark_checks_and_times_whole_steps(data, device, capsys):
    ways = ["pyg", "pyg_sparse", "edgefuse", "edgefuse_replayed"]
    flags = [*data(), *own("Net"), *QUICK, "--device", device, "--backend", *ways]
    assert benchmark.main([*flags, "--json-out", "b.json"]) == 0
    rows = {row["backend"]: row for row in read("b.json", ".")["results"]}
    assert rows["edgefuse"]["relative_error"] < 1e-4
    assert rows["edgefuse"]["memory"] > 0
    assert rows["edgefuse_replayed"]["status"] == ("ok" if device == "cuda" else "unavailable")
    assert rows["pyg_sparse"]["status"] == ("unsupported" if data is graph_data else "ok")
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert "the fastest way in PyG" in verdict
    assert verdict in Path("runs/benchmark/model.html").read_text()


def test_the_benchmark_names_what_was_not_fused_and_what_is_wrong(monkeypatch, capsys):
    forward = "self.lin(x).index_add(0, edge_index[1], self.lin(x)[edge_index[0]].sort(1)[0])"
    flags = [*small_data(), *model_file(forward=forward), *QUICK, "--device", "cpu"]
    flags += ["--backend", "pyg", "edgefuse"]
    assert benchmark.main(flags) == 0
    assert "`sort` at mine.py:6" in capsys.readouterr().out

    def spoil(net, **_):
        net.register_forward_hook(lambda _, __, out: out * 1.05)

    monkeypatch.setattr(own_module, "accelerate", spoil)
    assert benchmark.main(flags) == 1
    assert "edgefuse: wrong: it differs from pyg by" in capsys.readouterr().out


def test_a_profile_names_the_lines_of_generated_kernels(device):
    assert profile.main([*small_data(), *own("Net"), "--out", "p", "--device", device]) == 0
    line = own_models.Gated.message.__code__.co_firstlineno
    call = own_models.Net.forward.__code__.co_firstlineno + 2
    place = f"Gated.message at own_models.py:{line} via own_models.py:{call}"
    (trace,) = Path("p").glob("*.pt.trace.json")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    for direction in ("forward", "backward"):
        assert f"generated: {place}, {direction}" in names
        assert f"  {place}, {direction}\n" in Path("p/operators.txt").read_text()


@pytest.mark.usefixtures("empty_store")
def test_accelerate_uses_what_the_tuner_has_found(device, monkeypatch):
    def made_up_time(_, point, **__):
        return 1.0 if point.get("chunk_size") == 16 else 2.0

    monkeypatch.setattr(generated.PassProblem, "milliseconds", made_up_time)
    flags = [*small_data(), *own("Net"), "--device", device]
    before = train(*flags, *settings(), out="before")
    assert autotune.main([*flags, "--json-out", "t.json"]) == 0
    kernels = read("t.json", ".")["kernels"]
    assert [kernel["auto_config"]["chunk_size"] for kernel in kernels] == [16] * len(kernels)
    assert len(tuned.read_store().winners) == len(kernels) > 1

    chunks, rows = [], Graph._rows
    monkeypatch.setattr(
        Graph, "_rows", lambda g, chunk=None: chunks.append(chunk) or rows(g, chunk)
    )
    after = train(*flags, *settings(), "--backend", device, out="after")
    assert 16 in chunks
    assert after["val_loss"] == pytest.approx(before["val_loss"], rel=1e-4)


def test_each_setting_of_a_generated_pass_is_checked(device, monkeypatch):
    torch.manual_seed(0)
    net = own_module.accelerate(own_models.Net(4, 2)).to(device)
    x, edge_index = torch.randn(9, 4, device=device), torch.randint(9, (2, 2**17), device=device)
    problems = generated.problems_of(lambda: net(x, edge_index).sum().backward(), 1)
    for problem in problems:
        for name, values in problem.space.items():
            for value in values:
                problem.verify({name: value})

    call = launch.Launcher.__call__

    def spoil(launcher, arguments, memory, settings):
        call(launcher, arguments, memory, settings)
        list(memory.values())[-1].add_(bool(settings))

    monkeypatch.setattr(launch.Launcher, "__call__", spoil)
    with pytest.raises(RuntimeError, match="wrong result"):
        problems[0].verify({"chunk_size": 16})


@pytest.mark.usefixtures("empty_store")
def test_the_tuner_also_finds_the_hand_written_kernels_of_a_model():
    flags = [*small_data(), *own("Tutorial"), *QUICK, "--n-trials", "2", "--device", "cpu"]
    assert autotune.main([*flags, "--json-out", "t.json"]) == 0
    assert [kernel["kernel"] for kernel in read("t.json", ".")["kernels"]] == ["sum"]
