"""What the commands share: flag spelling, and mistakes told in one line."""

import argparse
import difflib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import edgefuse
from edgefuse.backends import BackendError
from edgefuse.cuda_graphs import CaptureError
from edgefuse.distributed import PartitionError
from edgefuse.errors import InputError, is_out_of_memory, require_choice
from edgefuse.harness.config.text import printable
from edgefuse.limits import MAX_WIDTH

_EXPECTED = (InputError, BackendError, CaptureError, PartitionError, OSError)
_HARNESS_PACKAGES = {
    "matplotlib": "matplotlib",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "rich": "rich",
    "ruamel": "ruamel.yaml",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "torch_geometric": "torch-geometric",
}
"""Their names for pip, by module."""


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        has_default = action.nargs != 0 and action.default is not None
        return f"{action.help} (default: %(default)s)" if has_default else action.help


class Parser(argparse.ArgumentParser):
    """Flags are declared with ``-``, and may be typed with ``_``."""

    def __init__(self, prog: str, description: str | None, *, needs_harness: bool = True) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=_Help)
        self.add_argument("--version", action="version", version=f"edgefuse {edgefuse.__version__}")
        self._needs_harness = needs_harness

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        dashed = [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), w) for w in words]
        args, unknown = self.parse_known_args(dashed)
        if unknown:
            raise InputError(f"unknown argument {unknown[0]!r}; {self._hint(unknown[0])}")
        return args

    def _hint(self, word: str) -> str:
        flags = [flag for action in self._actions for flag in action.option_strings]
        if not word.startswith("-"):
            meant = "--checkpoint" if "--checkpoint" in flags else "--dataset"
            example = f"a value follows its flag, as in {meant} {word}; " * (meant in flags)
            return f"{example}--help lists the flags"
        name = word.lstrip("-").partition("=")[0].lower()
        if "--set" in flags and _is_config_key(key := name.replace("-", "_")):
            return f"it is a key of a config, so write --set {key}=VALUE"
        # Without the dashes, which make any two flags look alike.
        by_name = {flag.lstrip("-"): flag for flag in flags}
        nearest = difflib.get_close_matches(name, by_name, n=1)
        return f"did you mean {by_name[nearest[0]]!r}?" if nearest else "--help lists the flags"

    def run(self, body: Callable[[argparse.Namespace], int], argv: Sequence[str] | None) -> int:
        """Run ``body`` on the parsed flags. Only a bug of ours ends in a traceback."""
        try:
            args = self.parse(argv)
            if self._needs_harness:
                _require_harness()
            with _plain_warnings():
                status = body(args)
            sys.stdout.flush()  # it too may lead to a full disk
            return status
        except KeyboardInterrupt:
            print(f"{self.prog}: interrupted", file=sys.stderr)
            return 130
        except Exception as error:
            if not isinstance(error, _EXPECTED) and not is_out_of_memory(error):
                raise
            message = " ".join(f"{'out of memory: ' * is_out_of_memory(error)}{error}".splitlines())
            print(f"{self.prog}: error: {printable(message)}", file=sys.stderr)
            try:
                sys.stdout.flush()
            except OSError:  # or Python would try again as it exits, and change the status
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 2

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def number(least: float, most: float, kind: type = float) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def parse(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is outside {least} to {most}")
        return kind(text)

    parse.__name__ = "integer" if kind is int else "number"  # as in "invalid integer value"
    return parse


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    return number(least, most, int)


width_type = integer(1, MAX_WIDTH)


def _require_harness() -> None:
    # Named one by one, since only the user knows where edgefuse was installed from.
    if missing := [name for module, name in _HARNESS_PACKAGES.items() if not find_spec(module)]:
        raise InputError(
            "the commands need edgefuse's `harness` extra; install it, or run: "
            f"pip install {' '.join(missing)}"
        )


def _is_config_key(key: str) -> bool:
    with suppress(ImportError, InputError):
        from edgefuse.harness.config.overrides import Override

        return bool(Override.of(key, None))
    return False


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """A line of our source tells a user nothing. Warnings from their own code keep theirs."""
    usual, package = warnings.formatwarning, Path(edgefuse.__file__).parent

    def spell(message: Any, category: Any, filename: str, lineno: int, line: Any = None) -> str:
        if Path(filename).is_relative_to(package):
            return f"warning: {message}\n"
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = spell
    try:
        yield
    finally:
        warnings.formatwarning = usual


def check_conv_type(name: str) -> str:
    from edgefuse.harness.config.model import CONV_TYPES

    return require_choice("conv type", name.lower(), CONV_TYPES)
