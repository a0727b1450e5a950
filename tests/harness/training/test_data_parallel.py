"""gnn-train on several ranks: the same training, one writer, and the loss of a rank."""

import time
from pathlib import Path

import psutil
import pytest
import torch
from support.torchrun import exit_codes, run_ranks, start_ranks, torchrun, wait_for_ever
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

from edgefuse.harness.cli.train import main

pytestmark = pytest.mark.usefixtures("scratch")


def absolute(*flags):
    return [str(Path(flag).resolve()) if flag.endswith(".yaml") else flag for flag in flags]


def wait_for(path):
    deadline = time.monotonic() + 200
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.02)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_train_as_one_process_does_and_only_rank_0_writes(ranks, device):
    # This layer has a parameter that it never uses. Three ranks get unequal batches.
    model = small_model(
        layer_type="plain",
        conv_type="gt",
        residual=False,
        repeat=2,
        conv_kwargs={"root_weight": False},
    )
    flags = [*small_data(), *model, "--device", device]
    keys = {"num_neighbors": [-1, -1], "accumulation_steps": 2, "optimizer": {"name": "sgd"}}
    keys["keep_on_host"] = "features" if ranks == 2 else None  # which the ranks then share
    alone = train(*flags, *settings(batch_size=12, **keys), out="alone")
    run_ranks(ranks, *absolute(*flags, *settings(batch_size=12 // ranks, **keys)))

    together = read("history.json", "rank0/runs/train")
    assert together == {key: pytest.approx(value, abs=1e-5) for key, value in alone.items()}
    best = "ckpts/best_model.pth"
    torch.testing.assert_close(weights(f"rank0/runs/train/{best}"), weights(f"alone/{best}"))
    assert read("run.json", "rank0/runs/train")["ranks"] == ranks
    assert "warning" not in Path("rank0/log").read_text().lower()
    for rank in range(1, ranks):
        assert [path.name for path in Path(f"rank{rank}").iterdir()] == ["log"]
        assert "epoch" not in Path(f"rank{rank}/log").read_text()


@pytest.mark.slow
def test_a_killed_rank_ends_the_others_and_resume_gives_the_same_bits(capsys):
    config = settings(12, num_neighbors=[2], batch_size=7, checkpoint_interval=2)
    flags = absolute(
        *small_data(), *small_model(norm="batch", dropout=0.3), *config, "--device=cpu"
    )
    run_ranks(3, *flags, "--out", "unbroken")

    processes = start_ranks(3, *flags, "--out", "broken")
    wait_for("rank0/broken/ckpts/resume_state.pth")
    processes[1].kill()
    assert exit_codes(processes, seconds=60) == [2, -9, 2]
    assert "another rank has failed or was killed" in Path("rank0/log").read_text()
    assert "test_acc" not in read("history.json", "rank0/broken")

    assert main(["--resume", "rank0/broken"]) == 2
    assert "the number of ranks was 3 and is 1" in error_line(capsys)
    run_ranks(3, "--resume", "broken")
    assert "resuming after epoch" in Path("rank0/log").read_text()
    assert read("history.json", "rank0/broken") == read("history.json", "rank0/unbroken")

    # What only rank 0 can see to be a mistake ends them all.
    assert exit_codes(start_ranks(2, *flags, "--out", "broken")) == [2, 2]
    assert "already holds a run" in Path("rank1/log").read_text()


def test_a_rank_that_is_stuck_in_a_transfer_is_ended_too():
    processes = start_ranks(2, body=wait_for_ever)
    wait_for("rank0/ready")
    wait_for("rank1/ready")
    processes[0].kill()
    assert exit_codes(processes, seconds=60) == [-9, 2]
    assert "another rank has failed or was killed" in Path("rank1/log").read_text()


@pytest.mark.slow
def test_torchrun_ends_with_an_error_when_a_rank_is_killed():
    config = settings(10**6, num_neighbors=[2], batch_size=7, checkpoint_interval=1)
    job = torchrun(2, *small_data(), *small_model(), *config, "--device=cpu")
    try:
        wait_for("runs/train/ckpts/resume_state.pth")
        psutil.Process(job.pid).children()[-1].kill()
        output, _ = job.communicate(timeout=60)
    finally:
        job.terminate()
    assert job.returncode != 0
    assert output.count("2 ranks; writing to runs/train") == 1
    assert [path.name for path in Path("runs").iterdir()] == ["train"]


def test_only_rank_0_repeats_the_notes_on_the_data():
    Path("edges.csv").write_text("source,target\n" + "".join(f"{i},{i + 1}\n" for i in range(19)))
    Path("nodes.csv").write_text("id,a,y\n" + "".join(f"{i},{i / 7},{i % 2}\n" for i in range(20)))
    table = "dataset: {path: edges.csv, features: nodes.csv, allow_random_split: true}"
    Path("table.yaml").write_text(table)
    run_ranks(2, *absolute("--dataset", "table.yaml", *small_model(), *settings(1), "--device=cpu"))
    assert "have no reverse" in Path("rank0/log").read_text()
    assert "have no reverse" not in Path("rank1/log").read_text()
