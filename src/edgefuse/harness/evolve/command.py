"""What ``gnn-evolve`` does with its flags."""

import argparse
import hashlib
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from edgefuse import native
from edgefuse.backends.tuned import processor_name
from edgefuse.errors import InputError
from edgefuse.harness.bench.workload import MULTI_HEAD
from edgefuse.harness.config.device import select_device
from edgefuse.harness.config.text import printable
from edgefuse.harness.evolve import folder as results
from edgefuse.harness.evolve.edits import read_program
from edgefuse.harness.evolve.evaluation.child import Limits
from edgefuse.harness.evolve.evaluation.evaluator import Evaluator
from edgefuse.harness.evolve.graphs import DEFAULT_EDGES, SEARCHED, Topology
from edgefuse.harness.evolve.outputs import PATCH, verdict, write_best
from edgefuse.harness.evolve.page import write_page
from edgefuse.harness.evolve.proposers import Proposer
from edgefuse.harness.evolve.proposers.alternatives import AlternativesProposer
from edgefuse.harness.evolve.proposers.prompts import Prompts, kernel_files
from edgefuse.harness.evolve.records import Candidate, Program, Rejection, Target
from edgefuse.harness.evolve.regions import Sources, fingerprint
from edgefuse.harness.evolve.search import Schedule, Search
from edgefuse.harness.evolve.store import Store
from edgefuse.harness.outputs import refuse_overwriting
from edgefuse.native.prebuilt import recipe_digest
from edgefuse.resources import resource_dir
from edgefuse.tuning.workload import DTYPES, require_rows

if TYPE_CHECKING:
    from edgefuse.harness.bench.graphs import GraphSource

_MOST_PROGRAM_BYTES = 2**20


def evolve(args: argparse.Namespace) -> int:
    if not args.report:
        return _search(args)
    if args.results_dir is None or not (args.results_dir / results.STORE).is_file():
        raise InputError(f"--report needs a --results-dir that has a {results.STORE}")
    with results.open_store(args.results_dir) as store:
        return _report(store, args.results_dir)


def _search(args: argparse.Namespace) -> int:
    target = _target(args)
    sources = Sources.read(resource_dir("csrc"), target.backend, target.kernel)
    start = _start(args.init_program, sources)
    proposer = _proposer(args, target, sources, start)
    folder = args.results_dir or Path("runs", "evolve", f"{target.conv_type}_{target.backend}")
    graphs = _graph_sources(args.dataset or [])
    written = {"--results-dir": results.written_files(folder)}
    refuse_overwriting(written, args.init_program, *(graph.config for graph in graphs))
    topologies = _topologies(graphs, target.backend)
    limits = Limits(args.timeout, int(args.memory_gb * 2**30))
    _check_room(target, max(each.num_nodes for each in topologies.values()), limits.memory_bytes)
    schedule = Schedule(args.num_generations, args.explore_fraction, args.jobs)

    def show(candidate: Candidate) -> None:
        line = f"{candidate.generation:4} {candidate.phase:8}{candidate.outcome()}"
        print(printable(f"{line}  [{candidate.note}]"), flush=True)
        write_page(store, folder / results.PAGE)

    try:
        conditions = _conditions(target, topologies, start)
        with results.open_store(folder) as store, results.scratch_space(folder) as scratch:
            store.begin(target, sources, conditions)
            print(printable(f"{target}; regions: {', '.join(start)}; in {folder}"), flush=True)
            evaluator = Evaluator(target, sources, topologies, scratch, limits, args.jobs)
            Search(store, evaluator, proposer, schedule, show).run(start)
            if len(store.candidates()) <= schedule.generations:
                print("The declared alternatives are used up.")
            return _report(store, folder)
    except native.BuildError as error:
        raise InputError(str(error)) from error


def _report(store: Store, folder: Path) -> int:
    write_page(store, folder / results.PAGE)
    write_best(store, folder / results.BEST)
    lines = [*verdict(store), f"The page: {folder / results.PAGE}"]
    if (result := store.result()) and result.is_gain:
        lines.append(
            f"Read {folder / results.BEST / PATCH}, and `git apply` it in edgefuse's checkout."
        )
    print("", *map(printable, lines), sep="\n")
    return 0


def _target(args: argparse.Namespace) -> Target:
    if sys.platform != "linux":
        raise InputError("the evaluator needs Linux")
    conv_type = args.conv_type
    if args.heads > 1 and conv_type not in MULTI_HEAD:
        raise InputError(f"{conv_type!r} has no heads; --heads is for {', '.join(MULTI_HEAD)}")
    backend = select_device("auto", [args.backend]).type
    target = Target(conv_type, backend, args.mode, args.feature_dim, args.heads, args.amp)
    if problem := target.case(args.feature_dim).problem():
        raise InputError(problem)
    return target


def _start(path: Path | None, sources: Sources) -> Program:
    if path is None:
        return sources.original
    if path.stat().st_size > _MOST_PROGRAM_BYTES:
        raise InputError(f"--init-program: {path} is larger than 1 MiB")
    try:
        return read_program(path.read_text("utf-8-sig"), sources)
    except UnicodeDecodeError:
        raise InputError(f"--init-program: {path} is not UTF-8 text") from None
    except Rejection as rejection:
        raise InputError(f"--init-program: {path}: {rejection.reason}") from None


def _proposer(
    args: argparse.Namespace, target: Target, sources: Sources, start: Program
) -> Proposer:
    if args.endpoint is None and args.model is None:
        return AlternativesProposer(start, target.amp != "none", args.seed)
    if not args.endpoint or not args.model:
        raise InputError("a language model needs both --endpoint and --model")
    if not re.fullmatch(r"https?://[^\s/]+\S*", args.endpoint):
        raise InputError("--endpoint must be a URL such as http://127.0.0.1:8080/v1")
    if not (find_spec("openai") and find_spec("dotenv")):
        raise InputError("--endpoint needs more; run: pip install openai python-dotenv")
    from edgefuse.harness.evolve.proposers.model import ModelProposer

    context = {} if args.regions_only else kernel_files(resource_dir("csrc"), target)
    prompts = Prompts(target, sources, _machine(target.backend), context)
    return ModelProposer(
        args.endpoint, args.model, args.max_tokens, prompts, args.seed, args.temperature
    )


def _graph_sources(datasets: list[str]) -> list["GraphSource"]:
    if not datasets:
        return []
    from edgefuse.harness.bench.graphs import GraphSource  # which imports PyG

    return [GraphSource.named(name, name) for name in datasets]


def _topologies(sources: list["GraphSource"], device: str) -> dict[str, Topology]:
    if not sources:
        return {name: generate(DEFAULT_EDGES[device]) for name, generate in SEARCHED.items()}
    topologies = {}
    for source in sources:
        graph = source.prepare(source.topology(), torch.device("cpu"))
        if not graph.num_edges:
            raise InputError(f"--dataset: {source.name} has no edges to time")
        edges = torch.stack(graph.endpoints()).int()
        topologies[printable(source.name)] = Topology(edges, graph.num_dst)
    return topologies


def _check_room(target: Target, num_nodes: int, child_bytes: int) -> None:
    """Or the original would be rejected as out of memory, after minutes of compiling."""

    width, dtype = target.feature_dim, DTYPES[target.amp]
    require_rows(num_nodes, width, dtype, torch.device(target.backend))
    if target.backend == "cpu" and 2 * num_nodes * width * dtype.itemsize > child_bytes:
        raise InputError(f"{num_nodes:,} rows of width {width:,} do not fit in --memory-gb")


def _conditions(target: Target, topologies: dict[str, Topology], start: Program) -> dict[str, Any]:
    """What must be the same when a search resumes."""
    edges = hashlib.sha256()
    for topology in topologies.values():
        edges.update(topology.edge_index.contiguous().numpy().data)
    return {
        "machine": _machine(target.backend),
        "graphs": list(topologies),
        "edge digest": edges.hexdigest()[:12],
        "kernel source digest": recipe_digest(target.backend)[:12],
        "initial program digest": hashlib.sha256(fingerprint(start).encode()).hexdigest()[:12],
    }


def _machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{processor_name()}, {torch.backends.cpu.get_cpu_capability()}"
