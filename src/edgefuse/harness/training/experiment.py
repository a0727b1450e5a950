"""What ``gnn-train`` does: a run for each split and seed, then their mean and deviation."""

import itertools
import math
import statistics
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from edgefuse.harness import ranks
from edgefuse.harness.config.device import activate_device, gpu_name, select_device
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.versions import package_versions
from edgefuse.harness.data.loading import Loaded, check_fit, load
from edgefuse.harness.models.importing import import_model
from edgefuse.harness.ranks import say, warn
from edgefuse.harness.storage.formats import write_json
from edgefuse.harness.storage.resume import check_resumable, check_state
from edgefuse.harness.storage.run_folder import ProfileFolder, RunFolder
from edgefuse.harness.trainers.metrics import LABELS, metric_key
from edgefuse.harness.training.attribution import Attribution
from edgefuse.harness.training.plot import plot_curves
from edgefuse.harness.training.profiling import Tracer
from edgefuse.harness.training.run import Outcome, Run

# With the values that ask for nothing.
_LOADER_KEYS: dict[str, tuple[object, ...]] = {
    "batch_size": (None, 1),
    "num_workers": (0,),
    "pin_memory": (False,),
    "cache_mib": (0,),
    "keep_on_host": (None,),
}


class Setup(NamedTuple):
    """The device and the data, which experiments that differ in their model may share."""

    device: torch.device
    loaded: Loaded

    @classmethod
    def of(cls, configs: Configs) -> "Setup":
        model, dataset, settings = configs.model, configs.dataset, configs.training.training
        check_fit(model, dataset, settings)
        if model.is_own:
            import_model(model.architecture)  # a mistake there should not wait for the data
        device = ranks.own_device(select_device(settings.device, model.backends), settings.device)
        activate_device(device)
        if model.is_own and "self_loops" not in dataset.dataset.model_fields_set:
            dataset = dataset.with_dataset(self_loops=False)  # PyG's layers add their own
        return cls(device, load(dataset, settings, device, infer_undirected=model.infer_undirected))


class Experiment:
    """Building one loads the data and builds the first run, and writes no file."""

    def __init__(self, configs: Configs, setup: Setup | None = None) -> None:
        settings = configs.training.training
        self.device, (self._data, self._checksum, splits, dataset) = setup or Setup.of(configs)
        self.configs = replace(configs, dataset=dataset)
        self._plan = list(itertools.product(splits, settings.seeds or [settings.seed]))
        self.run = self._build_run(*self._plan[0])
        if len(self._plan) == 1:
            self.configs = self.run.configs
        self._backends = set(self.run.backends)

    def describe(self, configs: Configs | None = None) -> dict[str, Any]:
        """The content of ``run.json``, for the experiment or for one of its runs."""
        configs = configs or self.configs
        settings = configs.training.training
        return {
            "seed": settings.seeds or settings.seed,
            "device": str(self.device),
            "gpu_name": gpu_name(self.device),
            "ranks": ranks.count(),
            "threads": torch.get_num_threads(),
            "backends": sorted(self._backends),
            "versions": package_versions(),
            "data_checksum": self._checksum,
            "config": configs.dump(),
        }

    def prepare_to_resume(self, folder: RunFolder) -> None:
        """A folder that is refused is left as it is."""
        ranks.from_main(lambda: self._check_folder(folder))

    def _check_folder(self, folder: RunFolder) -> None:
        is_extended = check_resumable(folder, self.describe(), self.configs)
        for split, seed in self._plan:
            own = folder.member(split, seed) if len(self._plan) > 1 else folder
            check_state(own, self.configs.for_run(split, seed), self._checksum)
        if is_extended:  # these would describe the shorter run until the longer one ends
            folder.summary.unlink(missing_ok=True)
            folder.plot.unlink(missing_ok=True)

    def train(self, folder: RunFolder, *, record_snapshots: bool) -> None:
        """Each run goes on from its saved state, where the folder has one."""
        say(f"{self.run.describe()}; writing to {folder.path}")
        settings = self.configs.training.training
        idle = [key for key, unset in _LOADER_KEYS.items() if getattr(settings, key) not in unset]
        if idle and not self.run.in_batches:
            warn(
                f"{', '.join(idle)}: no effect, because the whole graph is one batch; "
                "training.num_neighbors turns sampling on"
            )
        if record_snapshots and self.device.type != "cuda":
            warn("--record-snapshots records CUDA memory, and this run is on the CPU")
            record_snapshots = False
        write_json(folder.description, self.describe())
        several = len(self._plan) > 1
        outcomes: list[Outcome] = []
        for index, (split, seed) in enumerate(self._plan):
            if index:
                del self.run  # so that the device never holds two
                self.run = self._build_run(split, seed)
            own = folder.member(split, seed) if several else folder
            outcomes.append(self.run.train(own, member=several, record_snapshots=record_snapshots))
            self._backends |= self.run.backends
            if several:
                write_json(own.description, self.describe(self.run.configs))
        write_json(folder.description, self.describe())
        if ranks.is_main():
            self._summarize(folder, outcomes)

    def profile(self, folder: ProfileFolder, steps: int) -> None:
        """Trace the first run's training steps, with no validation between them."""
        say(self.run.describe())
        write_json(folder.description, self.describe(self.run.configs))
        tracer = Tracer(self.configs.training.profiler, folder.path, self.device)
        trainer = self.run.trainer
        with ExitStack() as stack:
            if self.configs.model.is_own:
                attribution = Attribution(trainer.model.train())
                stack.enter_context(attribution.watching())
                next(trainer.steps())
                attribution.label_kernels()
            after_step = stack.enter_context(tracer.tracing()) if ranks.is_main() else None
            trainer.train(math.ceil(steps / trainer.steps_per_epoch), after_step)
        say(f"{tracer.table}\ntraces are in {folder.path}; open one in Perfetto or TensorBoard")

    def _build_run(self, split: int, seed: int) -> Run:
        return Run(self.configs.for_run(split, seed), self._data, self._checksum, self.device)

    def _summarize(self, folder: RunFolder, outcomes: list[Outcome]) -> None:
        runs = [outcome.figures for outcome in outcomes]
        keys = [key for key in runs[0] if key.startswith(("val_", "test_", "epoch_time"))]
        columns = {key: [run[key] for run in runs if key in run] for key in keys}
        mean = {key: statistics.fmean(values) for key, values in columns.items()}
        std = {key: statistics.stdev(v) if len(v) > 1 else None for key, v in columns.items()}
        metric = metric_key(self.run.task)
        write_json(folder.summary, {"metric": metric, "mean": mean, "std": std, "runs": runs})

        result = f"test {LABELS[metric]} {mean[f'test_{metric}']:.4f}"
        if len(runs) > 1:
            result += f" +/- {std[f'test_{metric}']:.4f} over {len(runs)} runs"
            say(result)
        title = f"{self.configs.model.name} on {self.configs.dataset.dataset.name}: {result}"
        curves = [(outcome.rows, outcome.best) for outcome in outcomes]
        plot_curves(folder.plot, title, self.run.shown_keys, curves)
