"""The ways of running one model's training step, each checked against the first and timed."""

import gc
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.errors import is_out_of_memory
from edgefuse.harness.bench.memory_limit import within_free_memory
from edgefuse.harness.bench.pyg_peer import adjacency_matrix
from edgefuse.harness.bench.runner import Failure, attempt
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.training import OptimizerSettings, SchedulerSettings
from edgefuse.harness.models.own import AS_WRITTEN, OwnModel
from edgefuse.harness.trainers.replay import EAGER_STEPS
from edgefuse.harness.training.experiment import Setup
from edgefuse.harness.training.run import Run
from edgefuse.nn import fusion_report
from edgefuse.timer import Timing, measure_peak_bytes, measure_time

# The eager ones, the one that records, and a replay.
_CHECKED_STEPS = EAGER_STEPS + 2
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.15


class Contender(NamedTuple):
    is_ours: bool
    is_compiled: bool = False
    is_replayed: bool = False
    is_sparse: bool = False


CONTENDERS = {
    "pyg": Contender(False),
    "pyg_sparse": Contender(False, is_sparse=True),
    "pyg_compiled": Contender(False, is_compiled=True),
    "edgefuse": Contender(True),
    "edgefuse_compiled": Contender(True, is_compiled=True),
    "edgefuse_replayed": Contender(True, is_replayed=True),
    "edgefuse_compiled_replayed": Contender(True, is_compiled=True, is_replayed=True),
}


@dataclass(frozen=True)
class Result:
    timing: Timing
    peak_bytes: int
    warmup_seconds: float
    # None for the one that the others are checked against.
    relative_error: float | None
    # By layer, what ran as written and why.
    not_fused: dict[str, str]


class ModelBenchmark:
    """Building one takes a step, so that an error in the model's code keeps its traceback."""

    def __init__(self, configs: Configs) -> None:
        self._setup = Setup.of(configs)
        self.device, settings = self._setup.device, configs.training.training
        configs = replace(configs, dataset=self._setup.loaded.dataset)
        self._configs = configs.for_run(self._setup.loaded.splits[0], settings.seed)
        self._reference: tuple[Tensor, Tensor] | None = None
        self.reference_name: str | None = None
        self.tolerance = _HALF_TOLERANCE if settings.use_amp else _TOLERANCE
        try:
            self._take_a_step("pyg")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.description = ""
        if not self.description:
            self._take_a_step("edgefuse")

    def _take_a_step(self, name: str) -> None:
        with within_free_memory() if self.device.type == "cpu" else nullcontext():
            run = self._build(CONTENDERS[name], self._configs)
            run.trainer.model.train()
            next(run.trainer.steps())
        self.description, self._in_batches = run.describe_data(), run.in_batches

    def measure(self, name: str, *, iters: int, warmup: int) -> Result | Failure:
        contender = CONTENDERS[name]
        if contender.is_replayed and self.device.type != "cuda":
            return Failure("unavailable", "a replay needs a GPU")
        if contender.is_sparse and (self._in_batches or not self._configs.model.is_own):
            return Failure("unsupported", "it is for your own model, on the whole graph")
        with warnings.catch_warnings():
            # Such a step would pass for a replayed one.
            warnings.filterwarnings("error", "the step runs ", RuntimeWarning)
            warnings.filterwarnings("ignore", "Sparse ")
            result = attempt(lambda: self._measure(name, iters, warmup), self.device)
        if contender.is_sparse and isinstance(result, Failure) and result.label != "out of memory":
            return Failure("unsupported", f"the model does not run on it: {result.reason}")
        return result

    def _measure(self, name: str, iters: int, warmup: int) -> Result | Failure:
        """It is timed first, so that its warm-up finds nothing compiled by the check."""
        result = self._time(CONTENDERS[name], iters, warmup)
        found = self._loss_and_gradient(CONTENDERS[name])
        if self._reference is None:
            self._reference, self.reference_name = found, name
            return result
        errors = [
            (own - reference).norm() / reference.norm().clamp(min=1e-30)
            for own, reference in zip(found, self._reference, strict=True)
        ]
        if not (error := float(torch.stack(errors).max())) <= self.tolerance:  # or NaN
            return Failure("wrong", f"it differs from {self.reference_name} by {error:.1e}")
        return replace(result, relative_error=error)

    def _time(self, contender: Contender, iters: int, warmup: int) -> Result:
        run = self._build(contender, self._configs)
        run.trainer.model.train()
        seconds = run.first_pass_seconds + self._seconds(run.trainer.steps(), EAGER_STEPS)
        run.trainer.model.zero_grad()  # so that nothing of an earlier step is freed in the next
        steps = run.trainer.steps()
        # A replay allocates nothing. It keeps what this step, which records it, has used.
        start = time.perf_counter()
        peak = measure_peak_bytes(lambda: next(steps), self.device)
        seconds += time.perf_counter() - start if contender.is_replayed else 0
        seconds += self._seconds(steps, warmup)
        timing = measure_time(lambda: next(steps), self.device, iters=iters, warmup=0)
        model, report = run.trainer.model, {}
        if isinstance(model, OwnModel) and contender.is_ours and not contender.is_compiled:
            report = fusion_report(model.net)
        not_fused = {
            name or run.configs.model.name: state
            for name, state in report.items()
            if state != "fused"
        }
        return Result(timing, peak, seconds, None, not_fused)

    def _seconds(self, steps: Iterator[Tensor], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            next(steps)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def _loss_and_gradient(self, contender: Contender) -> tuple[Tensor, Tensor]:
        """Of the last of a few steps, which depends on those before it.

        Dropout is off, since its masks differ. Adam would blow up the rounding of a zero gradient.
        """
        training = self._configs.training.with_training(clip_grad_norm=1.0)
        training = training.model_copy(update={"optimizer": OptimizerSettings(name="sgd")})
        dataset = self._configs.dataset.with_dataset(feature_dropout=0.0)
        trainer = self._build(contender, Configs(dataset, self._configs.model, training)).trainer
        trainer.model.eval()
        steps = trainer.steps()
        for seed in range(_CHECKED_STEPS):
            torch.manual_seed(seed)  # for the pairs that link prediction draws
            loss = next(steps)
        gradients = [
            (torch.zeros_like(each) if each.grad is None else each.grad).flatten()
            for each in trainer.model.parameters()
        ]
        return loss.double().cpu(), torch.cat(gradients).double().cpu()

    def _build(self, contender: Contender, configs: Configs) -> Run:
        gc.collect()  # the contender before may hold a recording
        training = configs.training.with_training(cuda_graph=contender.is_replayed, profile=False)
        training = training.model_copy(update={"scheduler": SchedulerSettings()})
        backend = None if contender.is_ours else AS_WRITTEN
        model = configs.model.with_flags(conv_type=None, backend=backend)
        configs, loaded = Configs(configs.dataset, model, training), self._setup.loaded
        run = Run(configs, loaded.data, loaded.checksum, self.device)
        if contender.is_compiled:
            torch.compiler.reset()
            run.trainer.model.compile()
        if contender.is_sparse:
            edges: dict[str, Any] = run.task.edge_tensors
            weights = edges.pop("edge_weight", None)
            edges["edge_index"] = adjacency_matrix(
                edges["edge_index"], len(run.task.features), weights
            )
        return run
