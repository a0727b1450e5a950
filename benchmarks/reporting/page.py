"""Rewrites what stands between `<!-- begin NAME -->` and `<!-- end NAME -->` in the documents."""

import re

from reporting import chart, costs, peers, step_tables
from reporting.cells import GENERATED_GRAPHS
from reporting.markdown import RECORDED, paragraphs
from reporting.store import Store

DOCUMENTS = (
    "README.md",
    "docs/performance.md",
    "benchmarks/results/steps.md",
    "benchmarks/results/operations.md",
)
CHART = "docs/performance.svg"
CPU_SECTIONS = ("cpu", "threads")

STEP_BLOCKS = {
    "headline": step_tables.headline,
    "losses": step_tables.losses,
    "best-modes": step_tables.best_modes,
    "steps": step_tables.every_step,
    "growth": step_tables.growth,
}
"""Each is there twice, as `gpu-NAME` and `cpu-NAME`."""
CELL_BLOCKS = {
    "summary": peers.summary,
    "compiled": peers.compiled,
    "times": peers.our_times,
    "cases": peers.every_case,
    "behind": peers.behind,
    "shapes": peers.shapes,
    "shape-cases": peers.every_shape,
    "options": costs.options,
    "growth": costs.growth,
    "stars": costs.stars,
    "optimize": costs.optimizing,
}


def blocks(folder):
    """The text of each block that has results."""
    texts = {
        f"{device}-{name}": make(run) if name == "losses" else step_tables.captioned(run, make(run))
        for device, run in step_tables.latest_runs(folder).items()
        for name, make in STEP_BLOCKS.items()
    }
    results = Store(folder).results()
    texts |= {name: _captioned(make(results), results) for name, make in CELL_BLOCKS.items()}
    for name in CPU_SECTIONS:
        if (path := folder / f"{name}.md").exists():
            texts[name] = path.read_text(encoding="utf-8").strip()
    return {name: text for name, text in texts.items() if text}


def rewrite(root, folder):
    """A block with no results keeps its text."""
    chart.draw(step_tables.latest_runs(folder).values(), root / CHART)
    pages = {root / name: (root / name).read_text(encoding="utf-8") for name in DOCUMENTS}
    for name, text in blocks(folder).items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        pattern = re.compile(f"{begin}.*?{end}", re.DOTALL)
        if not (places := [path for path, page in pages.items() if pattern.search(page)]):
            raise SystemExit(f"{begin} and {end} are in none of {', '.join(DOCUMENTS)}")
        for path in places:
            before, after = pattern.split(pages[path], maxsplit=1)
            pages[path] = f"{before}{begin}\n\n{text}\n\n{end}{after}"
    for path, page in pages.items():
        path.write_text(page, encoding="utf-8")


def _captioned(text, results):
    if not text:
        return None
    caption = f"{results.hardware}, {'; '.join(sorted(set(results.software.values())))}."
    if RECORDED in text:
        caption += f" {RECORDED} From a peer's recorded time, not measured with ours"
        is_generated = any(f"`{graph}`" in text for graph in GENERATED_GRAPHS)
        caption += "; on a generated graph, for another random draw." if is_generated else "."
    return paragraphs(text, f"<sub>{caption}</sub>")
