"""The processes of a job under ``torchrun``. Without it there is one, and these are no-ops.

Every rank runs the same loop on the same scores, so all take the same decisions. Rank 0 alone
prints, and reads and writes the run's folder.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from edgefuse.errors import InputError

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.5
# For a rank to notice a dead peer by itself, and for rank 0 to write its curves.
_GRACE_SECONDS = 10
_NO_TIMEOUT = timedelta(days=365)
_LOST = "another rank has failed or was killed; --resume goes on from the last saved state"


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def say(line: str) -> None:
    if is_main():
        print(line, flush=True)


def warn(line: str) -> None:
    if is_main():
        print(f"warning: {line}", file=sys.stderr, flush=True)


def from_main(action: Callable[[], T]) -> T:
    """Rank 0 acts, and every rank gets the result, or the user's mistake that it ran into."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = action()
        except (InputError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def first_rank_first(action: Callable[[], T]) -> T:
    """On each machine one rank acts ahead of the others, which then find what it has cached."""
    if count() == 1:
        return action()
    # A download may outlast the default group's timeout. A rank that dies is still noticed.
    patient = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for has_turn in (is_first, not is_first):
        if has_turn:
            result = action()
        dist.all_reduce(torch.zeros(1), group=patient)
    dist.destroy_process_group(patient)
    return result


def own_device(device: torch.device, name: str) -> torch.device:
    """The GPU of this rank, where the setting ``name`` has selected ``device``."""
    if device.type != "cuda" or _local_ranks() == 1 or torch.cuda.device_count() == 1:
        return device
    if ":" in name:
        raise InputError(
            f"device {name!r} would put every rank on one GPU; use 'cuda', "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if dist.is_initialized() else 1


@contextmanager
def joined() -> Iterator[None]:
    """Inside, the default process group is that of ``torchrun``, if it started this process."""
    if "LOCAL_WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield
        return
    _start_group()
    if not is_main():  # it would repeat rank 0's notes on the data
        logging.getLogger("edgefuse.harness.data").setLevel(logging.ERROR)
    heartbeat = _Heartbeat()
    try:
        yield
    except BaseException as error:
        # A transfer with a dead peer fails with a plain RuntimeError about sockets.
        if heartbeat.leave(failed=True) and isinstance(error, RuntimeError):
            raise ConnectionError(f"{_LOST} ({error})") from error
        raise
    heartbeat.leave(failed=False)
    dist.destroy_process_group()


def _start_group() -> None:
    """NCCL refuses ranks that share a GPU, so all ranks use it only if each has its own."""
    store, own_rank, size = next(dist.rendezvous("env://"))
    # The store of torchrun outlives a restart of the ranks.
    store = dist.PrefixStore(f"edgefuse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    has_own_gpu = int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    store.set(f"nccl/{own_rank}", str(int(has_own_gpu and dist.is_nccl_available())))
    votes = [store.get(f"nccl/{other}") == b"1" for other in range(size)]
    # NCCL starts with the first CUDA tensor that is sent.
    backend = "cpu:gloo,cuda:nccl" if all(votes) else "gloo"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size)


class _Heartbeat:
    """Ends this process when another rank is gone.

    ``torchrun`` does that within one machine. Across machines, NCCL would wait for a dead peer
    until its timeout, and a short timeout would also end a job whose ranks are merely slow to
    load their data. A dead process closes its sockets, which gloo notices at once.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo")
        self._leaving = threading.Event()
        self._failed = self._lost_another = False
        self._thread = threading.Thread(target=self._watch, name="edgefuse-heartbeat", daemon=True)
        self._thread.start()

    def leave(self, *, failed: bool) -> bool:
        """Waits until all are done or one has failed. Returns whether another failed first."""
        self._failed = failed
        self._leaving.set()
        self._thread.join()
        return self._lost_another

    def _watch(self) -> None:
        while True:
            done = self._leaving.wait(_HEARTBEAT_SECONDS)
            failed = done and self._failed
            tally = torch.tensor([done, failed], dtype=torch.int32)
            try:
                dist.all_reduce(tally, group=self._group)
            except RuntimeError:
                self._lost_another = True
                break
            if tally[1]:
                self._lost_another = not failed
                break
            if tally[0] == dist.get_world_size(self._group):
                return
        if not self._leaving.wait(_GRACE_SECONDS):  # the main thread is stuck in a transfer
            print(f"error: {_LOST}", file=sys.stderr, flush=True)
            os._exit(2)
