"""The trials of a search, in an Optuna study in SQLite, so that it resumes.

A right trial is complete. A wrong or failed one is pruned, which steers TPE away from it. One that
was cut short is marked as failed, and does not count.
"""

import contextlib
import hashlib
import json
import sqlite3
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna import distributions
from optuna.trial import TrialState

from edgefuse.backends import tuned
from edgefuse.errors import InputError, blame
from edgefuse.stored import check_version
from edgefuse.tuning.result import Trial
from edgefuse.tuning.space import Interval, Point, Space
from edgefuse.writing import naming_if_full

FORMAT_VERSION = 1

Measure = Callable[[Point], Trial]


class Study:
    def __init__(self, study: optuna.Study, space: Space, path: Path) -> None:
        self._study, self.path = study, path
        self._distributions = {name: distribution_of(axis) for name, axis in space.axes.items()}
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(trial.number, state=TrialState.FAIL)
        earlier = [
            Trial(self._point(trial.params), trial.value, trial.user_attrs.get("failure"))
            for trial in study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
        ]
        self.trials = [trial for trial in earlier if trial.is_settled]
        self.resumed_trials = len(self.trials)
        # One seed for every start would draw the same points again.
        study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))

    def try_point(self, point: Point, measure: Measure) -> None:
        trial = measure(point)
        self._study.add_trial(
            optuna.trial.create_trial(
                params=point,
                distributions=self._distributions,
                value=trial.ms_per_iter,
                state=TrialState.PRUNED if trial.failure else TrialState.COMPLETE,
                user_attrs={"failure": trial.failure} if trial.failure else None,
            )
        )
        self.trials.append(trial)

    def try_sample(self, measure: Measure) -> None:
        asked = self._study.ask(self._distributions)
        trial = measure(self._point(asked.params))
        if trial.failure:
            asked.set_user_attr("failure", trial.failure)
        self._study.tell(asked, trial.ms_per_iter, TrialState.PRUNED if trial.failure else None)
        self.trials.append(trial)

    def _point(self, params: dict[str, Any]) -> Point:
        """In the space's order, and with 0.94 for 0.9400000000000001."""
        return {
            name: round(params[name], 12) if _is_continuous(distribution) else params[name]
            for name, distribution in self._distributions.items()
        }


def _is_continuous(distribution: distributions.BaseDistribution) -> bool:
    return isinstance(distribution, distributions.FloatDistribution)


def distribution_of(axis: tuple[Any, ...] | Interval) -> distributions.BaseDistribution:
    if not isinstance(axis, Interval):
        return distributions.CategoricalDistribution(axis)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the last step falls short of `high`
        if isinstance(axis.low, int):
            step = int(axis.step or 1)
            return distributions.IntDistribution(axis.low, int(axis.high), axis.log, step)
        return distributions.FloatDistribution(axis.low, axis.high, axis.log, axis.step)


@contextlib.contextmanager
def open_study(path: Path | None, identity: dict[str, Any], space: Space) -> Iterator[Study]:
    """A file may hold many studies. Each is named after its problem and its space."""
    identity = identity | {"space": {name: _described(axis) for name, axis in space.axes.items()}}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    name = f"{identity['backend']}-{identity['op']}-{digest[:12]}"
    path = path or tuned.tuning_dir() / "studies" / f"{name}.db"
    if path.is_dir():
        raise InputError(f"the study {path} is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)

    with _locked(path), naming_if_full(path), quiet_optuna(), _open_storage(path) as storage:
        study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        if "format_version" not in study.user_attrs:
            study.set_user_attr("problem", identity)
            study.set_user_attr("format_version", FORMAT_VERSION)
        with blame(f"the study {path}"):
            check_version(study.user_attrs["format_version"], FORMAT_VERSION)
        yield Study(study, space, path)


def _described(axis: tuple[Any, ...] | Interval) -> object:
    return axis._asdict() if isinstance(axis, Interval) else axis


@contextlib.contextmanager
def _open_storage(path: Path) -> Iterator[optuna.storages.RDBStorage]:
    remedy = "delete it, or name another study"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            (state,) = database.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        raise InputError(f"the study {path} cannot be read ({error}); {remedy}") from error
    if state != "ok":
        raise InputError(f"the study {path} is damaged; {remedy}")
    if tables and "studies" not in tables:
        raise InputError(f"{path} is a database of something else; name another study")
    try:
        # Through `creator`, because a URL would misread a path that has ? or % in it.
        storage = optuna.storages.RDBStorage(
            "sqlite:///study", engine_kwargs={"creator": lambda: sqlite3.connect(path)}
        )
    except RuntimeError as error:  # the tables of another release of Optuna
        raise InputError(f"the study {path} cannot be read: {error}") from error
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Two searches at once would spoil each other's times, and fail each other's trials."""
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"edgefuse: waiting for another search that uses {path}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
