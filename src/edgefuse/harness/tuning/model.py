"""What ``gnn-autotune --model`` does: a search for each kernel of a training step."""

import argparse
import sys
from dataclasses import replace
from typing import Any

from edgefuse.backends import tuned, use_backend
from edgefuse.errors import InputError
from edgefuse.harness.config.device import gpu_name
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.text import printable
from edgefuse.harness.config.versions import package_versions
from edgefuse.harness.outputs import refuse_overwriting, save_json
from edgefuse.harness.training.experiment import Experiment
from edgefuse.harness.tuning.report import FORMAT_VERSION
from edgefuse.tuning.generated import PassProblem, problems_of
from edgefuse.tuning.result import TuningError, spell, verdict
from edgefuse.tuning.search import Plan, count_trials, search
from edgefuse.tuning.space import build_space
from edgefuse.writing import check_writable


def autotune_model(configs: Configs, args: argparse.Namespace) -> int:
    if configs.dataset.dataset.level == "graph" or configs.training.training.num_neighbors:
        raise InputError("settings are tuned for one graph, and here each batch is another")
    refuse_overwriting(
        {"--json-out": args.json_out, "--study": args.study}, *vars(configs).values()
    )
    if args.json_out:
        check_writable(args.json_out, "--json-out")
    training = configs.training.with_training(cuda_graph=False)
    run = Experiment(replace(configs, training=training)).run
    device, name = run.trainer.device, printable(configs.model.name)
    print(f"{name}; {tuned.card_name(device)}\n{run.describe_data()}", flush=True)
    run.trainer.model.train()
    with use_backend(device.type):  # which fuses a small graph too, as a replay does
        # Blocks of edges, and drawn pairs, are smaller graphs that never come again.
        problems = problems_of(lambda: next(run.trainer.steps()), run.task.graph.num_edges // 2)
    if not problems:
        raise InputError(f"{name} runs no kernel with settings; gnn-benchmark --model says why")

    kernels: list[dict[str, Any]] = []
    for number, problem in enumerate(problems, 1):
        space = build_space(
            device.type, problem.space if isinstance(problem, PassProblem) else None
        )
        trials = int(min(count_trials(space, args.n_trials, is_grid=False), space.size))
        plan = Plan(space, trials, args.iters, args.warmup, args.study, not args.no_store, True)
        try:
            result = search(problem, plan)
        except TuningError as error:
            print(f"gnn-autotune: {problem.task}: {printable(str(error))}", file=sys.stderr)
            return 1
        print(
            f"{number}/{len(problems)} {problem.task}: {result.best_ms_per_iter:.4f} ms against "
            f"{result.default_ms_per_iter:.4f} with {spell(result.best_config)}: {verdict(result)}",
            flush=True,
        )
        keys = (
            "best_config",
            "best_ms_per_iter",
            "default_ms_per_iter",
            "is_faster",
            "auto_config",
        )
        stored_in = result.stored_in and str(result.stored_in)
        kernels.append(
            {
                "kernel": problem.task.op,
                **{k: getattr(result, k) for k in keys},
                "stored_in": stored_in,
            }
        )

    count = sum(bool(kernel["auto_config"]) for kernel in kernels)
    print(f"accelerate uses tuned settings for {count} of {len(kernels)} kernels")
    if args.json_out:
        content = {
            "format_version": FORMAT_VERSION,
            "kernels": kernels,
            "device": str(device),
            "gpu_name": gpu_name(device),
            "versions": package_versions(),
            "config": configs.dump(),
        }
        save_json(args.json_out, content)
    return 0
