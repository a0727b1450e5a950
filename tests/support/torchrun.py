"""Ranks on this machine: through torchrun itself, or forked with the variables that it sets."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

TRAIN = Path(__file__).parents[2] / "scripts" / "train.py"

# Importing takes far longer than a small run, so a server does it once and forks the ranks.
# CUDA does not survive a fork.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload(["edgefuse.harness.training.experiment", "pytest", "torch._dynamo"])


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(count, *flags):
    launcher = f"torch.distributed.run --master-addr 127.0.0.1 --master-port {_free_port()}"
    return subprocess.Popen(
        [sys.executable, "-m", *launcher.split(), "--nproc-per-node", str(count), TRAIN, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_ranks(count, *flags, body=None):
    """gnn-train with no launcher to watch it, as on several machines.

    Rank r works in the folder `rank<r>`, where its stdout and stderr go to `log`.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "WORLD_SIZE": count}
    processes = []
    for rank in range(count):
        folder = Path(f"rank{rank}").resolve()
        folder.mkdir(exist_ok=True)
        variables = shared | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count}
        arguments = (folder, variables, body or _train, flags)
        processes.append(_context.Process(target=_be_rank, args=arguments, daemon=True))
        processes[-1].start()
    return processes


def exit_codes(processes, seconds=120):
    for process in processes:
        process.join(seconds)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def run_ranks(count, *flags):
    codes = exit_codes(start_ranks(count, *flags))
    assert codes == [0] * count, [Path(f"rank{rank}/log").read_text() for rank in range(count)]


def _be_rank(folder, variables, body, flags):
    torch.set_num_threads(1)
    os.chdir(folder)
    if sys.platform == "linux":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update({key: str(value) for key, value in variables.items()})
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(body(list(flags)))


def _train(flags):
    from support.training import experiment, main

    experiment.plot_curves = lambda *_: None
    return main(flags)


def wait_for_ever(_):
    """Stands in for a rank inside an NCCL transfer, which does not notice a dead peer."""
    import time

    from edgefuse.harness import ranks

    ranks._GRACE_SECONDS = 0.5
    with ranks.joined():
        Path("ready").touch()
        time.sleep(600)


def note_the_backend(gpus):
    """Each rank sees its own number of GPUs, as on unlike machines, and writes its choice."""
    import torch.distributed as dist

    from edgefuse.harness import ranks

    start = dist.init_process_group

    def start_on_gloo(backend, **keys):
        Path("backend").write_text(backend)
        torch.cuda.device_count = real_count
        start("gloo", **keys)

    real_count = torch.cuda.device_count
    torch.cuda.device_count = lambda: int(gpus[int(os.environ["RANK"])])
    dist.init_process_group, dist.is_nccl_available = start_on_gloo, lambda: True
    with ranks.joined():
        pass


def download_slowly(_):
    """The first rank takes longer than a transfer of the default group may."""
    import time
    from datetime import timedelta

    import torch.distributed as dist

    from edgefuse.harness import ranks

    def download():
        if os.environ["LOCAL_RANK"] == "0":
            time.sleep(1)
            Path("../data").touch()
        return Path("../data").exists()

    with ranks.joined():
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        assert ranks.first_rank_first(download)
