"""Train a model on nodes, links or graphs. A config is a YAML file, or a shipped one's name."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefuse.errors import InputError
from edgefuse.harness import ranks
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, integer
from edgefuse.harness.outputs import refuse_overwriting, user_path
from edgefuse.harness.storage.formats import read_json
from edgefuse.harness.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from edgefuse.harness.config.training import TrainingConfig
    from edgefuse.harness.training.experiment import Experiment
    from edgefuse.harness.training.search import Search


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-train", __doc__)
    flags.add_shared_flags(parser)
    add, seed = parser.add_argument, integer(0, flags.MAX_SEED)
    add(
        "--config",
        action="append",
        help="training config; repeat it to merge several, later ones winning (default: default)",
    )
    add(
        "--seed",
        "--seeds",
        nargs="+",
        type=seed,
        help="one run for each; several give a mean and deviation (default: training.seed)",
    )
    add(
        "--split",
        "--splits",
        nargs="+",
        help="one run for each of these split numbers, or 'all' (default: dataset.split)",
    )
    add(
        "--search",
        metavar="SPACE",
        help="search the keys in this YAML file on the validation split, then train the best",
    )
    add("--out", type=user_path, help="run folder (default: runs/train, then runs/train-2, ...)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--overwrite", action="store_true", help="replace the run that the folder holds")
    existing(
        "--resume",
        nargs="?",
        type=user_path,
        const=True,
        metavar="FOLDER",
        help="go on with the run in this folder, in --out, or else the latest in runs/",
    )
    add(
        "--profile",
        nargs="?",
        const="profile",
        metavar="YAML",
        help="trace a few epochs, with this profiler config or the shipped one",
    )
    add("--record-snapshots", action="store_true", help="write a snapshot of CUDA memory")
    return parser.run(_train, argv)


@ranks.joined()
def _train(args: argparse.Namespace) -> int:
    return _resume(args) if args.resume else _start(args)


def _start(args: argparse.Namespace) -> int:
    if args.out and not args.overwrite:
        RunFolder(args.out).refuse_if_taken()
    experiment = _build_experiment(args)
    # Claimed last, so that a mistake above leaves no folder behind and overwrites nothing.
    folder = RunFolder(args.out or RunFolder.unnamed_path(overwrite=args.overwrite))
    inputs = *vars(experiment.configs).values(), args.search and user_path(args.search)
    refuse_overwriting({"--out": folder.files()}, *inputs)
    with folder.claimed(overwrite=args.overwrite):
        experiment.train(folder, record_snapshots=args.record_snapshots)
    return 0


def _find_run(args: argparse.Namespace) -> tuple[RunFolder, dict[str, Any] | None]:
    """The folder to resume, and its ``search.json`` or ``run.json``."""
    named = None if args.resume is True else args.resume
    if named and args.out and named.resolve() != args.out.resolve():
        raise InputError("--resume and --out name different folders; a run goes on where it is")
    folder = RunFolder(named or args.out) if named or args.out else RunFolder.latest()
    # With no such file, the run was killed before its first, and starts from the beginning.
    stored = read_json(_description(folder)) if _description(folder).is_file() else None
    if stored is None and ((named and not args.out) or folder.files()):
        raise InputError(f"cannot resume: {folder.path} is not a run folder with a run.json")
    return folder, stored


def _description(folder: RunFolder) -> Path:
    return folder.search if folder.search.exists() else folder.description


def _resume(args: argparse.Namespace) -> int:
    folder, stored = ranks.from_main(lambda: _find_run(args))
    path = ranks.from_main(lambda: _description(folder))
    if args.search and stored and path != folder.search:
        raise InputError(f"{folder.path} holds a run, not a search; choose another --out")
    saved = flags.Saved(path, stored.get("config", {})) if stored else None
    experiment = _build_experiment(args, saved, stored and stored.get("space"))

    from edgefuse.harness.ranks import say

    with folder.locked():
        if stored:
            experiment.prepare_to_resume(folder)
        else:
            folder.refuse_if_taken()
            say(f"nothing to resume in {folder.path}; starting from the beginning")
        experiment.train(folder, record_snapshots=args.record_snapshots)
    return 0


def _build_experiment(
    args: argparse.Namespace, saved: flags.Saved | None = None, saved_space: object = None
) -> "Experiment | Search":
    from edgefuse.harness.config.loader import restore_config
    from edgefuse.harness.config.search_space import SearchSpace, load_search_space

    space = load_search_space(args.search) if args.search else None
    if saved and saved_space and not space:
        space = restore_config(SearchSpace, saved_space, saved.path)
    model = flags.read_model(args, saved)
    training = _with_runs(flags.read_training(args, saved), args.seed, args.split)
    dataset = flags.read_dataset(args, saved)

    from edgefuse.harness.config.experiment import Configs
    from edgefuse.harness.training.experiment import Experiment

    if saved:
        before = Configs.restore(saved.config, saved.path)
        dataset = dataset.prepared_like(before.dataset)
        if training.training.cuda_graph == "auto":  # a run goes on as it began
            training = training.with_training(cuda_graph=before.training.training.cuda_graph)
    if space is None:
        return Experiment(Configs(dataset, model, training))
    if find_spec("optuna") is None:
        raise InputError("--search needs optuna; run: pip install optuna")
    from edgefuse.harness.training.search import Search

    return Search(Configs(dataset, model, training), space)


def _with_runs(
    config: "TrainingConfig", seeds: list[int] | None, splits: list[str] | None
) -> "TrainingConfig":
    if seeds:
        distinct = list(dict.fromkeys(seeds))
        config = config.with_training(seed=seeds[0], seeds=distinct if distinct[1:] else None)
    if splits == ["all"]:
        return config.with_training(splits="all")
    if splits:
        if not all(split.isdecimal() and int(split) <= flags.MAX_SEED for split in splits):
            raise InputError(f"--split takes split numbers or 'all', not {' '.join(splits)!r}")
        return config.with_training(splits=list(dict.fromkeys(map(int, splits))))
    return config
