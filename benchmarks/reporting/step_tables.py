"""The tables of whole steps. A lead is always PyG's fastest mode over our fastest."""

from typing import NamedTuple

from reporting import steps
from reporting.markdown import bold, mean, number, paragraphs, ratio, table, times
from reporting.steps import OURS, PYG, StepResult
from reporting.store import StepStore

_NO_FIGURE = "–"


class Contest(NamedTuple):
    """One model at one precision."""

    family: str
    model: str
    precision: str
    modes: dict[str, StepResult]

    def least(self, side, field="ms"):
        """The value and its mode; both None if that side has none."""
        values = (
            (getattr(result, field), mode)
            for mode, result in self.modes.items()
            if mode.startswith(side) and getattr(result, field)
        )
        return min(values, default=(None, None))

    def lead(self, field="ms"):
        return ratio(self.least(PYG, field)[0], self.least(OURS, field)[0])

    def memory_share(self):
        return ratio(1, self.lead("mib"))

    def ms(self, mode):
        return self.modes.get(mode, StepResult()).ms

    def eager_lead(self):
        return ratio(self.ms(PYG), self.ms(OURS))


class Run:
    """The steps on one kind of hardware."""

    def __init__(self, rows):
        self.hardware = rows[-1][0].hardware
        rows = [row for row in rows if row[0].hardware == self.hardware]
        self.software = "; ".join(sorted({machine.software for machine, _, _ in rows}))
        self.results = {step: result for _, step, result in rows}
        modes = {}
        for step, result in self.results.items():
            if step.scale == 1:
                modes.setdefault(step[:3], {})[step.mode] = result
        self.contests = sorted(
            (Contest(*key, each) for key, each in modes.items()),
            key=lambda contest: steps.MODELS.index(contest.model),
        )
        present = {contest.precision for contest in self.contests}
        self.precisions = [each for each in steps.PRECISIONS["cuda"] if each in present]
        self.contests.sort(key=lambda contest: self.precisions.index(contest.precision))

    def compared(self, family, precision):
        return [
            c for c in self.contests if (c.family, c.precision) == (family, precision) and c.lead()
        ]


def latest_runs(folder):
    """By "gpu" and "cpu", those measured last."""
    rows, runs = StepStore(folder).rows(), {}
    if on_gpu := [row for row in rows if not row[0].hardware.startswith("CPU")]:
        runs["gpu"] = Run(on_gpu)
    if on_cpu := [row for row in rows if row[0].hardware.startswith("CPU")]:
        runs["cpu"] = Run(on_cpu)
    return runs


def _percent(share):
    return "" if share is None else f"{share:.0%}"


def headline(run):
    columns = {
        "Speed-up, best mode against best": lambda each: bold(times(mean(c.lead() for c in each))),
        "Its worst model": lambda each: times(min((c.lead() for c in each), default=None)),
        "Share of the peak memory": lambda each: _percent(mean(c.memory_share() for c in each)),
        "Eager against eager": lambda each: times(mean(c.eager_lead() for c in each)),
    }

    def cell(family, figure):
        texts = [figure(run.compared(family, each)) for each in run.precisions]
        return " / ".join(text or _NO_FIGURE for text in texts) if any(texts) else ""

    cells = {title: [cell(f, figure) for f in steps.FAMILIES] for title, figure in columns.items()}
    cells = {title: column for title, column in cells.items() if any(column)}
    rows = [list(row) for row in zip(steps.FAMILIES, *cells.values(), strict=True)]
    return table([f"Over PyG, {' / '.join(run.precisions)}", *cells], rows)


def _way(mode):
    return " and ".join(mode.split()[1:]) or "eager"


def best_modes(run):
    def side(contest, name):
        ms, mode = contest.least(name)
        return f"{number(ms)}, {_way(mode)}"

    rows = [
        [
            *(contest.model, contest.precision, side(contest, PYG), side(contest, OURS)),
            bold(times(contest.lead()), contest.lead() < 1),
            *(number(contest.least(name, "mib")[0]) for name in (PYG, OURS)),
        ]
        for contest in run.contests
        if contest.lead()
    ]
    header = ["Model", "Precision", "PyG's best, ms", "Our best, ms", "Speed-up"]
    return table([*header, "PyG, MiB", "Ours, MiB"], rows, labels=4)


def losses(run):
    """Each kind of loss, with its models."""

    def uncaptured_lead(contest):
        theirs = (contest.ms(PYG + way) for way in ("", " compiled", " sparse"))
        return ratio(min(filter(None, theirs), default=None), contest.ms(OURS))

    def named(figure, is_loss, text):
        found = {}
        for contest in run.contests:
            if (value := figure(contest)) and is_loss(value):
                precision = f" in {contest.precision}" * (len(run.precisions) > 1)
                found.setdefault(contest.model, []).append(text(value) + precision)
        return "; ".join(f"{model} ({', '.join(each)})" for model, each in found.items())

    if not any(contest.lead() for contest in run.contests):
        return None
    kinds = {
        "PyG's best mode is faster than ours": named(Contest.lead, lambda x: x < 1, times),
        "`accelerate` alone is slower than PyG's best without capture": named(
            uncaptured_lead, lambda x: x < 1, times
        ),
        "We need more memory": named(Contest.memory_share, lambda x: x > 1, _percent),
    }
    return "\n".join(f"- **{kind}:** {models or 'in no case'}." for kind, models in kinds.items())


def every_step(run):
    modes = [mode for mode in steps.MODES if any(mode in c.modes for c in run.contests)]

    def cell(result):
        figures = (result.ms, result.mib)
        return result.failure or " / ".join(number(x) or _NO_FIGURE for x in figures)

    rows = [
        [c.model, c.precision, *(cell(c.modes[mode]) if mode in c.modes else "" for mode in modes)]
        for c in run.contests
    ]
    return table(["ms / MiB", "Precision", *modes], rows, labels=2)


def growth(run):
    def row(step, large):
        small = run.results.get(step._replace(scale=1), StepResult())
        time = [large.failure or number(large.ms), times(ratio(large.ms, small.ms))]
        return [step.model, *time, number(large.mib), times(ratio(large.mib, small.mib))]

    larger = {step: result for step, result in run.results.items() if step.scale > 1}
    rows = [
        row(step, larger[step])
        for step in sorted(larger, key=lambda s: steps.MODELS.index(s.model))
    ]
    return table([f"At {steps.GROWTH} times the size", "ms", "Growth", "MiB", "Growth"], rows)


def captioned(run, text):
    return text and paragraphs(text, f"<sub>{run.hardware}, {run.software}.</sub>")
