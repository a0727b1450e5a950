"""The Jinja settings of every HTML page."""

from pathlib import Path

import jinja2


def html_environment(folder: Path) -> jinja2.Environment:
    """For those in `folder` and the shared style. Text is escaped, and an unknown name raises."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
