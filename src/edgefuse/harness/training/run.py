"""One run: a split and a seed, trained into a folder with whatever watches it."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from edgefuse.backends import record_backends
from edgefuse.distributed import PartitionedGraph
from edgefuse.errors import InputError, blame
from edgefuse.harness import ranks
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.data.link_task import LinkTask
from edgefuse.harness.data.loading import place_task, with_class_weights
from edgefuse.harness.data.partitioned import DataPart
from edgefuse.harness.data.task import Task
from edgefuse.harness.ranks import say, warn
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.tracking import Tracker
from edgefuse.harness.trainers.building import build_model
from edgefuse.harness.trainers.graphs import GraphTrainer
from edgefuse.harness.trainers.links import LinkTrainer
from edgefuse.harness.trainers.metrics import metric_key
from edgefuse.harness.trainers.replay import settle_replay
from edgefuse.harness.trainers.sampled import SampledTrainer
from edgefuse.harness.trainers.trainer import Trainer
from edgefuse.harness.training.display import describe_scores, showing_progress
from edgefuse.harness.training.loop import Loop, Row, monitored_key
from edgefuse.harness.training.profiling import Tracer, recording_memory

_TRAINERS: dict[type, Any] = {Task: Trainer, LinkTask: LinkTrainer, GraphTask: GraphTrainer}


@dataclass(frozen=True)
class Outcome:
    rows: list[Row]
    best: Row
    # The run's entry in summary.json.
    figures: dict[str, Any]


class Run:
    """Building one finds every mistake that can be found before training, and writes no file."""

    def __init__(
        self, configs: Configs, data: Data | DataPart, checksum: str, device: torch.device
    ) -> None:
        self.configs, self._checksum = configs, checksum
        self.split, self.seed = configs.dataset.dataset.split, configs.training.training.seed
        settings = configs.training.training
        with blame(configs.dataset.origin):
            self.task = place_task(data, configs.dataset, settings, device)
        self.in_batches = bool(settings.num_neighbors) or isinstance(self.task, GraphTask)
        if not (self.in_batches or isinstance(data, DataPart)):
            self.task = replace(self.task, graph=self.task.graph.optimize())
        torch.manual_seed(self.seed)
        model = build_model(configs.model, self.task, is_sampled=bool(settings.num_neighbors))
        with blame(configs.training.origin):
            self.task = with_class_weights(self.task, settings)
            trainer_type = SampledTrainer if settings.num_neighbors else _TRAINERS[type(self.task)]
            training = settle_replay(
                configs.training, configs.model.backends, in_batches=self.in_batches
            )
            self.trainer: Trainer = trainer_type(model, self.task, training)
            self.monitor = monitored_key(self.trainer, configs.dataset.dataset)
        start = time.perf_counter()
        with record_backends() as ran:
            scores = self.trainer.evaluate("val")  # a backend that cannot run this model says so
        self.first_pass_seconds = time.perf_counter() - start  # with the kernels that it has built
        if self.monitor not in scores:
            raise InputError(f"training.monitor: {self.monitor} needs both classes in that split")
        self.backends = set(ran) or {configs.model.backend or "auto"}

    @property
    def shown_keys(self) -> list[str]:
        """The scores that are printed along the way, and plotted."""
        keys = ["loss", metric_key(self.task), self.monitor.removeprefix("val_")]
        return list(dict.fromkeys(keys))

    def describe_data(self) -> str:
        graph = self.task.graph
        nodes, edges, cut = graph.num_dst, graph.num_edges, ""
        if isinstance(graph, PartitionedGraph):
            nodes, edges = graph.total_nodes, graph.total_edges
            cut = f" (rank 0 has {graph.num_dst:,} nodes and a halo of {len(graph.halo):,})"
        if isinstance(self.task, GraphTask):
            cut = f" in {self.task.num_graphs:,} graphs"
        if isinstance(self.task, LinkTask):
            val, test = (self.task.links[part].size(1) for part in ("val", "test"))
            cut = f", without the {val:,} validation and {test:,} test links"
        return f"{self.configs.dataset.dataset.name}: {nodes:,} nodes, {edges:,} edges{cut}"

    def describe(self) -> str:
        columns = self.task.record.encoding.describe() if self.task.record else []
        convs = {layer.conv_type for layer in self.configs.model.blocks}
        if self.task.edge_weights and convs & {"min_aggr", "max_aggr"}:
            columns.append("min_aggr and max_aggr take no account of edge weights")
        return "".join(f"{line}\n" for line in columns) + (
            f"{self.describe_data()}; backend {'+'.join(sorted(self.backends))} "
            f"on {self.trainer.device}{f', {ranks.count()} ranks' if ranks.count() > 1 else ''}"
        )

    def loop(self, folder: RunFolder) -> Loop:
        origin = {
            "config": self.configs.dump(),
            "data": self.task.record and self.task.record.dump(),
            "data_checksum": self._checksum,
        }
        return Loop(self.trainer, folder, self.monitor, origin)

    def train(self, folder: RunFolder, *, member: bool, record_snapshots: bool) -> Outcome:
        """``member`` says that this is one of several runs, which need names of their own."""
        trainer, name = self.trainer, f"split {self.split}, seed {self.seed}"
        with ExitStack() as stack:
            ran = stack.enter_context(record_backends())
            loop = self.loop(folder)
            if loop.rows:
                state = "already finished" if loop.finished else "resuming"
                say(f"{name}: {state} after epoch {trainer.epochs_done}")
            tracker = stack.enter_context(Tracker())
            after_step = None
            if not loop.finished and ranks.is_main():
                self._start_tracking(tracker, loop.rows, suffix=folder.path.name if member else "")
                after_step = self._start_profiling(stack, folder, member, record_snapshots)
            show = stack.enter_context(
                showing_progress(name, trainer.settings, trainer.epochs_done, self.shown_keys)
            )

            def on_row(row: Row) -> None:
                show(row)
                tracker.log_metrics(row, step=int(row["epoch"]))

            scores = loop.run(after_step, on_row)
            tracker.log_metrics({k: v for k, v in scores.items() if not k.startswith("val_")})
            tracker.log_file(folder.history)
        self.backends |= ran

        seconds = statistics.median(row["epoch_time"] for row in loop.rows)
        unit = "a step" if trainer.steps_per_epoch == 1 else "an epoch"
        say(
            f"{name}: test {describe_scores(scores, 'test')} with the weights of epoch "
            f"{scores['best_epoch']} of {trainer.epochs_done} "
            f"(validation {describe_scores(scores, 'val', self.shown_keys)}); "
            f"{seconds * 1e3:.2f} ms {unit}"
        )
        figures = {"split": self.split, "seed": self.seed, "epochs": trainer.epochs_done}
        return Outcome(loop.rows, loop.best, {**figures, **scores, "epoch_time": seconds})

    def _start_tracking(self, tracker: Tracker, earlier: list[Row], suffix: str) -> None:
        comet = self.configs.training.comet_ml
        if comet is None:
            return
        name = " ".join(filter(None, [comet.ExperimentConfig.name, suffix])) or None
        tracker.start(name=name, tags=comet.ExperimentConfig.tags or (), **comet.start.model_dump())
        tracker.log_parameters(self.configs.dump() | {"backends": sorted(self.backends)})
        for row in earlier:  # a resumed run is a new experiment, with the whole curve
            tracker.log_metrics(row, step=int(row["epoch"]))

    def _start_profiling(
        self, stack: ExitStack, folder: RunFolder, member: bool, record_snapshots: bool
    ) -> Callable[[], None] | None:
        """Returns what to call after each step."""
        config, device = self.configs.training, self.trainer.device
        path = folder.profiler
        if config.profiler.output_dir:
            own = folder.path.name if member else ""
            path = Path(config.profiler.output_dir).expanduser() / own
        if record_snapshots:
            stack.enter_context(recording_memory(path, device))
        if not config.training.profile:
            return None
        tracer = Tracer(config.profiler, path, device)

        @stack.callback
        def report() -> None:
            if tracer.table:
                say(f"traces are in {path}")
            else:
                warn("no trace: the run ended within profiler.wait + profiler.warmup steps")

        return stack.enter_context(tracer.tracing())
