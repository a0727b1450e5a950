"""Writes docs/pyg_convs.md by running a small case of each of PyG's convs. `make docs` runs it."""

import re
import sys
import warnings
from pathlib import Path

import torch

import edgefuse as ef
from edgefuse.nn._base import FusedLayer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.pyg_convs import NAMES, case

PAGE = Path(__file__).with_name("pyg_convs.md")
HEAD = """\
<!-- Written by `make docs`, from the cases in tests/support/pyg_convs.py. -->

# PyG's convs

What `accelerate` does with each conv class of PyG 2.8, for one choice of its options.
{fused} of the {built} that need no other package are fused: {whole} in full, and the others
apart from the operations named. A *layer* is [one of ours](layers.md), and the rest are the work
of [the compiler](compiler.md). For your own options, ask `fusion_report`.

| Class | Fused by | What is left to PyTorch |
|---|---|---|
"""


def row(name: str) -> tuple[str, str]:
    try:
        layer, arguments = case(name)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            ef.accelerate(layer)(*arguments)
    except ImportError:
        return "", "not tried: it needs another package"
    states = list(ef.nn.fusion_report(layer).values()) or ["PyG: it passes no messages"]
    noise = r"^(fused(, except for )?|PyG: )| at \S+:\d+| \(it does not work.*?\)| \(an op.*?\)"
    left = [re.sub(noise, "", state) for state in states]
    parts = dict.fromkeys(part for each in left for part in each.split("; ") if part)
    is_ours = any(isinstance(module, FusedLayer) for module in layer.modules())
    is_fused = any(state.startswith("fused") for state in states)
    return "layer" if is_ours else "compiler" if is_fused else "", "; ".join(parts)


def page() -> str:
    rows = {name: row(name) for name in NAMES}
    head = HEAD.format(
        fused=sum(bool(how) for how, _ in rows.values()),
        whole=sum(bool(how) and not left for how, left in rows.values()),
        built=sum(not left.startswith("not tried") for _, left in rows.values()),
    )
    return head + "".join(f"| `{name}` | {how} | {left} |\n" for name, (how, left) in rows.items())


if __name__ == "__main__":
    PAGE.write_text(page())
