"""Write a trained model's predictions for nodes, graphs or links. The data needs no labels."""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edgefuse.harness.cli import flags
from edgefuse.harness.cli.command import Parser, integer
from edgefuse.harness.config.device import check_backend_name
from edgefuse.harness.outputs import keep_earlier, refuse_overwriting, user_path
from edgefuse.writing import check_writable, replacing

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = (".csv", ".parquet")
# What a spreadsheet would run as a formula. A plain number, such as the class -1, is none.
_FORMULA = r"(?![-+]?[0-9.]+$)\s*[-=+@]|[\t\r]"


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gnn-predict", __doc__)
    add = parser.add_argument
    add(
        "--checkpoint", type=user_path, help="a run folder or a .pth file (default: the latest run)"
    )
    add("--dataset", help="data set config, or a graph file (default: as in training)")
    add("--undirected", action="store_true", help="add each edge's reverse (default: as trained)")
    add("--model", help="your own model, as in training; it is imported only if it is named here")
    flags.add_set_flag(parser)
    links = parser.add_mutually_exclusive_group().add_argument
    links("--pairs", type=user_path, help="for links: an edge list of the pairs to score")
    links(
        "--top-k", type=integer(1), help="for links: the best so many for each node (default: 10)"
    )
    add(
        "--out",
        type=user_path,
        default=Path("predictions.csv"),
        help="a .csv or .parquet file; an earlier one is kept",
    )
    add("--embeddings", type=user_path, help="also write the last hidden layer to this file")
    add("--backend", default="auto", help="gnn-info lists them")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--batch-size",
        type=integer(1),
        help="go layer by layer, with this many nodes at a time (default: if the graph is large)",
    )
    parser.set_defaults(conv_type=None)
    return parser.run(_predict, argv)


def _predict(args: argparse.Namespace) -> int:
    check_backend_name(args.backend)
    flags.refuse_training_overrides(args)
    named = {"--out": args.out, "--embeddings": args.embeddings}
    outputs = {flag: path for flag, path in named.items() if path}
    for flag, path in outputs.items():
        check_writable(path, flag, _SUFFIXES)

    from edgefuse.harness.inference.checkpoint import Checkpoint
    from edgefuse.harness.inference.prediction import run_checkpoint

    checkpoint = Checkpoint(args.checkpoint)
    saved = flags.Saved(checkpoint.path, checkpoint.config)
    model, config = flags.read_model(args, saved), flags.read_dataset(args, saved)
    refuse_overwriting(outputs, config, model, checkpoint.dataset, checkpoint.path, args.pairs)
    answers, embeddings = run_checkpoint(
        checkpoint,
        config,
        model,
        pairs=args.pairs,
        top_k=args.top_k,
        embeddings=bool(args.embeddings),
        device=args.device,
        batch_size=args.batch_size,
    )
    keep_earlier(*outputs.values())
    _write(args.out, answers)
    if embeddings is not None:
        _write(args.embeddings, embeddings)
    unit = checkpoint.dataset.dataset.level if checkpoint.dataset else "node"
    print(f"wrote {len(answers):,} {unit}s to {' and '.join(map(str, outputs.values()))}")
    return 0


def _write(path: Path, table: "pd.DataFrame") -> None:
    with replacing(path) as file:
        if path.suffix.lower() == ".parquet":
            table.to_parquet(file, index=False)
            return
        for name in table.select_dtypes(exclude="number"):
            text = table[name].astype(object)
            table = table.assign(**{name: text.mask(text.str.match(_FORMULA), "'" + text)})
        # Quotes also keep a semicolon or a tab in its cell, whatever a spreadsheet splits at.
        has_text = table.select_dtypes(exclude="number").size
        table.to_csv(file, index=False, quoting=csv.QUOTE_NONNUMERIC if has_text else None)
