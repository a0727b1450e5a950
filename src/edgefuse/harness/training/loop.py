"""One run's epochs: early stopping, checkpoints, and the test figure from the best weights.

A run is a function of its configuration, so replaying from any saved state gives the same bits.
That is why saving may be rare, and why a kill between two files does no harm.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from edgefuse.errors import InputError, is_out_of_memory
from edgefuse.harness import ranks
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.targets import IMBALANCED_SHARE
from edgefuse.harness.storage.formats import read_checkpoint, write_checkpoint, write_json
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.trainers.metrics import LOWER_IS_BETTER, metric_key, score_keys
from edgefuse.harness.trainers.trainer import Trainer

# One evaluated epoch: `epoch`, `epoch_time`, `lr`, `train_loss`, `val_acc` and so on.
Row = dict[str, float]

_LEAST_SECONDS_BETWEEN_SAVES = 2.0
_MOST_SHARE_OF_TIME_SAVING = 0.02


def monitored_key(trainer: Trainer, dataset: DatasetSettings) -> str:
    settings, task = trainer.settings, trainer.task
    monitor, choices = settings.monitor, [f"val_{key}" for key in ("loss", *score_keys(task))]
    if monitor not in ("auto", *choices):
        raise InputError(
            f"training.monitor: this task has no {monitor!r}; choose from {', '.join(choices)}"
        )
    if monitor != "auto":
        return monitor
    if task.metric == "accuracy" and dataset.metric is None and dataset.preparation > 1:
        # Accuracy would favour an epoch that only predicts the common class.
        is_lopsided = max(task.shares) > IMBALANCED_SHARE or settings.class_weights
        return "val_loss" if is_lopsided else "val_acc"
    return f"val_{metric_key(task)}"


def rank_of(row: Row, monitor: str) -> tuple[float, float]:
    """Higher is better. Accuracy moves in steps, so the loss settles its ties."""
    sign = -1 if monitor.removeprefix("val_") in LOWER_IS_BETTER else 1
    return sign * row[monitor], -row["val_loss"]


class Loop:
    def __init__(
        self, trainer: Trainer, folder: RunFolder, monitor: str, origin: dict[str, Any]
    ) -> None:
        """Takes up the folder's saved state, if it has one. ``origin`` goes into checkpoints."""
        self._trainer, self._folder, self._origin = trainer, folder, origin
        self._settings, self._monitor = trainer.settings, monitor
        self.rows: list[Row] = []
        self.best: Row = {}
        self._best_weights: dict[str, Tensor] = {}
        saved = folder.resume_state
        if state := ranks.from_main(lambda: read_checkpoint(saved) if saved.exists() else None):
            try:
                trainer.load_state_dict(state)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(f"{saved}: does not fit this run: {error!r}") from error
            self.rows, self.best = state["history"], state["best_metrics"]
            self._best_weights = state["best_state_dict"]
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

    @property
    def finished(self) -> bool:
        done, patience = self._trainer.epochs_done, self._settings.patience
        stalled = bool(patience and self.best and done - self.best["epoch"] >= patience)
        return stalled or done >= self._settings.epochs

    def run(self, after_step: Callable[[], None] | None, on_row: Callable[[Row], None]) -> Row:
        """Train to the end. Returns the best epoch's validation and test scores."""
        test: Row = {}
        try:
            if not self.finished:  # a run that is made longer has no test figure any more
                self._write_results({})
            for row in self.epochs(after_step):
                on_row(row)
            self._trainer.model.load_state_dict(self._best_weights)
            test = self._trainer.evaluate("test")
        finally:  # an interrupted or diverged run keeps its curves and best weights
            self._write_results(test)
        validation = {key: value for key, value in self.best.items() if key.startswith("val_")}
        return {"best_epoch": self.best["epoch"], **validation, **test}

    def epochs(self, after_step: Callable[[], None] | None = None) -> Iterator[Row]:
        """Trains, and gives each further validated epoch. The test split plays no part."""
        while not self.finished:
            row = self._train_and_validate(after_step)
            self._record(row)
            if ranks.is_main():
                self._save_if_due(row)
            yield row

    def _train_and_validate(self, after_step: Callable[[], None] | None) -> Row:
        trainer, settings = self._trainer, self._settings
        epochs = min(settings.eval_interval, settings.epochs - trainer.epochs_done)
        row = trainer.train(epochs, after_step) | trainer.evaluate("val")
        row = {key: value for key, value in row.items() if not key.endswith("_baseline")}
        if not math.isfinite(row["train_loss"] + row["val_loss"]):
            raise InputError(
                f"the loss is not finite in epoch {row['epoch']}; "
                "lower optimizer.lr, or set training.clip_grad_norm"
            )
        return row

    def _record(self, row: Row) -> None:
        self.rows.append(row)
        if not self.best or rank_of(row, self._monitor) > rank_of(self.best, self._monitor):
            weights = {key: v.clone() for key, v in self._trainer.model.state_dict().items()}
            self.best, self._best_weights = row, weights

    def _save_if_due(self, row: Row) -> None:
        trainer, folder, interval = self._trainer, self._folder, self._settings.checkpoint_interval
        before = self.rows[-2]["epoch"] if len(self.rows) > 1 else 0
        periodic = interval and trainer.epochs_done // interval > before // interval
        start = time.monotonic()
        if not (periodic or self.finished or start >= self._next_save):
            return
        if periodic:
            checkpoint = self._checkpoint(row, trainer.model.state_dict())
            write_checkpoint(folder.checkpoint(trainer.epochs_done), checkpoint)
            folder.drop_old_checkpoints()
        if not self.finished:
            self._write_results({})
        progress = {
            "history": self.rows,
            "best_metrics": self.best,
            "best_state_dict": self._best_weights,
            **self._origin,
        }
        write_checkpoint(folder.resume_state, trainer.state_dict() | progress)
        pause = (time.monotonic() - start) / _MOST_SHARE_OF_TIME_SAVING
        self._next_save = time.monotonic() + max(pause, _LEAST_SECONDS_BETWEEN_SAVES)

    def _checkpoint(self, row: Row, weights: dict[str, Tensor]) -> dict[str, Any]:
        content = {"model_state_dict": weights, "epoch": row["epoch"], "metrics": row}
        return content | self._origin

    def _write_results(self, test: Row) -> None:
        if not self.best:
            return
        write_checkpoint(self._folder.best, self._checkpoint(self.best, self._best_weights))
        # The epochs of a run from an earlier release may lack a score.
        curves = {key: [row.get(key) for row in self.rows] for key in self.rows[-1]}
        write_json(self._folder.metrics, curves)
        # Times differ between equal runs, and stay out of the history.
        history = {key: curve for key, curve in curves.items() if key not in ("epoch_time", "lr")}
        write_json(self._folder.history, {**history, "best_epoch": self.best["epoch"], **test})
