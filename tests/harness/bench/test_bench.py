import contextlib
import dataclasses
import functools
import itertools
import resource
import sys

import pytest
import torch

from edgefuse import timer
from edgefuse.backends import BackendError, record_backends
from edgefuse.graph import Graph
from edgefuse.harness import outputs
from edgefuse.harness.bench import memory_limit, pyg_peer
from edgefuse.harness.bench.floor import floor_bytes
from edgefuse.harness.bench.runner import Benchmark, Failure, Measurement, attempt
from edgefuse.harness.bench.workload import build_workload
from edgefuse.harness.config.model import CONV_TYPES
from edgefuse.harness.data.synthetic import random_graph
from edgefuse.tuning import check
from edgefuse.tuning.workload import Case, Workload, stages_of

MIB = 2**20
CASE = Case("gcn", scope="aggr", mode="train", feature_dim=16, heads=1, amp="none")


def benchmark(device="cpu", **changes):
    edge_index = random_graph(50, 300).edge_index
    edge_index[1, :40] = 7  # a hub
    graph = Graph.from_edge_index(edge_index.to(device), 50)
    return Benchmark(dataclasses.replace(CASE, **changes), graph)


def test_the_median_leaves_out_warm_up_and_resists_an_outlier(monkeypatch):
    now = [0.0]
    durations = iter([9.0, 9.0, 0.003, 0.001, 5.0, 0.002, 0.004])
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(durations)

    timing = timer.measure_time(call, torch.device("cpu"), iters=5, warmup=2)
    assert dataclasses.astuple(timing) == pytest.approx((3, 2, 4))


def test_each_stage_has_its_own_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now[0])

    def first(_):
        now[0] += 0.002
        return 0.005

    def second(seconds):
        now[0] += seconds

    timings = timer.measure_stages([first, second], torch.device("cpu"), iters=3, warmup=1)
    assert [timing.median for timing in timings] == pytest.approx([2, 5])


def test_peak_memory_counts_temporaries_but_not_what_was_there(device):
    held = torch.empty(16 * MIB, dtype=torch.uint8, device=device)

    def call():
        for size in (4, 6, 2):
            first, second = held.new_empty(size * MIB // 2), held.new_empty(size * MIB // 2)
            del first, second

    # The CUDA allocator may round a block up by as much as 1 MiB.
    assert 6 * MIB <= timer.measure_peak_bytes(call, held.device) <= 8 * MIB


@pytest.mark.parametrize(("name", "scope"), list(itertools.product(CONV_TYPES, ["aggr", "layer"])))
@pytest.mark.parametrize("most_edges", [1000, 100], ids=["whole", "sample"])
def test_ours_and_pyg_agree_on_every_conv_type(name, scope, most_edges, device, monkeypatch):
    heads = 2 if name in ("gat", "gat_v2", "gt") else 1
    monkeypatch.setattr(check, "_MAX_MESSAGE_NUMBERS", most_edges * 16 * heads)
    subject = benchmark(device, conv_type=name, scope=scope, heads=heads)
    assert (subject.check.checked_edges == 300) == (most_edges == 1000)
    for backend in ("auto", "pyg"):
        result = subject.measure(backend, iters=2, warmup=0)
        assert isinstance(result, Measurement), result
        assert result.relative_error < 1e-4
        assert result.peak_bytes[0] >= 50 * 16 * 4  # at least the input's gradient


@pytest.mark.parametrize(("name", "scope"), [("gcn", "aggr"), ("gat", "aggr"), ("gt", "layer")])
def test_pyg_runs_with_none_of_our_operations(name, scope):
    subject = benchmark(conv_type=name, scope=scope)
    with record_backends() as ran:
        assert isinstance(subject.measure("pyg", iters=1, warmup=0), Measurement)
    assert not ran


@pytest.mark.parametrize(("name", "scope"), [("gcn", "aggr"), ("gat_v2", "layer")])
def test_compiled_pyg_is_one_graph_compiled_once(name, scope, monkeypatch):
    graphs = []

    def count(graph, _):  # in place of Inductor, which would take a minute
        graphs.append(graph)
        return graph.forward

    compile_with = functools.partial(torch.compile, backend=count, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_with)
    subject = benchmark(conv_type=name, scope=scope, mode="backward")
    result = subject.measure(pyg_peer.COMPILED, iters=2, warmup=0)
    assert isinstance(result, Measurement), result
    assert (result.ran, len(graphs)) == (["pyg_compiled"], 1)


def test_aggregation_alone_splits_the_width_between_the_heads():
    case = dataclasses.replace(CASE, conv_type="gat_v2", heads=4, amp="bf16")
    inputs = build_workload(case, 50, torch.device("cpu")).inputs
    assert [tuple(tensor.shape) for tensor in inputs] == [(50, 4, 4), (50, 4, 4), (4, 4)]
    assert {tensor.dtype for tensor in inputs} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("mode", "passes"),
    [
        ("forward", "forward |"),
        ("backward", "forward | backward |"),
        ("train", "forward backward |"),
    ],
)
def test_a_mode_times_its_passes_apart_or_together(mode, passes):
    seen = []

    def function(_, x):
        seen.append("forward")
        out = x.square()
        if out.requires_grad:
            out.register_hook(lambda _: seen.append("backward"))
        return out

    stages = stages_of(Workload(function, [torch.ones(2, requires_grad=True)], None, 1), None, mode)
    seen.clear()
    timer.run_stages(stages, lambda: seen.append("|"))
    assert seen == passes.split()


def spoil_forward(monkeypatch, spoil):
    forward = Workload.forward
    monkeypatch.setattr(Workload, "forward", lambda *args: spoil(forward(*args)))


@pytest.mark.parametrize(
    "spoil",
    [lambda out: out * 1.01, lambda out: out * torch.nan, lambda out: 2 * out - out.detach()],
    ids=["output", "nan", "gradient"],
)
@pytest.mark.parametrize("backend", ["auto", "pyg"])
@pytest.mark.parametrize("most_edges", [1000, 100], ids=["whole", "sample"])
def test_a_wrong_result_is_not_timed(spoil, backend, most_edges, monkeypatch):
    monkeypatch.setattr(check, "_MAX_MESSAGE_NUMBERS", most_edges * 16)
    subject = benchmark()
    spoil_forward(monkeypatch, spoil)
    assert subject.measure(backend, iters=1, warmup=0).label == "wrong"


def test_a_sample_keeps_the_longest_row(monkeypatch):
    monkeypatch.setattr(check, "_MAX_MESSAGE_NUMBERS", 100 * 16)
    subject = benchmark()
    assert 40 <= subject.check.checked_edges <= 100
    spoil_forward(monkeypatch, lambda out: out.index_fill(0, torch.tensor(7), 0))
    assert subject.measure("auto", iters=1, warmup=0).label == "wrong"


def test_only_sums_in_half_precision_excuse_a_large_error(monkeypatch):
    subject = benchmark(amp="bf16")
    spoil_forward(monkeypatch, lambda out: out * 1.1)
    assert subject.measure("auto", iters=1, warmup=0).label == "wrong"
    assert subject.measure("pyg", iters=1, warmup=0).relative_error == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (torch.OutOfMemoryError("9 GiB"), Failure("out of memory", "an allocation did not fit")),
        (BackendError("no gt"), Failure("unsupported", "no gt")),
        (KeyError("x"), Failure("failed", "KeyError: 'x'")),
        (
            RuntimeError("inductor raised:\nwhy\nmore"),
            Failure("failed", "RuntimeError: inductor raised: why"),
        ),
    ],
)
def test_a_backend_that_cannot_run_gives_its_reason(error, failure, monkeypatch):
    def fail(_):
        raise error

    subject = benchmark()
    spoil_forward(monkeypatch, fail)
    assert subject.measure("auto", iters=1, warmup=0) == failure


@pytest.mark.skipif(sys.platform != "linux", reason="other systems swap instead")
def test_main_memory_runs_out_with_a_label_and_not_a_kill(monkeypatch):
    monkeypatch.setattr(memory_limit, "_free_bytes", lambda: 256 * MIB)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cpu = torch.device("cpu")
    failure = attempt(lambda: [torch.empty(50 * MIB) for _ in range(4)], cpu)
    assert failure.label == "out of memory"
    assert len(attempt(lambda: torch.empty(MIB), cpu)) == MIB
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@pytest.mark.parametrize(
    ("changes", "forward_tensors", "backward_tensors"),
    [
        ({}, 2, 2),
        ({"amp": "bf16"}, 1, 1),
        ({"conv_type": "gt", "heads": 4}, 4, 8),
        ({"conv_type": "gat_v2", "heads": 4}, 3, 6),
        ({"conv_type": "gat_v2", "heads": 4, "scope": "layer"}, 12, 24),
    ],
)
def test_the_floor_moves_each_node_tensor_once(changes, forward_tensors, backward_tensors):
    tensor, indices = 50 * 16 * 4, (300 + 51) * 4
    expected = (forward_tensors * tensor + indices, backward_tensors * tensor + indices)
    assert floor_bytes(dataclasses.replace(CASE, **changes), 50, 300) == expected


def test_earlier_results_are_kept_under_one_new_number(tmp_path):
    for name in ("a.csv", "a.html", "a.1.html"):
        (tmp_path / name).write_text(name)
    outputs.keep_earlier(tmp_path / "a.csv", tmp_path / "a.html", tmp_path / "absent")
    kept = {path.name: path.read_text() for path in tmp_path.glob("a.?.*")}
    assert kept == {"a.1.html": "a.1.html", "a.2.csv": "a.csv", "a.2.html": "a.html"}


@pytest.mark.parametrize(("device_ms", "host_ms"), [(0.1, 0.05), (0.1, 1.5), (5, 1), (50, 1)])
def test_device_time_leaves_out_a_slow_host(monkeypatch, device_ms, host_ms):
    clock = {"host": 0.0, "device": 0.0}  # the device starts work no sooner than it is queued

    def queue(milliseconds):
        clock["device"] = max(clock.values()) + milliseconds

    def call():
        clock["host"] += host_ms
        queue(device_ms)

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = max(clock.values())

        def query(self):
            return self.time <= clock["host"]

        def synchronize(self):
            clock["host"] = max(clock["host"], self.time)

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: queue(cycles / 2e6))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    assert timer.measure_device_time(call, torch.device("cuda")) == pytest.approx(device_ms)
