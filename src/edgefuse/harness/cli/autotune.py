"""Search a backend's settings for the fastest, and store a gain where `auto` finds it."""

import argparse
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from edgefuse.errors import InputError
from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, check_conv_type, integer, width_type
from edgefuse.harness.outputs import user_path
from edgefuse.tuning.library import DEFAULT_ITERS, DEFAULT_WARMUP


def main(argv: Sequence[str] | None = None, *, search: str = "tpe") -> int:
    """`search` is the kind that runs if no flag asks for one."""
    parser = Parser("gnn-autotune", __doc__)
    add = parser.add_argument
    flags.add_model_flags(parser, "tune each kernel in a training step of this")
    add("--conv-type", "--layer", default="gcn", help="conv type")
    add("--backend", default="auto", help="gnn-info lists them; auto is our kernels")
    flags.add_graph_flags(parser)
    add("--in-ch", "--feature-dim", type=width_type, default=128, help="width")
    add("--out-ch", type=width_type, help="the width that is aggregated (default: --in-ch)")
    add("--mode", choices=["forward", "train"], help="(default: train, forward plus backward)")
    flags.add_call_flags(add)
    space = parser.add_mutually_exclusive_group().add_argument
    space("--optuna-config", help="YAML of choices and ranges, for TPE (default: all settings)")
    space("--param-space", help="YAML of lists, inline or a file, for a full grid")
    add("--search", choices=["tpe", "grid"], help="(default: as the other flags imply)")
    add("--n-trials", type=integer(1, 10**5), help="of TPE, with earlier runs' (default: 100)")
    flags.add_timing_flags(parser, iters=DEFAULT_ITERS, warmup=DEFAULT_WARMUP)
    add("--no-optimize", action="store_true", help="tune for a graph without optimize()")
    add("--no-store", action="store_true", help="only report the winner")
    add("--study", type=user_path, help="SQLite file of the trials (default: one in the cache)")
    add("--plot", type=user_path, help="(default: beside --json-out, or in runs/autotune)")
    add("--json-out", type=user_path, help="also write the result here; an earlier file is kept")
    return parser.run(partial(_autotune, parser, default_search=search), argv)


def _autotune(parser: Parser, args: argparse.Namespace, default_search: str) -> int:
    if find_spec("optuna") is None:
        raise InputError("missing optuna; run: pip install optuna")
    if args.model is not None:
        of_layers = ["conv_type", "backend", "in_ch", "out_ch", "mode", "optuna_config"]
        of_layers += ["param_space", "search", "no_optimize", "plot"]
        configs = flags.read_step_configs(parser, args, of_layers)

        from edgefuse.harness.tuning.model import autotune_model

        return autotune_model(configs, args)
    flags.refuse_flags(parser, args, ("config", "set"), "needs --model")
    args.conv_type = check_conv_type(args.conv_type)
    from edgefuse.harness.tuning.command import autotune

    return autotune(args, default_search)
