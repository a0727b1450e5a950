"""Where a run's files go. No earlier run is lost unasked, and no two processes share a folder."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from edgefuse.errors import InputError
from edgefuse.harness import ranks

_KEPT_CHECKPOINTS = 5
_PROFILER_FILES = ("edgefuse.*.pt.trace.json", "operators.txt", "memory_snapshot.pickle")


class OutputFolder(ABC):
    default: ClassVar[Path]
    _advice: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()

    @abstractmethod
    def files(self) -> list[Path]:
        """Those of ours that exist. The description, which says what they belong to, is last."""

    @classmethod
    def unnamed_path(cls, *, overwrite: bool) -> Path:
        """The default or, if that exists and is to be kept, a new ``default-2``, ``-3``, ..."""
        return ranks.from_main(lambda: cls._make_unnamed(overwrite))

    @classmethod
    def _make_unnamed(cls, overwrite: bool) -> Path:
        cls.default.parent.mkdir(parents=True, exist_ok=True)
        path, numbers = cls.default, itertools.count(2)
        while True:
            with suppress(FileExistsError):
                path.mkdir(exist_ok=overwrite and path == cls.default)
                return path
            path = cls.default.with_name(f"{cls.default.name}-{next(numbers)}")

    def refuse_if_taken(self) -> None:
        if ranks.from_main(self.files):
            raise InputError(f"{self.path} already holds {self._advice}")

    def clear(self, keep: Collection[Path] = ()) -> None:
        """Remove our files and the folders that this empties, and leave the user's alone."""
        for file in (file for file in self.files() if file not in keep):
            file.unlink()
            with suppress(OSError):  # not empty yet
                for folder in file.relative_to(self.path).parents[:-1]:
                    (self.path / folder).rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Rank 0 holds the lock. The system releases that of a killed process."""

        def lock() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(self.path / ".lock").acquire(timeout=0))
            except Timeout:
                raise InputError(f"{self.path} is in use by a run that is still going") from None

        with ExitStack() as held:
            ranks.from_main(lock)
            yield

    @contextmanager
    def claimed(self, *, overwrite: bool) -> Iterator[None]:
        with self.locked():
            if overwrite:
                ranks.from_main(self.clear)
            self.refuse_if_taken()
            yield


class ProfileFolder(OutputFolder):
    default = Path("runs/profile")
    _advice = "a profile; choose another --out, or pass --overwrite"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.description = self.path / "profile.json"

    def files(self) -> list[Path]:
        patterns = (*_PROFILER_FILES, self.description.name)
        return [file for pattern in patterns for file in self.path.glob(pattern)]


class RunFolder(OutputFolder):
    default = Path("runs/train")
    _advice = "a run; choose another --out, or pass --resume or --overwrite"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.description = self.path / "run.json"
        self.summary = self.path / "summary.json"
        self.history = self.path / "history.json"
        self.metrics = self.path / "logs" / "metrics.json"
        self.plot = self.path / "curves.png"
        self.best = self.path / "ckpts" / "best_model.pth"
        self.resume_state = self.path / "ckpts" / "resume_state.pth"
        self.profiler = self.path / "profiler"
        self.search = self.path / "search.json"
        self.best_configs = {
            name: self.path / "best" / f"{name}.yaml" for name in ("dataset", "model", "training")
        }

    @classmethod
    def latest(cls) -> "RunFolder":
        """Of runs/train, runs/train-2, ..., the one that was written last."""
        paths = _matching(cls.default.parent, rf"{cls.default.name}(?:-\d+)?")
        return cls(max(paths, key=lambda path: path.stat().st_mtime_ns, default=cls.default))

    def member(self, split: int, seed: int) -> "RunFolder":
        """The folder of one of several runs."""
        return RunFolder(self.path / f"split{split}_seed{seed}")

    def members(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in _matching(self.path, r"split(\d+)_seed(\d+)")]

    def trial(self, number: int) -> "RunFolder":
        """Where a search's trial keeps its state while it runs."""
        return RunFolder(self.path / f"trial{number}")

    def _trials(self) -> list["RunFolder"]:
        paths = _matching(self.path, r"trial(\d+)") if self.search.exists() else []
        return list(map(RunFolder, paths))

    def drop_trials(self, keep: int | None = None) -> None:
        for trial in self._trials():
            if keep is None or trial.path != self.trial(keep).path:
                trial.clear()
                with suppress(OSError):  # the user has put something there
                    trial.path.rmdir()

    def checkpoint(self, epoch: int) -> Path:
        return self.path / "ckpts" / f"checkpoint_epoch_{epoch}.pth"

    def drop_old_checkpoints(self) -> None:
        for path in self._checkpoints()[:-_KEPT_CHECKPOINTS]:
            path.unlink()

    def _checkpoints(self) -> list[Path]:
        return _matching(self.path / "ckpts", r"checkpoint_epoch_(\d+)\.pth")

    def files(self) -> list[Path]:
        files = [self.resume_state, self.best, *self._checkpoints()]
        files += [file for member in (*self.members(), *self._trials()) for file in member.files()]
        files += ProfileFolder(self.profiler).files()
        files += [self.history, self.metrics, self.plot, self.summary]
        files += [*self.best_configs.values(), self.description, self.search]
        return [file for file in files if file.exists()]


def _matching(folder: Path, pattern: str) -> list[Path]:
    """The entries with such a name, ordered by the numbers that the pattern captures."""
    matches = [match for path in folder.glob("*") if (match := re.fullmatch(pattern, path.name))]
    matches.sort(key=lambda match: [int(number) for number in match.groups()])
    return [folder / match[0] for match in matches]
