"""The picture of the training curves."""

import math
from collections.abc import Sequence
from pathlib import Path

from edgefuse.harness.trainers.metrics import LABELS
from edgefuse.harness.training.loop import Row
from edgefuse.writing import write_figure

# Blue and orange stay apart for colour-blind readers.
_PARTS = {"train": ("training", "#0072b2"), "val": ("validation", "#e69f00")}


def plot_curves(
    path: Path, title: str, keys: list[str], runs: Sequence[tuple[list[Row], Row]]
) -> None:
    """A panel for each score, and a pair of lines for each run's rows and best row."""
    from matplotlib.figure import Figure  # slow to import, and needed only at the end
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.8 * len(keys), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    width, alpha = (1.5, 1.0) if len(runs) == 1 else (1.0, 0.6)
    for key, axes in zip(keys, figure.subplots(1, len(keys)), strict=True):
        for rows, best in runs:
            epochs = [row["epoch"] for row in rows]
            for part, (label, colour) in _PARTS.items():
                values = [row.get(f"{part}_{key}", math.nan) for row in rows]
                axes.plot(epochs, values, label=label, color=colour, linewidth=width, alpha=alpha)
            axes.plot(
                best["epoch"],
                best.get(f"val_{key}", math.nan),
                "ko",
                ms=5,
                zorder=3,
                label="best epoch",
            )
        axes.set(xlabel="epoch", ylabel=LABELS[key])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    first = figure.axes[0]
    first.legend(handles=first.lines[: len(_PARTS) + 1], frameon=False, loc="upper right")
    write_figure(path, figure, dpi=120)
