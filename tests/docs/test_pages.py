"""The API reference is current, every link leads somewhere, and every command's flags exist."""

import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

import edgefuse as ef
from edgefuse.harness.cli.command import Parser

ROOT = Path(__file__).parents[2]
PATTERNS = ("*.md", "docs/*.md", "examples/*.md", "benchmarks/**/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
REFERENCE = (ROOT / "docs/api.md").read_text()


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_api.py"))["page"]()
    assert page == REFERENCE, "a docstring or signature has changed: run `make docs`"


def test_the_reference_has_every_public_name_and_example():
    assert [name for name in ef.__all__ if f"### `ef.{name}`" not in REFERENCE] == []
    # That is how the docstrings' examples get to run.
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert [line for line in re.findall(r"(?m)^ *(>>> .*)", source) if line not in REFERENCE] == []


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_examples_are_listed():
    listing = (ROOT / "examples/README.md").read_text()
    assert [each for each in ROOT.glob("examples/*.py") if f"({each.name})" not in listing] == []


def test_the_commands_take_the_flags_that_the_pages_give_them(monkeypatch):
    monkeypatch.setattr(Parser, "run", lambda parser, body, argv: parser.parse(argv))
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", "".join(page.read_text() for page in PAGES))
    calls = re.findall(r"(?m)^(?:torchrun .*)?gnn-(\w+)(.*)", "".join(blocks).replace("\\\n", ""))
    assert len(calls) > 40
    for name, flags in calls:
        command = importlib.import_module(f"edgefuse.harness.cli.{name}")
        assert command.main(shlex.split(flags, comments=True))
