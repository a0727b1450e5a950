import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from support.processes import start_python
from support.training import (
    error_line,
    read,
    scratch,  # noqa: F401
    settings,
    small_data,
    small_model,
    train,
    weights,
)

from edgefuse.harness.cli import validate
from edgefuse.harness.cli.train import main
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.trainers.trainer import Trainer
from edgefuse.harness.training import loop

pytestmark = pytest.mark.usefixtures("scratch")
STATE = "run/ckpts/resume_state.pth"


class Killed(BaseException):
    pass


@pytest.fixture
def stateful():
    """Flags for a model with every source of randomness, and with running statistics."""
    layer = {"conv_type": "gat", "dropout": 0.3, "norm": "batch", "conv_kwargs": {"dropout": 0.3}}
    return [*small_data(feature_dropout=0.2), *small_model(**layer)]


def killed_before_write(number, flags, monkeypatch):
    """Whether the run got to that write. From it on, nothing reaches the disk, as after a kill."""
    replace, writes = Path.replace, itertools.count()

    def replace_while_alive(source, target):
        if next(writes) >= number:
            raise Killed
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_while_alive)
        try:
            assert main(flags) == 0
        except Killed:
            return True
    return False


def contents(folder):
    """Each checkpoint's tensors and each history. Times differ between runs, and are left out."""
    found = {}
    for path in Path(folder).rglob("*.pth"):
        checkpoint = torch.load(path, weights_only=True)
        state = checkpoint.get("optimizer_state_dict", {}).get("state", {})
        found[path.relative_to(folder)] = [checkpoint["model_state_dict"], state]
    histories = Path(folder).rglob("history.json")
    return found, {path.relative_to(folder): path.read_text() for path in histories}


def assert_same_run(folder, other):
    (tensors, histories), (other_tensors, other_histories) = contents(folder), contents(other)
    assert histories
    assert histories == other_histories
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_a_kill_before_any_write_resumes_to_the_same_bits(stateful, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    schedule = {"name": "onecycle", "pct_start": 0.5}
    flags = [*stateful, *settings(4, checkpoint_interval=2, scheduler=schedule, seeds=[1, 2])]
    assert main([*flags, "--out", "unbroken"]) == 0
    for write in itertools.count():
        broken = [*flags, "--out", f"broken{write}"]
        if not killed_before_write(write, broken, monkeypatch):
            break
        assert main([*broken, "--resume"]) == 0
        assert_same_run("unbroken", f"broken{write}")
    assert write > 20


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "cuda_graph", "stop"),
    [
        ({"name": "adamw"}, {"name": "cosine_warmup", "warmup_epochs": 3}, True, 2),
        ({"name": "adamw"}, {"name": "cosine"}, True, 3),
        ({"name": "adam"}, {"name": "multistep", "milestones": [2, 8]}, True, 6),
        ({"name": "sgd", "momentum": 0.9}, {"name": "warm_restarts", "T_0": 4}, True, 6),
        ({"name": "rmsprop"}, {"name": "exponential", "gamma": 0.9}, False, 1),
        ({"name": "adagrad"}, {"name": "step", "step_size": 4}, False, 6),
        ({"name": "lion"}, None, False, 6),
    ],
)
def test_it_goes_on_from_the_saved_epoch(
    optimizer, scheduler, cuda_graph, stop, stateful, device, monkeypatch, capsys
):
    if optimizer["name"] == "lion":
        pytest.importorskip("lion_pytorch")
    keys = {"optimizer": optimizer, "scheduler": scheduler, "cuda_graph": cuda_graph}
    flags = [*stateful, *settings(10, checkpoint_interval=stop, **keys), "--device", device]
    train(*flags, out="unbroken")
    interrupt_after(stop, [*flags, "--out", "broken"], monkeypatch)
    train(*flags, "--resume", out="broken")
    assert f"resuming after epoch {stop}\n" in capsys.readouterr().out
    assert_same_run("unbroken", "broken")


def interrupt_after(epoch, flags, monkeypatch):
    train_epochs = Trainer.train

    def train_then_stop(trainer, *args):
        row = train_epochs(trainer, *args)
        if trainer.epochs_done > epoch:
            raise KeyboardInterrupt
        return row

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", train_then_stop)
        assert main(flags) == 130


def test_patience_and_the_best_weights_outlast_a_break(stateful, monkeypatch, capsys):
    monkeypatch.setattr(loop, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "_MOST_SHARE_OF_TIME_SAVING", float("inf"))
    flags = [*stateful, *settings(200, patience=4, optimizer={"lr": 0.3})]
    stop = train(*flags, out="unbroken")["best_epoch"] + 2
    interrupt_after(stop, flags, monkeypatch)
    assert main(["--resume"]) == 0  # the latest run, with its own configuration
    assert f"resuming after epoch {stop}\n" in capsys.readouterr().out
    assert_same_run("unbroken", "runs/train")


@pytest.mark.slow
def test_a_process_killed_by_the_system_resumes(stateful):
    flags = [*stateful, *settings(60, checkpoint_interval=3), "--device", "cpu"]
    process = start_python(f"""
        from edgefuse.harness.cli.train import main
        main({[*flags, "--out", "broken"]})
    """)
    while process.poll() is None and not Path("broken/ckpts/resume_state.pth").exists():
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert main(["--resume", "broken"]) == 0
    train(*flags, out="unbroken")
    assert_same_run("unbroken", "broken")


def test_a_finished_run_is_left_as_it_is_or_extended(stateful, capsys):
    short = train(*stateful, *settings(4), out="run")
    assert train(*stateful, *settings(4, log_interval=1), "--resume", out="run") == short
    assert "already finished" in capsys.readouterr().out
    train(*stateful, *settings(9), "--resume", out="run")
    train(*stateful, *settings(9), out="unbroken")
    assert_same_run("unbroken", "run")


COSINE = {"name": "cosine"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: settings(scheduler=COSINE, optimizer={"lr": 0.5}), "optimizer.lr was 0.03 and is"),
        (lambda: settings(9, scheduler=COSINE), "training.epochs was 3 and is 9"),
        (lambda: ["--seed", "1"], "training.seed was 0 and is 1"),
        (lambda: ["--split", "1"], "dataset.split was 0 and is 1"),
        (lambda: ["--conv-type", "sum_aggr"], "layers[0].conv_type was 'gcn' and is 'sum_aggr'"),
        (lambda: small_data(seed=1), "the content of the data set has changed"),
        (lambda: ["--out", "other"], "name different folders"),
    ],
)
def test_a_changed_run_is_refused_and_left_alone(change, message, capsys):
    train(*small_data(), *small_model(), *settings(scheduler=COSINE), out="run")
    before = files_of("run")
    assert main(["--resume", "run", *change()]) == 2
    assert message in error_line(capsys)
    assert files_of("run") == before


def test_only_a_run_folder_can_be_resumed(capsys):
    assert main(["--resume", "typo"]) == 2
    assert "typo is not a run folder" in error_line(capsys)
    Path("foreign").mkdir()
    Path("foreign/history.json").write_text("{}")
    assert main(["--resume", "--out", "foreign"]) == 2
    assert read("history.json", "foreign") == {}


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_a_run_that_is_still_going_is_not_touched(flag, capsys):
    flags = [*small_data(), *small_model(), *settings()]
    train(*flags, out="run")
    with RunFolder(Path("run")).locked():
        assert main([*flags, "--out", "run", flag]) == 2
    assert "still going" in error_line(capsys)
    assert Path("run/history.json").exists()


def test_a_run_from_before_sampling_validates_and_resumes_on_the_whole_graph():
    """Version 0.1.0 wrote it, with `batch_size` set and none of the later keys."""
    shutil.copytree(Path(__file__).parent / "earlier_run", "earlier")
    flags = [*small_data(), *small_model(conv_type="sage"), "--device", "cpu"]
    assert validate.main(["--checkpoint", "earlier", "--json-out", "scores.json"]) == 0
    assert read("scores.json", ".")["test_loss"] == pytest.approx(0.674118, abs=1e-5)

    scheduler = {"name": "exponential", "gamma": 0.9}
    unbroken = train(*flags, *settings(5, scheduler=scheduler), out="unbroken")
    config = settings(5, scheduler=scheduler, batch_size=32, num_workers=2)
    resumed = train(*flags, *config, "--resume", out="earlier")
    for key, value in unbroken.items():
        if isinstance(value, list) and key.endswith(("f1", "auc", "precision")):
            value = [None] * 3 + value[3:]  # that version did not measure these
        assert resumed[key] == pytest.approx(value, abs=1e-5)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[content.index(weights(path)["head.weight"].numpy().tobytes())] ^= 1
    Path(path).write_bytes(content)


def from_another_run(*flags):
    train(*small_data(), *small_model(), *settings(), *flags, out="other")
    shutil.copy("other/ckpts/resume_state.pth", STATE)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: flip_a_bit(STATE), "it is damaged"),
        (lambda: os.truncate(STATE, 2000), "it is damaged"),
        (lambda: os.remove(STATE), "holds a finished run"),
        (lambda: shutil.copy("run/ckpts/best_model.pth", STATE), "not a resume state"),
        (lambda: from_another_run("--seed", "5"), "another run, in which training.seed was 5"),
        (lambda: from_another_run(*settings(20, "long.yaml")), "training.epochs was 20"),
        (lambda: from_another_run(*small_data("b", seed=1)), "another run"),
    ],
)
def test_a_state_that_is_not_the_runs_own_is_refused(damage, message, capsys):
    train(*small_data(), *small_model(), *settings(), out="run")
    damage()
    before = files_of("run")
    assert main(["--resume", "run", *settings(6)]) == 2
    assert message in error_line(capsys)
    assert files_of("run") == before


def test_a_state_from_other_data_under_the_same_name_is_refused(capsys):
    train(*small_data(seed=1), *small_model(), *settings(), out="other")
    train(*small_data(), *small_model(), *settings(), out="run")
    shutil.copy("other/ckpts/resume_state.pth", STATE)
    assert main(["--resume", "run"]) == 2
    assert "the data was different" in error_line(capsys)


def test_a_damaged_checkpoint_is_not_scored(capsys):
    train(*small_data(), *small_model(), *settings(), out="run")
    flip_a_bit("run/ckpts/best_model.pth")
    assert validate.main(["--checkpoint", "run"]) == 2
    assert "it is damaged" in error_line(capsys)


def test_a_folder_that_holds_another_runs_checkpoint_is_refused(capsys):
    for seed, out in enumerate(["run", "other"]):
        train(*small_data(), *small_model(), *settings(seed=seed), out=out)
    best = shutil.copy("other/ckpts/best_model.pth", "run/ckpts")
    assert validate.main(["--checkpoint", "run"]) == 2
    assert "is of another run than its folder" in error_line(capsys)
    assert validate.main(["--checkpoint", best]) == 0


def test_a_killed_extension_keeps_no_figure_of_the_shorter_run(monkeypatch):
    flags = [*small_data(), *small_model()]
    train(*flags, *settings(3), out="run")
    train(*flags, *settings(6), out="unbroken")
    assert killed_before_write(4, ["--resume", "run", *settings(6)], monkeypatch)
    assert not Path("run/summary.json").exists()
    assert "test_acc" not in read("history.json", "run")
    assert main(["--resume", "run"]) == 0
    assert_same_run("unbroken", "run")


def test_overwriting_a_run_removes_no_input(capsys):
    Path("run").mkdir()
    model = small_model("run/summary.json")
    assert main([*small_data(), *model, "--out", "run", "--overwrite"]) == 2
    assert "would replace the input" in error_line(capsys)
