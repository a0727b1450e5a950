"""Work that runs ahead of the training loop."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_ahead(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int, gpus: list[torch.device]
) -> Generator[Result, None, None]:
    """`map` on threads. With none, work for a GPU is still enqueued one job early."""
    if not workers:
        yield from _delayed(map(work, jobs), 1 if gpus else 0)
        return

    def choose_gpu() -> None:
        if gpus:  # a new thread starts on GPU 0
            torch.cuda.set_device(gpus[-1])

    pool = ThreadPoolExecutor(workers, "edgefuse-sampler", choose_gpu)
    try:
        for future in _delayed((pool.submit(work, job) for job in jobs), workers):
            yield future.result()
    finally:
        # On a GPU, the streams can be joined only once nothing more is being enqueued.
        pool.shutdown(wait=bool(gpus), cancel_futures=True)


def _delayed(items: Iterable[Result], count: int) -> Iterator[Result]:
    """Yields each item once `count` later ones have been made."""
    pending: deque[Result] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > count:
            yield pending.popleft()
    while pending:
        yield pending.popleft()
