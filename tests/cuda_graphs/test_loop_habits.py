"""`capture` follows the habits of real loops over batches."""

import functools
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support.random_steps import Model
from support.replays import assert_padding_never_shows, molecules, replayed, training_step, vectors

import edgefuse as ef

pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:edgefuse.accelerate has fused nothing"),
]


def model(*layers):
    return Model(layers or ["batch norm"], "mean pool").double()


def batches(device, count=10, num_graphs=None):
    return [molecules(seed, device, num_graphs) for seed in range(count)]


def test_a_mask_of_training_nodes_on_a_fixed_graph(device):
    data = molecules(0, device)

    def make_step(own, optimizer):
        def step():
            optimizer.zero_grad()
            loss = F.cross_entropy(own(data)[1][mask], data.kind[mask])
            loss.backward()
            optimizer.step()
            return loss

        mask = data.is_known.clone()
        step.mask = mask
        steps.append(step)
        return step

    def loop(step, given, *_):
        for k in range(12):
            steps[-1].mask[k] = k > 5  # a mask that is edited in place is followed
            yield step()

    steps = []
    own = ef.accelerate(model("gcn"))
    assert_padding_never_shows(own, [], device, make_step, lambda *a: list(loop(*a)), most_runs=5)


def test_clipping_a_scheduler_and_a_last_short_batch(device):
    def make_step(own, optimizer):
        def step(batch):
            optimizer.zero_grad()
            own(batch)[0].backward()
            norm = torch.nn.utils.clip_grad_norm_(own.parameters(), 0.1)
            optimizer.step()
            return norm

        return step

    def loop(step, given, _, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # exact in fp32
        optimizer.param_groups[0]["lr"] = 0.25
        for _ in range(4):
            for batch in given:
                yield step(*batch)
                scheduler.step() if batch is given[2] else None

    own = Model(["batch norm"], "mean pool")
    given = [molecules(k, device, n, torch.float32) for k, n in enumerate([6, 6, 6, 6, 6, 3])]
    looped = lambda *a: list(loop(*a))  # noqa: E731
    assert_padding_never_shows(own, given, device, make_step, looped, 6, tolerance=1e-4)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_fp64_keeps_its_precision_under_a_schedule(name, device, monkeypatch):
    def loop(step, given, _, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [(step(*batch), scheduler.step())[0] for batch in given]

    kind = getattr(torch.optim, name)
    if name != "SGD":
        allowed = "_get_capturable_supported_devices"
        monkeypatch.setattr(sys.modules[kind.__mro__[-3].__module__], allowed, lambda **_: [device])
    make = functools.partial(kind, lr=0.01, foreach=True)
    assert_padding_never_shows(
        model("linear"), batches(device), device, loop=loop, tolerance=1e-12, make_optimizer=make
    )


def test_accumulation_with_the_optimizer_outside(device):
    def loop(step, given, _, optimizer):
        for k, batch in enumerate(given):
            step(*batch)
            if k % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return []

    def make_step(own, _):
        return lambda batch: (own(batch)[0] / 3).backward()

    assert_padding_never_shows(model(), batches(device, 22), device, make_step, loop, 9)


@pytest.mark.parametrize("as_flag", [False, True])
def test_accumulation_with_the_optimizer_inside(as_flag, device):
    def make_step(own, optimizer):
        def step(batch, when):
            own(batch)[0].backward()
            if when if as_flag else when % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

        return step

    given = [(b, k % 4 == 3 if as_flag else k) for k, b in enumerate(batches(device, 34))]
    assert_padding_never_shows(model(), given, device, make_step, most_runs=14)


def test_accumulation_by_a_counter_of_its_own(device):
    def make_step(own, optimizer):
        calls = nodes = 0

        def step(batch):
            nonlocal calls, nodes
            calls, nodes = calls + 1, nodes + len(batch.x)
            (own(batch)[0] / (10 + calls)).backward()
            if calls % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
            return calls, nodes

        return step

    assert_padding_never_shows(model(), batches(device, 30), device, make_step, most_runs=13)


def test_a_counter_that_nothing_reads_needs_one_trace(device):
    runs = 0

    def step(x):
        nonlocal runs
        runs += 1
        return x.sum()

    list(map(replayed(step, device), vectors(device, *range(5, 15))))
    assert runs == 4


def test_another_threads_counter_is_left_alone(device):
    state, done = {"seen": 0}, threading.Event()

    def count():
        while not done.is_set():
            kinds.add(type(state["seen"]))
            state["seen"] += 1

    def step(x):
        time.sleep(0.01)
        return x.sum() * ("seen" in state)

    kinds, thread = set(), threading.Thread(target=count)
    thread.start()
    try:
        list(map(replayed(step, device), vectors(device, *range(5, 10))))
    finally:
        done.set()
        thread.join()
    assert kinds == {int}


def test_training_and_evaluation_in_turn(device):
    def make_step(own, optimizer):
        train = training_step(own, optimizer)
        return lambda batch: train(batch) if own.training else own(batch)[1].argmax(1)

    def loop(step, given, own, _):
        return [own.train(k % 4 < 2) and step(*batch) for k, batch in enumerate(given)]

    assert_padding_never_shows(model(), batches(device, 20), device, make_step, loop, 8)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, device):
    own = ef.accelerate(model("gen", "batch norm")).to(device).eval()
    step = replayed(own, device)
    with mode():
        for batch in batches(device):
            torch.testing.assert_close(step(batch), own(batch))
    assert len(step.runner.padded.traces) == 1


def test_autocast(device):
    own = ef.accelerate(Model(["gine", "batch norm"], "mean pool"))

    def make_step(own, optimizer):
        return training_step(torch.autocast(device, torch.bfloat16)(own), optimizer)

    given = [molecules(seed, device, dtype=torch.float32) for seed in range(7)]
    tolerance = 8 * torch.finfo(torch.bfloat16).eps
    assert_padding_never_shows(own, given, device, make_step, tolerance=tolerance)


def test_an_attribute_that_the_step_sets(device):
    holder = torch.nn.Module()

    def step(x):
        holder.doubled = 2 * x
        holder.total = holder.total + len(x)

    holder.total = torch.zeros((), device=device)
    captured, totals = replayed(step, device), []
    for x in vectors(device, 5, 9, 7, 8, 30, 3):
        captured(x)
        totals.append(holder.total)
        assert torch.equal(holder.doubled, 2 * x)
    assert torch.stack(totals).tolist() == [5, 14, 21, 29, 59, 62]
    assert len(captured.runner.padded.traces) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_around_a_compiled_model(dtype):
    def make_step(own, optimizer):
        torch.compiler.reset()
        compiled = torch.compile(own, dynamic=True) if made else own
        made.append(None)
        return training_step(compiled, optimizer)

    made, own = [], ef.accelerate(Model(["gine", "batch norm", "gen"], "mean pool").to(dtype))
    given = [molecules(k, "cuda", n, dtype) for k, n in enumerate([4, 6, 3, 5, 4, 90, 2, 5])]
    tolerance = 1e-4 if dtype == torch.float32 else 1e-9
    runner = assert_padding_never_shows(own, given, "cuda", make_step, tolerance=tolerance)
    assert len(runner.padded.traces[0].program._compiled) == 1


@pytest.mark.gpu
def test_a_batch_that_the_step_moves_to_the_gpu():
    def make_step(own, optimizer):
        return lambda batch: training_step(own, optimizer)(batch.to("cuda"))

    assert_padding_never_shows(model(), batches("cpu"), "cuda", make_step)
