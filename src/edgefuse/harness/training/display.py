"""What training prints: a line every few epochs and, on a terminal, a progress bar."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress
from rich.console import Console

from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.ranks import say
from edgefuse.harness.trainers.metrics import LABELS
from edgefuse.harness.training.loop import Row


def describe_scores(row: Row, part: str, keys: Iterable[str] = LABELS) -> str:
    present = [key for key in keys if f"{part}_{key}" in row]
    return " ".join(f"{LABELS[key]} {row[f'{part}_{key}']:.4f}" for key in present)


@contextmanager
def showing_progress(
    name: str, settings: TrainingSettings, epochs_done: int, keys: list[str]
) -> Iterator[Callable[[Row], None]]:
    """Yields what to call with each evaluated epoch."""
    console = Console(soft_wrap=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
    )
    task = bar.add_task(name, total=settings.epochs, completed=epochs_done)
    previous = epochs_done

    def show(row: Row) -> None:
        nonlocal previous
        epoch = int(row["epoch"])
        if not previous or epoch // settings.log_interval > previous // settings.log_interval:
            train, val = describe_scores(row, "train", keys), describe_scores(row, "val", keys)
            say(f"epoch {epoch:4}  train {train}  val {val}")
        bar.update(task, completed=epoch)
        previous = epoch

    with bar if console.is_interactive and ranks.is_main() else nullcontext():
        yield show
