"""The README's chart: whole steps over PyG's best mode, with a dot for each model."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reporting.markdown import mean, times
from reporting.steps import FAMILIES

# The background is transparent, so each colour must stand out from both white and black.
_INK, _DOT, _MEAN = "#767d86", "#2f81f7", "#d9730d"
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
    "font.size": 11,
    "svg.fonttype": "none",
    "svg.hashsalt": "edgefuse",  # the same results give the same file
}
_TICKS = (0.25, 1, 4, 16, 64)
_MEAN_MARK = {"marker": "|", "markersize": 19, "markeredgewidth": 3, "color": _MEAN, "ls": ""}
_DOT_MARK = {"marker": "o", "markersize": 6, "color": _DOT, "ls": ""}


@matplotlib.rc_context(_STYLE)
def draw(runs, path):
    """A panel for each run and precision. With nothing to compare, the file stays as it is."""
    leads = [contest.lead() for run in runs for contest in run.contests if contest.lead()]
    if not leads:
        return
    columns = [(run, precision) for run in runs for precision in run.precisions]
    figure = Figure(figsize=(10, 5), layout="constrained")
    (panels,) = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)
    for (run, precision), axes in zip(columns, panels, strict=True):
        for row, family in enumerate(FAMILIES):
            _draw_row(axes, row, [c.lead() for c in run.compared(family, precision)])
        axes.axvline(1, color=_INK, linewidth=1.2)
        axes.set_xscale("log")
        axes.set_xticks(_TICKS, [f"{tick:g}×" for tick in _TICKS])
        axes.set_xlim(min(*leads, 1) / 1.3, max(*leads, 1) * 1.6)
        axes.set_yticks(range(len(FAMILIES)), FAMILIES)
        axes.set_ylim(len(FAMILIES) - 0.6, -0.75)
        axes.set_title(f"{run.hardware}\n{precision}", fontsize=11)
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(axis="x", color=_INK, alpha=0.2)
        axes.spines[:].set_visible(False)
    figure.suptitle(
        "A training step's speed-up: edgefuse's best mode over PyG's best", weight="bold"
    )
    legend = [
        Line2D([], [], label="a model", **_DOT_MARK),
        Line2D([], [], label="geometric mean", **_MEAN_MARK | {"markersize": 12}),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False, fontsize=10)
    figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_row(axes, row, leads):
    for place, lead in enumerate(sorted(leads)):
        axes.plot(lead, row + 0.1 * (place % 3 - 1), **_DOT_MARK)
    if overall := mean(leads):
        axes.plot(overall, row, **_MEAN_MARK)
        keys = {"textcoords": "offset points", "color": _MEAN, "weight": "bold"}
        axes.annotate(times(overall), (overall, row), (-4, 13), **keys)
