"""The suite of whole models, and its tables. Times here are made up, or only have to exist."""

import functools
import warnings

import pytest
import torch
from support.replays import replayed

import edgefuse as ef

H100, CPU = "NVIDIA H100 80GB HBM3", "CPU with 2 threads"
SHRINK = 200


@pytest.fixture
def step_of(part):
    steps = part("reporting.steps")

    def make(model, mode, precision="fp32", scale=1):
        family = next(name for name, models in steps.FAMILIES.items() if model in models)
        return steps.Step(family, model, precision, mode, scale)

    return make


@pytest.fixture
def save(part, step_of, tmp_path):
    store = part("reporting.store")

    def add(model, mode, ms=None, hardware=H100, scale=1, **fields):
        result = part("reporting.steps").StepResult(ms, **fields)
        store.StepStore(tmp_path).add(
            store.Machine(hardware, "v0"), step_of(model, mode, scale=scale), result
        )

    return add


@pytest.fixture
def measure(part, step_of):
    def run(device, *key):
        setup = part("reporting.worker").Setup(device, shrink=SHRINK)
        module, threads = part("reporting.measure_step"), torch.get_num_threads()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = module.prepare(setup, step_of(*key))
            torch.set_num_threads(threads)
            return result if result.failure else module.measure(setup, step_of(*key))

    return run


@pytest.mark.slow
def test_a_step_that_never_warms_up_costs_only_its_own_case(part, step_of):
    worker, step = part("reporting.worker"), step_of("Small GCN", "pyg")
    with worker.Worker(worker.Setup("cpu", shrink=10, patience=0)) as process:
        assert process.prepare_step(step).failure == "timed out"
        assert process.machine().hardware.startswith("CPU")


def test_each_model_is_in_one_family(part):
    assert list(part("suite.jobs").JOBS) == part("reporting.steps").MODELS


@pytest.mark.slow
@pytest.mark.parametrize("family", range(6))
def test_every_model_gives_pygs_gradient(part, measure, device, family):
    mode = "edgefuse captured" if device == "cuda" else "edgefuse"
    for model in list(part("reporting.steps").FAMILIES.values())[family]:
        result = measure(device, model, mode)
        assert not result.failure, model
        assert min(result.ms, result.mib) > 0
        assert result.error < 1e-3


def test_a_wrong_gradient_gets_no_time(measure, monkeypatch):
    def wrong(model, optimize):
        model.layers[0].lin.weight.register_hook(lambda grad: 2 * grad)
        return model

    monkeypatch.setattr(ef, "accelerate", wrong)
    result = measure("cpu", "GCN", "edgefuse")
    assert (result.ms, result.failure) == (None, "wrong result")


@pytest.mark.parametrize("model", ["GCN", "SAGE"])
def test_sparse_pyg_computes_the_same(part, model):
    job = part("suite.jobs").JOBS[model](part("suite.jobs").Size(edges=500))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dense, sparse = (
            part("reporting.measure_step").Training(*job, "fp32", mode).gradient()
            for mode in ("pyg", "pyg sparse")
        )
    assert (sparse - dense).norm() < 1e-5 * dense.norm()


@pytest.mark.slow
def test_a_step_that_is_not_replayed_does_not_pass_as_captured(part, measure, monkeypatch):
    monkeypatch.setattr(ef, "capture", lambda step, optimizer: replayed(step, "cpu"))
    assert measure("cpu", "GINE batches", "edgefuse captured").error < 1e-3
    monkeypatch.setattr("suite.networks.global_mean_pool", lambda x, _, n: x[:n] * x.median(0)[0])
    assert measure("cpu", "GINE batches", "edgefuse captured").failure == "failed"


def test_best_stands_against_best_and_losses_are_named(part, save, tmp_path):
    for mode, ms, mib in [("pyg", 20, 90), ("pyg compiled", 6, 40), ("pyg captured", 4, 80)]:
        save("GCN", mode, ms, mib=mib)
    save("GCN", "edgefuse", 8, mib=10)
    save("GCN", "edgefuse captured", 0.5, mib=30)
    save("SAGE", "pyg", 5, mib=10)
    save("SAGE", "pyg sparse", 1, mib=10)
    save("SAGE", "pyg compiled", failure="crashed")
    save("SAGE", "edgefuse", 2, mib=40)
    save("SAGE", "edgefuse", 22, scale=10, mib=360)
    save("SAGE", "edgefuse", 0.1, hardware=CPU)
    blocks = part("reporting.page").blocks(tmp_path)
    assert "| PyG's common layers | **2.00×** | 0.50× | 100% | 2.50× |" in blocks["gpu-headline"]
    assert "| GCN | fp32 | 4.00, captured | 0.50, captured | 8.00× |" in blocks["gpu-best-modes"]
    assert [line.split(":** ")[1] for line in blocks["gpu-losses"].splitlines()] == [
        "SAGE (0.50×).",
        "GCN (0.75×); SAGE (0.50×).",
        "SAGE (400%).",
    ]
    assert "| crashed |" in blocks["gpu-steps"]
    assert "| SAGE | 22.0 | 11.0× | 360 | 9.00× |" in blocks["gpu-growth"]
    assert "cpu-headline" not in blocks


def test_the_chart_shows_each_familys_lead(part, save, documents, tmp_path):
    page = part("reporting.page")
    for mode, ms in [("pyg", 7), ("edgefuse", 1)]:
        save("GCN", mode, ms)
    page.rewrite(tmp_path, tmp_path)
    assert "7.00×" in (tmp_path / page.CHART).read_text()


def test_a_process_takes_all_modes_of_one_side_and_compiles_with_the_others(
    part, step_of, monkeypatch
):
    waves, result, log = part("reporting.waves"), part("reporting.steps").StepResult, []
    monkeypatch.setattr(waves.Worker, "prepare_step", lambda *_: result())
    monkeypatch.setattr(waves.Worker, "measure_step", lambda *call: log.append(call) or result(1))
    modes = ["pyg compiled", "pyg", "pyg sparse", "edgefuse", "edgefuse compiled"]
    steps = [step_of("GCN", mode) for mode in modes]
    assert dict(waves.measure_steps(None, steps, jobs=2)) == dict.fromkeys(steps, result(1))
    assert [step.way for _, step in log] == ["", "", " sparse", " compiled", " compiled"]
    assert len({(worker, step.is_ours) for worker, step in log}) == 2


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")]
)
def test_either_way_to_run_out_of_memory_gets_another_try(error, measure, part, monkeypatch):
    def crowded(*_):
        raise error

    monkeypatch.setattr(part("reporting.measure_step").Training, "warm_up", crowded)
    assert measure("cpu", "GCN", "pyg").failure == "out of memory"


def test_a_step_that_is_crowded_out_is_measured_alone(part, step_of, monkeypatch):
    waves, result = part("reporting.waves"), part("reporting.steps").StepResult
    fits, shares, never = steps = [step_of(model, "pyg") for model in ("GCN", "SAGE", "PNA")]

    def measure_wave(_, wave):
        fitting = [fits] if len(wave) > 1 else [fits, shares]
        return [
            (s, result(1) if s in fitting else result(failure="out of memory")) for (s,) in wave
        ]

    monkeypatch.setattr(waves, "_measure_wave", measure_wave)
    found = [(step, each.ms) for step, each in waves.measure_steps(None, steps, jobs=3)]
    assert found == [(fits, 1), (shares, 1), (never, None)]


def test_the_headline_is_held_to_its_lead_and_memory(part, save, monkeypatch, tmp_path):
    regression, now = part("regression"), {"pyg compiled": (12, 9), "edgefuse captured": (4, 5)}
    machine, result = (
        part("reporting.store").Machine(H100, "v0"),
        part("reporting.steps").StepResult,
    )
    monkeypatch.setattr(regression.Worker, "machine", lambda _: machine)

    def measure_steps(_, steps, __):
        return [(step, result(now[step.mode][0], mib=now[step.mode][1])) for step in steps]

    monkeypatch.setattr(regression, "measure_steps", measure_steps)
    flags = ["--only", "steps", "--device", "cuda", "--results", str(tmp_path)]
    check = functools.partial(regression.main, flags)
    with pytest.raises(SystemExit, match="no steps for NVIDIA"):
        check()
    for mode, ms in [("pyg", 9), ("pyg compiled", 6), ("edgefuse", 4), ("edgefuse captured", 2)]:
        save("GCN", mode, ms, mib=5)
    check()  # a machine that is twice as slow for both
    now["edgefuse captured"] = (6, 6)
    with pytest.raises(SystemExit, match=r"(?s)captured is 1\.50× slower.*takes 1\.20× the memory"):
        check()
