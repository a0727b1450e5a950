"""Trace a few training steps, for Perfetto and TensorBoard."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from edgefuse.harness import ranks
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser
from edgefuse.harness.outputs import refuse_overwriting, user_path
from edgefuse.harness.storage.run_folder import ProfileFolder


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-profile", __doc__)
    flags.add_shared_flags(parser)
    add = parser.add_argument
    add(
        "--training",
        "--config",
        dest="config",
        action="append",
        help="training config; repeat it to merge several, later ones winning (default: default)",
    )
    add("--profile", metavar="YAML", help="profiler config (default: the training config's)")
    add(
        "--out",
        type=user_path,
        help="folder (default: profiler.output_dir, or runs/profile, then runs/profile-2, ...)",
    )
    add("--overwrite", action="store_true", help="replace the profile that the folder holds")
    return parser.run(_profile, argv)


@ranks.joined()
def _profile(args: argparse.Namespace) -> int:
    model, training = flags.read_model(args), flags.read_training(args)
    out = args.out or training.profiler.output_dir
    if out and not args.overwrite:
        ProfileFolder(Path(out)).refuse_if_taken()
    dataset = flags.read_dataset(args)

    from edgefuse.harness.config.experiment import Configs
    from edgefuse.harness.training.experiment import Experiment

    profiler = training.profiler
    steps = profiler.cycle * profiler.repeat or max(profiler.cycle, training.training.epochs)
    # The schedule of the learning rate must reach to the last step.
    # The first step of the user's own model is not traced.
    training = training.with_training(
        epochs=max(steps + model.is_own, training.training.epochs), profile=True
    )
    experiment = Experiment(Configs(dataset, model, training))
    folder = ProfileFolder(Path(out or ProfileFolder.unnamed_path(overwrite=args.overwrite)))
    refuse_overwriting({"--out": folder.files()}, dataset, model, training)
    with folder.claimed(overwrite=args.overwrite):
        experiment.profile(folder, steps)
    return 0
