"""What ``gnn-train --search`` does: trials on the validation split, then a run of the best.

A trial's settings are a function of the finished trials, which ``search.json`` lists. So a search
that was killed draws the same trial again, and that goes on from its own saved state.
"""

import io
import itertools
import json
from dataclasses import replace
from typing import Any

import optuna
from optuna.trial import TrialState
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from edgefuse.errors import InputError, is_out_of_memory
from edgefuse.harness import ranks
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.loader import restore_config
from edgefuse.harness.config.overrides import overridden
from edgefuse.harness.config.search_space import SearchSpace
from edgefuse.harness.config.text import printable
from edgefuse.harness.ranks import say
from edgefuse.harness.storage.formats import read_json, write_json
from edgefuse.harness.storage.resume import changes
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.training.experiment import Experiment, Setup
from edgefuse.harness.training.loop import Row, rank_of
from edgefuse.sampling.inputs.schedule import derive_seed
from edgefuse.tuning.result import spell
from edgefuse.tuning.space import Interval
from edgefuse.tuning.study import distribution_of, quiet_optuna
from edgefuse.writing import write_text

Point = dict[str, Any]

_RANDOM_TRIALS = 10
_UNPRUNED_TRIALS = 5
_UNPRUNED_SHARE_OF_EPOCHS = 0.1
_TRIES_TO_BUILD = 5


class Trial(BaseModel):
    parameters: Point
    state: str
    """"complete", "pruned" or "failed"."""
    failure: str | None = None
    monitor: str | None = None
    best: Row = {}
    # The best score, signed so that higher is better, up to each validated epoch.
    curve: dict[int, float] = {}

    @property
    def merit(self) -> float:
        return rank_of(self.best, str(self.monitor))[0]


class Search:
    """Building one loads the data and finds the mistakes that it can, and writes no file."""

    def __init__(self, configs: Configs, space: SearchSpace) -> None:
        self._space = space
        self._axes = {key: each.values() for key, each in space.parameters.items()}
        # Optuna takes only plain values as choices, so it gets each one's JSON.
        self._distributions = {
            key: distribution_of(axis if isinstance(axis, Interval) else _as_json(axis or ()))
            for key, axis in self._axes.items()
        }
        for key, axis in self._axes.items():
            for value in axis[:2] if isinstance(axis, Interval) else axis or ():
                self._varied(configs, {key: value})
        self._setup = Setup.of(configs)
        self.configs = replace(configs, dataset=self._setup.loaded.dataset)
        if len(self._setup.loaded.splits) > 1:
            raise InputError(
                "--search takes one split: its validation data would be another's test data"
            )
        self._trials: list[Trial] = []
        self._check_that_a_trial_builds()

    def prepare_to_resume(self, folder: RunFolder) -> None:
        stored = ranks.from_main(lambda: read_json(folder.search))
        try:
            trials = [Trial.model_validate(each) for each in stored["trials"]]
            space = restore_config(SearchSpace, stored["space"], folder.search)
            causes = changes(Configs.restore(stored["config"], folder.search), self.configs)
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{folder.search}: damaged: it does not describe a search") from error
        if (space.parameters, space.prune) != (self._space.parameters, self._space.prune):
            causes.append("the search space has changed")
        if stored.get("data_checksum") != self._setup.loaded.checksum:
            causes.append("the content of the data set has changed")
        if stored.get("ranks") != ranks.count():
            causes.append(f"the number of ranks was {stored.get('ranks')}")
        if causes:
            raise InputError(
                f"{folder.path}: cannot resume, because {causes[0]}; "
                "undo that, or search anew with another --out"
            )
        self._trials = trials

    def train(self, folder: RunFolder, *, record_snapshots: bool) -> None:
        total = self._space.trials
        say(f"{len(self._trials)} of {total} trials are done; writing to {folder.path}")
        self._save(folder)
        while (number := len(self._trials)) < total:
            ranks.from_main(lambda: folder.drop_trials(keep=number))
            with quiet_optuna():
                self._trials.append(trial := self._try(folder.trial(number)))
            self._save(folder)
            say(f"trial {number + 1}/{total}  {_describe(trial)}")
        ranks.from_main(folder.drop_trials)

        if (best := self._best()) is None:
            raise InputError(f"no trial finished; the last: {self._trials[-1].failure}")
        say(f"best: trial {best + 1}  {_describe(self._trials[best])}")
        experiment = self._experiment(self._trials[best].parameters)
        if ranks.from_main(lambda: _keep_if_own(folder, experiment.configs)):
            experiment.prepare_to_resume(folder)
        _write_configs(folder, self._varied(self.configs, self._trials[best].parameters))
        experiment.train(folder, record_snapshots=record_snapshots)
        say(f"its configs are in {folder.best_configs['model'].parent}")

    def _varied(self, configs: Configs, point: Point) -> Configs:
        overrides, origin = self._space.overrides(point), self._space.origin
        return Configs(*(overridden(each, overrides, origin) for each in vars(configs).values()))

    def _experiment(self, point: Point) -> Experiment:
        configs = self._varied(self.configs, point)
        has_same_data = configs.dataset.dataset == self.configs.dataset.dataset
        is_placed_alike = _placement(configs) == _placement(self.configs)
        return Experiment(configs, self._setup if has_same_data and is_placed_alike else None)

    def _check_that_a_trial_builds(self) -> None:
        """One point may be impossible, but a mistake that is in all should end the search."""
        errors = []
        for number in range(_TRIES_TO_BUILD):
            with quiet_optuna():
                _, point = self._ask(number)
            try:
                self._experiment(point)
                return
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _ask(self, number: int) -> tuple[optuna.Trial, Point]:
        settings = self.configs.training.training
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=derive_seed(settings.seed, number) % 2**32, n_startup_trials=_RANDOM_TRIALS
            ),
            pruner=optuna.pruners.MedianPruner(
                _UNPRUNED_TRIALS, int(_UNPRUNED_SHARE_OF_EPOCHS * settings.epochs)
            ),
        )
        study.add_trials(map(self._for_optuna, self._trials))
        asked = study.ask(self._distributions)
        return asked, {
            key: value if isinstance(self._axes[key], Interval) else json.loads(value)
            for key, value in asked.params.items()
        }

    def _for_optuna(self, trial: Trial) -> optuna.trial.FrozenTrial:
        """One that failed counts as pruned at once, which steers the sampler away from it."""
        is_complete = trial.state == "complete"
        curve = dict(trial.curve)
        if is_complete:  # one that has stopped early keeps its score
            curve |= dict.fromkeys(range(max(curve), self._longest() + 1), trial.merit)
        return optuna.trial.create_trial(
            params={
                key: value if isinstance(self._axes[key], Interval) else json.dumps(value)
                for key, value in trial.parameters.items()
            },
            distributions=self._distributions,
            state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
            value=trial.merit if is_complete else None,
            intermediate_values=curve,
        )

    def _longest(self) -> int:
        return max(epoch for trial in self._trials for epoch in trial.curve)

    def _try(self, folder: RunFolder) -> Trial:
        asked, point = self._ask(len(self._trials))
        try:
            run = self._experiment(point).run
        except InputError as error:
            return Trial(parameters=point, state="failed", failure=str(error))
        # A state that does not fit is no failure of the trial.
        loop, trial = (
            run.loop(folder),
            Trial(parameters=point, state="complete", monitor=run.monitor),
        )
        try:
            for row in itertools.chain(list(loop.rows), loop.epochs()):
                if not trial.best or rank_of(row, run.monitor) > rank_of(trial.best, run.monitor):
                    trial.best = {k: v for k, v in row.items() if k == "epoch" or "val_" in k}
                trial.curve[int(row["epoch"])] = trial.merit
                asked.report(trial.merit, int(row["epoch"]))
                if self._space.prune and asked.should_prune():
                    return trial.model_copy(update={"state": "pruned"})
        except Exception as error:
            # Only one of several ranks may have run out of memory, and the others would wait.
            is_too_large = is_out_of_memory(error) and ranks.count() == 1
            if not (is_too_large or isinstance(error, InputError)):
                raise
            failure = "out of memory" if is_too_large else str(error)
            return Trial(parameters=point, state="failed", failure=failure)
        return trial

    def _best(self) -> int | None:
        scores = {
            number: rank_of(trial.best, str(trial.monitor))
            for number, trial in enumerate(self._trials)
            if trial.state == "complete"
        }
        return max(scores, key=scores.__getitem__, default=None)

    def _save(self, folder: RunFolder) -> None:
        content = {
            "best_trial": self._best(),
            "space": self._space.model_dump(mode="json", exclude_unset=True),
            "config": self.configs.dump(),
            "data_checksum": self._setup.loaded.checksum,
            "ranks": ranks.count(),
            "trials": [trial.model_dump(mode="json") for trial in self._trials],
        }
        write_json(folder.search, content)


def _placement(configs: Configs) -> tuple[bool, str | None]:
    """The settings that a `Setup` checks and loads by, of those that a search may vary."""
    settings = configs.training.training
    return bool(settings.num_neighbors), settings.keep_on_host


def _as_json(choices: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(json.dumps, choices)))


def _describe(trial: Trial) -> str:
    point = {k: f"{v:.3g}" if isinstance(v, float) else v for k, v in trial.parameters.items()}
    if trial.failure:
        return printable(f"failed  {spell(point)}: {trial.failure}")
    pruned = f", pruned at epoch {max(trial.curve)}" * (trial.state == "pruned")
    return printable(
        f"{trial.monitor} {trial.best[str(trial.monitor)]:.4f}{pruned}  {spell(point)}"
    )


def _keep_if_own(folder: RunFolder, configs: Configs) -> bool:
    """The folder may hold the best trial's run, or one that further trials have since beaten."""
    if folder.description.exists():
        stored = read_json(folder.description).get("config", {})
        if not changes(Configs.restore(stored, folder.description), configs):
            return True
        folder.clear(keep=[folder.search])
    return False


def _write_configs(folder: RunFolder, configs: Configs) -> None:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    for name, path in folder.best_configs.items():
        content = getattr(configs, name).model_dump(mode="json", exclude_unset=True)
        writer.dump(content, text := io.StringIO())
        if ranks.is_main():
            write_text(path, text.getvalue())
