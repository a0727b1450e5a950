"""Report a checkpoint's validation and test metrics, on any backend."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgefuse.harness import ranks
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, integer
from edgefuse.harness.config.device import check_device_name, select_device
from edgefuse.harness.outputs import refuse_overwriting, save_json, user_path
from edgefuse.harness.storage.formats import FORMAT_VERSION
from edgefuse.writing import check_writable

if TYPE_CHECKING:
    from edgefuse.harness.config.model import ModelConfig

_IF_SAMPLED = "for a model that was trained in batches (default: as in training)"
_LOADER_FLAGS = ("batch_size", "num_workers", "pin_memory")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-validate", __doc__)
    add = parser.add_argument
    add(
        "--checkpoint", type=user_path, help="a .pth file or a run folder (default: the latest run)"
    )
    flags.add_shared_flags(parser, dataset="as in training", model="as in training")
    add("--split", type=integer(0, flags.MAX_SEED), help="split number (default: as in training)")
    add("--json-out", type=user_path, help="also write the metrics here; an earlier file is kept")
    add("--batch-size", type=integer(1), help=f"nodes or graphs in a batch, {_IF_SAMPLED}")
    add("--num-workers", type=integer(0), help=f"threads that make batches, {_IF_SAMPLED}")
    add("--pin-memory", action="store_true", default=None, help=f"pin rows, {_IF_SAMPLED}")
    return parser.run(_validate, argv)


@ranks.joined()
def _validate(args: argparse.Namespace) -> int:
    from edgefuse.harness.inference.checkpoint import Checkpoint
    from edgefuse.harness.inference.validation import SCORED_PARTS, validate
    from edgefuse.harness.ranks import say
    from edgefuse.harness.training.display import describe_scores

    flags.refuse_training_overrides(args)
    checkpoint = Checkpoint(args.checkpoint)
    path, trained = checkpoint.path, checkpoint.dataset
    saved = flags.Saved(path, checkpoint.config)
    model = _model(args, saved)
    name = check_device_name(args.device or "auto")
    device = ranks.own_device(select_device(name, model.backends), name)
    dataset = checkpoint.like_training(flags.read_dataset(args, saved))
    if args.split is not None:
        dataset = dataset.with_dataset(split=args.split)
    if args.json_out:
        inputs = dataset, trained, model, path, *checkpoint.folder.files()
        ranks.from_main(lambda: refuse_overwriting({"--json-out": args.json_out}, *inputs))
        ranks.from_main(lambda: check_writable(args.json_out, "--json-out"))

    settings = checkpoint.settings(**{key: getattr(args, key) for key in _LOADER_FLAGS})
    is_asked = "split" in dataset.dataset.model_fields_set
    redraw = bool(trained and is_asked and trained.dataset.split != dataset.dataset.split)
    result = validate(checkpoint, dataset, model, device, settings, redraw=redraw)
    say(
        f"{path}: epoch {checkpoint.epoch}; {result['dataset']}, split {result['split']}; "
        f"backend {'+'.join(result['backends'])} on {device}"
    )
    for part, title in SCORED_PARTS.items():
        if count := result.get(f"{part}_{(unit := dataset.dataset.level)}s"):
            say(f"{title} {describe_scores(result, part)} ({count:,} {unit}s)")
    if args.json_out and ranks.is_main():
        content = {"format_version": FORMAT_VERSION, "checkpoint": str(path), **result}
        save_json(args.json_out, content)
    return 0


def _model(args: argparse.Namespace, saved: flags.Saved) -> "ModelConfig":
    from edgefuse.harness.config.loader import restore_config
    from edgefuse.harness.config.model import ModelConfig
    from edgefuse.harness.ranks import warn

    model = flags.read_model(args, saved)
    if args.backend is None and (
        args.model is None or model.is_own
    ):  # the one that trained it may not run here
        model = model.with_flags(conv_type=None, backend="auto")
    if saved.config.get("model"):
        # Many conv types have no weights, so the wrong one would load without a word.
        trained = restore_config(ModelConfig, saved.config["model"], saved.path)
        before, now = trained.name, model.name
        if before != now:
            warn(f"the checkpoint was trained with {before}, and is validated with {now}")
    return model
