"""The flags that several commands share, and the files that they name."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from edgefuse.errors import InputError
from edgefuse.harness.bench import RANDOM_DEGREE, RANDOM_NODES
from edgefuse.harness.cli.command import Parser, check_conv_type, integer
from edgefuse.harness.config.device import check_backend_name, check_device_name
from edgefuse.limits import MAX_HEADS

if TYPE_CHECKING:
    from edgefuse.harness.config.dataset import DatasetConfig
    from edgefuse.harness.config.experiment import Configs
    from edgefuse.harness.config.model import ModelConfig
    from edgefuse.harness.config.overrides import Override
    from edgefuse.harness.config.training import TrainingConfig

MAX_SEED = 2**32 - 1
MODEL_HELP = "model config, or your own class as file.py:Name or package.module:Name"


class Saved(NamedTuple):
    """A stored configuration, which stands in for the files that the flags do not name."""

    path: Path
    config: dict[str, Any]


def add_shared_flags(
    parser: Parser, *, dataset: str = "xor", model: str = "default, or gcn with --conv-type"
) -> None:
    add = parser.add_argument
    add("--dataset", help=f"data set config, or a graph file (default: {dataset})")
    add("--undirected", action="store_true", help="add the reverse of each edge of the data set")
    add("--model", help=f"{MODEL_HELP} (default: {model})")
    add_set_flag(parser)
    add("--conv-type", help="conv type of every layer, such as gcn, gat_v2 or gt")
    add("--backend", help="backend of every layer; gnn-info lists them (default: auto)")
    add("--device", help="auto, cpu, cuda or cuda:N (default: auto)")


def add_set_flag(parser: Parser) -> None:
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="override a key of any config, as in optimizer.lr=0.01 or arguments.num_layers=3",
    )


def read_overrides(args: argparse.Namespace) -> list["Override"]:
    from edgefuse.harness.config.overrides import Override

    return [Override.parse(text) for text in getattr(args, "set", None) or ()]


def refuse_training_overrides(args: argparse.Namespace) -> None:
    """For the commands that run a checkpoint."""
    from edgefuse.harness.config.training import TrainingConfig

    for override in read_overrides(args):
        if override.schema is TrainingConfig:
            raise InputError(
                f"--set: {override.key} is for training, which this command does not do"
            )


def read_dataset(args: argparse.Namespace, saved: Saved | None = None) -> "DatasetConfig":
    """This imports PyG, which takes seconds: call it last, so that other mistakes come at once."""
    from edgefuse.harness.config.dataset import DatasetConfig
    from edgefuse.harness.config.loader import restore_config
    from edgefuse.harness.config.overrides import overridden
    from edgefuse.harness.data.sources import dataset_config

    if saved and args.dataset is None:
        config = restore_config(DatasetConfig, saved.config.get("dataset"), saved.path)
    else:
        config = dataset_config("xor" if args.dataset is None else args.dataset)
    config = overridden(config, read_overrides(args))
    return config.with_dataset(undirected=True) if args.undirected else config


def read_model(args: argparse.Namespace, saved: Saved | None = None) -> "ModelConfig":
    from edgefuse.harness.config.loader import load_model_config, model_of_run
    from edgefuse.harness.config.overrides import overridden

    if saved:
        model = model_of_run(saved.config.get("model"), saved.path, args.model)
    else:
        # The blocks of gcn.yaml take every conv type.
        fallback = "default" if args.conv_type is None else "gcn"
        model = load_model_config(fallback if args.model is None else args.model)
    return overridden(model, read_overrides(args)).with_flags(
        conv_type=None if args.conv_type is None else check_conv_type(args.conv_type),
        backend=None if args.backend is None else check_backend_name(args.backend),
    )


def read_training(args: argparse.Namespace, saved: Saved | None = None) -> "TrainingConfig":
    """``args.config`` lists the training files, and ``args.profile`` is merged over them."""
    from edgefuse.harness.config.loader import load_training_config, restore_config
    from edgefuse.harness.config.overrides import overridden
    from edgefuse.harness.config.training import TrainingConfig

    profile = [] if args.profile is None else [args.profile]
    if saved and not args.config:
        config = restore_config(TrainingConfig, saved.config.get("training"), saved.path)
        if profile:
            config = config.model_copy(update={"profiler": load_training_config(profile).profiler})
    else:
        config = load_training_config([*(args.config or ["default"]), *profile])
    if profile:
        config = config.with_training(profile=True)
    if config.training.device == "cuda" and not (args.device or torch.cuda.is_available()):
        # turbo-gnn's configs all say so. A flag, or a GPU's index, is still taken at its word.
        print(
            "warning: training.device is cuda, and there is no GPU; using the CPU", file=sys.stderr
        )
        config = config.with_training(device="auto")
    config = overridden(config, read_overrides(args))
    if args.device is not None:
        config = config.with_training(device=check_device_name(args.device))
    return config


def add_graph_flags(parser: Parser) -> None:
    """For the commands that time kernels, and need no features or labels."""
    add = parser.add_argument
    add("--dataset", help="a data set config or a graph file (default: a random graph)")
    add("--num-nodes", type=integer(1), help=f"of the random graph (default: {RANDOM_NODES})")
    add("--avg-degree", type=integer(0), help=f"of the random graph (default: {RANDOM_DEGREE})")
    add("--undirected", action="store_true", help="add each edge's reverse")
    add("--no-self-loops", action="store_true", help="use the edges as they are listed")


def add_call_flags(add: Callable[..., object]) -> None:
    add("--heads", type=integer(1, MAX_HEADS), default=1, help="for gat, gat_v2 and gt")
    add("--amp", choices=["none", "bf16", "fp16"], default="none", help="half precision")


def add_timing_flags(parser: Parser, *, iters: int, warmup: int) -> None:
    add = parser.add_argument
    add("--iters", type=integer(1, 10**6), default=iters, help="timed calls")
    add("--warmup", type=integer(0, 10**6), default=warmup, help="untimed calls before them")
    add("--device", default="auto", help="auto, cpu, or a CUDA index")


def add_model_flags(parser: Parser, purpose: str) -> None:
    """For the commands that time kernels, where they take a whole model instead."""
    add = parser.add_argument
    add("--model", help=f"{purpose} {MODEL_HELP}")
    add("--config", action="append", help="with --model, training configs (default: default)")
    add_set_flag(parser)


def refuse_flags(parser: Parser, args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if getattr(args, name) != parser.get_default(name):
            raise InputError(f"--{name.replace('_', '-')} {why}")


def read_step_configs(
    parser: Parser, args: argparse.Namespace, of_layers: Iterable[str]
) -> "Configs":
    """``of_layers`` are the command's own flags that describe a single layer."""
    of_layers = (*of_layers, "heads", "num_nodes", "avg_degree")
    refuse_flags(parser, args, of_layers, "is for a single layer, not for --model")
    if args.amp == "fp16":
        raise InputError("--amp: a model trains in fp32 or bf16")
    unset = {"conv_type": None, "backend": None, "profile": None}
    device = None if args.device == "auto" else args.device
    args = argparse.Namespace(**vars(args) | unset | {"device": device})
    model, training, dataset = read_model(args), read_training(args), read_dataset(args)

    from edgefuse.harness.config.experiment import Configs

    return Configs(
        dataset.with_dataset(self_loops=False) if args.no_self_loops else dataset,
        model,
        training.with_training(use_amp=True) if args.amp == "bf16" else training,
    )
