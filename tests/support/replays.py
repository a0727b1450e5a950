"""Runs a training loop twice, plainly and padded, and compares all that it leaves behind."""

import copy
import math
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only
from torch_geometric.data import Batch, Data

from edgefuse.cuda_graphs.changing.capacities import PaddedRecording
from edgefuse.cuda_graphs.step import Runner

WIDTH = 4


def molecules(seed, device, num_graphs=None, dtype=torch.float64):
    """A PyG batch of small graphs. Every node has an incoming edge but the first of each."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=dtype)

    graphs = []
    for n in integers(3, 9, num_graphs or int(integers(3, 9))).tolist():
        extra = int(integers(1, 6))
        chain = torch.stack([torch.arange(n - 1), torch.arange(1, n)])
        edge_index = torch.cat(
            [chain, torch.stack([integers(0, n, extra), integers(1, n, extra)])], 1
        )
        graphs.append(
            Data(
                x=normal(n, WIDTH),
                edge_index=edge_index,
                edge_attr=normal(edge_index.size(1), WIDTH),
                edge_type=integers(0, 3, edge_index.size(1)),
                kind=integers(0, WIDTH, n),
                is_known=(integers(0, 2, n) > 0).index_fill(0, torch.tensor([0]), True),
                y=integers(0, WIDTH, 1),
                name=f"molecule {seed}",
            )
        )
    return Batch.from_data_list(graphs).to(device)


def vectors(device, *lengths):
    return [torch.randn(n, dtype=torch.float64).to(device) for n in lengths]


def replayed(step, device, warmup=3):
    """`ef.capture`, but it pads on the CPU too, and with the worst that padding could hold."""
    runner = Runner(step, None, warmup, on_cpu=device == "cpu")
    load = PaddedRecording.load

    def poisoned_load(recording, *args):
        for buffer in recording.inputs:
            buffer.fill_(math.nan if buffer.is_floating_point() else 2**30)
        load(recording, *args)

    def captured(*args, **kwargs):
        with (
            mock.patch.object(PaddedRecording, "load", poisoned_load),
            mock.patch("edgefuse.cuda_graphs.changing.capacities.RECORDING_WORK", 0),
        ):
            return runner.run((args, kwargs))

    captured.runner = runner
    return captured


def training_step(model, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        loss, *rest = out if isinstance(out := model(*batch), tuple) else (out,)
        loss.backward()
        optimizer.step()
        return loss, *rest

    return step


def assert_padding_never_shows(
    model,
    batches,
    device,
    make_step=training_step,
    loop=None,
    most_runs=4,
    tolerance=1e-9,
    make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.5),
):
    """`most_runs` bounds how often the step's Python ran. Returns the runner."""
    results = []
    for is_padded in (False, True):
        own = copy.deepcopy(model).to(device)
        optimizer = make_optimizer(own.parameters())
        step, runs = make_step(own, optimizer), []

        def counted(*args, step=step, runs=runs, **kwargs):
            runs.append(None)
            return step(*args, **kwargs)

        call = replayed(counted, device) if is_padded else step
        given = [each if isinstance(each, tuple) else (each,) for each in copy.deepcopy(batches)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outputs = loop(call, given, own, optimizer) if loop else [call(*each) for each in given]
        gradients = [each.grad for each in own.parameters()]
        state = [
            {k: v.double().cpu() for k, v in each.items()} for each in optimizer.state.values()
        ]
        outputs = tree_map_only(Data, Data.to_dict, outputs)
        results.append((outputs, own.state_dict(), gradients, state))
    said = [str(each.message) for each in caught if "runs eagerly" in str(each.message)]
    assert not said, said
    assert len(runs) <= most_runs, call.runner.padded.why_not
    plain, padded = results
    torch.testing.assert_close(padded, plain, atol=tolerance, rtol=tolerance)
    return call.runner
