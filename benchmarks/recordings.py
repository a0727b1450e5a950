"""Shows what `ef.capture` spends on recording, and its memory, when sizes vary a hundredfold.

    python benchmarks/recordings.py

It trains the suite's GINE model on batches of 16 to 1,600 graphs, and needs a GPU.
"""

import argparse
import contextlib
import time
from unittest import mock

import torch
import torch.nn.functional as F
from reporting.markdown import number, table
from suite.jobs import JOBS, Size, molecules
from torch.utils._pytree import tree_map_only

import edgefuse as ef
from edgefuse.cuda_graphs.changing.capacities import Recordings
from edgefuse.cuda_graphs.changing.padded_step import PaddedStep


def make_step():
    model = ef.accelerate(JOBS["GINE batches"](Size(edges=0)).model.cuda())
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def seconds_for(step, batches):
    start = time.perf_counter()
    for batch in batches:
        loss = step(*batch)
    assert loss.isfinite()  # which also waits for the GPU
    return time.perf_counter() - start


@contextlib.contextmanager
def timing(owner, name, seconds):
    original = getattr(owner, name)

    def timed(*args):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = original(*args)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def peak_mib(step, batches):
    """Reserved, since a recording's pool does not count as allocated. Also the seconds."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, seconds = torch.cuda.memory_reserved(), seconds_for(step, batches)
    return (torch.cuda.max_memory_reserved() - held) / 2**20, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=10_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    counts = [round(16 * 100 ** (k / 199)) for k in range(200)]
    batches = tree_map_only(torch.Tensor, torch.Tensor.cuda, list(map(molecules, counts)))
    eager = make_step()
    with ef.use_backend("cuda"):  # builds the kernels
        seconds_for(eager, batches[-1:])
    largest, _ = peak_mib(eager, batches[-1:])
    order = torch.randint(len(batches), (args.batches,)).tolist()
    traces, recordings = [], []
    with timing(PaddedStep, "add_trace", traces), timing(Recordings, "_record", recordings):
        peak, seconds = peak_mib(ef.capture(make_step()), (batches[k] for k in order))
    row = [seconds, sum(traces), sum(recordings), len(recordings), peak, largest]
    header = ["In all, s", "Tracing, s", "Recording, s", "Recordings made", "Peak MiB"]
    print(table([*header, "Largest eager step, MiB"], [list(map(number, row))]))


if __name__ == "__main__":
    main()
