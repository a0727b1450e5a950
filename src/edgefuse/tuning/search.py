"""A whole search: the trials, a race of the fastest, a duel with the default, and the store.

The fastest of many trials is partly the luckiest. So the gain is measured in new rounds, which had
no part in choosing it.
"""

import functools
import math
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from edgefuse.errors import InputError, is_out_of_memory
from edgefuse.tuning.problem import Tunable
from edgefuse.tuning.race import Duel, race
from edgefuse.tuning.result import Trial, TuningError, TuningResult, spell
from edgefuse.tuning.space import Point, Space, split
from edgefuse.tuning.store import find_winner, save_winner
from edgefuse.tuning.study import Study, open_study

DEFAULT_TRIALS = 100
MAX_TRIALS = 100_000
PICKED_BY_AUTO = ("cuda", "cpu")
_FINALISTS, _FINAL_ROUNDS = 3, 5
# Of two equal points, one wins all but two of these rounds in 0.4% of duels.
_DUEL_ROUNDS = 15

Timer = Callable[[Point], float]
Progress = Callable[[int, int, Trial], None]
"""Called with each new trial, with its number from 1 and how many there will be."""


@dataclass(frozen=True)
class Plan:
    space: Space
    trials: int
    """In all, with those of earlier runs. A full grid is one for each point."""
    iters: int
    warmup: int
    study: Path | None
    store: bool
    optimized: bool


def count_trials(space: Space, asked: int | None, *, is_grid: bool) -> int:
    if not is_grid:
        return asked or int(min(space.size, DEFAULT_TRIALS))
    if math.isinf(space.size):
        raise InputError("a grid needs choices for each graph setting, not a range")
    if space.size > MAX_TRIALS:
        raise InputError(f"the grid has {space.size:,} points, past the limit of {MAX_TRIALS:,}")
    return int(space.size)


def search(problem: Tunable, plan: Plan, progress: Progress = lambda *_: None) -> TuningResult:
    problem.verify({})  # a backend that cannot run this at all says why
    identity = problem.identity() | {"optimized": plan.optimized}
    time = functools.partial(
        problem.milliseconds, iters=max(plan.iters // 3, 3), warmup=min(plan.warmup, 2)
    )
    with open_study(plan.study, identity, plan.space) as study:
        _run_trials(problem, plan, study, progress)
        best = _fastest(_finalists(problem, study), time)
        duel = run_duel(best, {}, time)
        stored_in = None
        if plan.store and problem.task.backend in PICKED_BY_AUTO:
            stored_in = _update_store(problem, plan.space, best, duel, time)
    return TuningResult(
        best_config=best,
        best_ms_per_iter=duel.challenger_ms,
        default_ms_per_iter=duel.baseline_ms,
        speedup=duel.speedup,
        is_faster=duel.is_won and bool(_changes(plan.space, best)),
        auto_config=find_winner(problem.task, problem.graph),
        stored_in=stored_in,
        study=study.path,
        resumed_trials=study.resumed_trials,
        trials=study.trials,
        duel=duel,
    )


def _run_trials(problem: Tunable, plan: Plan, study: Study, progress: Progress) -> None:
    def measure(point: Point) -> Trial:
        return _attempt(
            problem,
            point,
            lambda: problem.milliseconds(point, iters=plan.iters, warmup=plan.warmup),
        )

    # TPE draws a point more than once, so a space that fits in the trials is covered first. In a
    # larger one, the default settings are a good place to start.
    is_grid = plan.space.size <= plan.trials
    opening = plan.space.grid() if is_grid else plan.space.around_default()[: plan.trials // 2]
    tried = {spell(trial.config) for trial in study.trials}
    untried = deque(point for point in opening if spell(point) not in tried)
    # Earlier draws may have repeated a point, and a grid must still be whole.
    total = max(plan.trials, len(study.trials) + len(untried)) if is_grid else plan.trials
    while len(study.trials) < total:
        if untried:
            study.try_point(untried.popleft(), measure)
        else:
            study.try_sample(measure)
        progress(len(study.trials), total, study.trials[-1])


def _attempt(problem: Tunable, point: Point, time: Callable[[], float] = lambda: 0.0) -> Trial:
    """One point that is wrong, or cannot run, must not end the search."""
    try:
        problem.verify(point)
        return Trial(point, time())
    except Exception as error:
        reason = "out of memory" if is_out_of_memory(error) else str(error).partition("\n")[0]
    if problem.graph.device.type == "cuda":
        torch.cuda.synchronize(problem.graph.device)  # raises if the GPU is lost
        torch.cuda.empty_cache()
    return Trial(point, None, reason or "failed")


def _finalists(problem: Tunable, study: Study) -> list[Point]:
    """The fastest points, checked again: their trials may be from another process and build."""
    finalists: list[Point] = []
    failures = [trial for trial in study.trials if trial.failure]
    for point in _ranked(study.trials):
        if (trial := _attempt(problem, point)).failure:
            failures.append(trial)
            continue
        finalists.append(point)
        if len(finalists) == _FINALISTS:
            break
    if not finalists:
        raise TuningError(
            f"no trial in {study.path} gave a right result; "
            f"{spell(failures[-1].config)}: {failures[-1].failure}"
        )
    return finalists


def _ranked(trials: Sequence[Trial]) -> list[Point]:
    """The points that were right every time, the fastest first."""
    repeats: dict[str, list[Any]] = {}
    for trial in trials:
        repeats.setdefault(spell(trial.config), []).append(trial.ms_per_iter)
    points = {spell(trial.config): trial.config for trial in trials}
    medians = {key: statistics.median(times) for key, times in repeats.items() if None not in times}
    return [points[key] for key in sorted(medians, key=medians.__getitem__)]


def _fastest(points: Sequence[Point], time: Timer) -> Point:
    times = race(points, lambda order: list(map(time, order)), _FINAL_ROUNDS)
    medians = list(map(statistics.median, times))
    return points[medians.index(min(medians))]


def run_duel(challenger: Point, baseline: Point, time: Timer) -> Duel:
    return Duel(*race([challenger, baseline], lambda order: list(map(time, order)), _DUEL_ROUNDS))


def _changes(space: Space, point: Point) -> Point:
    return {name: value for name, value in point.items() if value != space.defaults.get(name, ())}


def _update_store(
    problem: Tunable, space: Space, best: Point, duel: Duel, time: Timer
) -> Path | None:
    settings, of_graph = split(problem.task.backend, _changes(space, best))
    # `auto` does not rearrange a graph, so the backend's settings must win without that.
    if settings and of_graph:
        if _attempt(problem, settings).failure:
            return None
        duel = run_duel(settings, {}, time)
    is_gain = bool(settings) and duel.is_won

    earlier = find_winner(problem.task, problem.graph)
    if earlier and not (is_gain and earlier == settings):
        is_right = not _attempt(problem, earlier).failure
        if is_gain and is_right and run_duel(earlier, settings, time).is_won:
            return None  # a narrower search must not replace better settings
        if not is_gain and (not is_right or run_duel({}, earlier, time).is_won):
            return _save(problem, {}, None)  # `auto` goes back to its defaults
    return _save(problem, settings, duel) if is_gain else None


def _save(problem: Tunable, settings: Point, duel: Duel | None) -> Path | None:
    evidence = {"speedup": round(duel.speedup, 3)} if duel else {}
    try:
        return save_winner(problem.task, problem.graph, settings, evidence)
    except OSError as error:  # the search is still worth its report
        warnings.warn(f"edgefuse could not store the winner: {error}", RuntimeWarning, stacklevel=2)
        return None
