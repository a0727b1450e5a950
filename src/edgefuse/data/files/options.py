"""The arguments of ``read_graph`` that its parts share. None leaves a choice to the file."""

from collections.abc import Sequence
from dataclasses import dataclass

Column = str | int


def as_list(columns: Column | Sequence[Column] | None) -> list[Column]:
    return [columns] if isinstance(columns, str | int) else list(columns or ())


@dataclass(frozen=True)
class Options:
    encoding: str
    decimal: str | None
    missing_values: Sequence[str | float] | None

    layout: str | None
    header: bool | None
    edge_columns: Sequence[Column] | None
    weight_column: Column | None  # or False for no weights

    id_column: Column | None
    feature_columns: Sequence[Column] | None
    category_columns: Sequence[Column]
    ignore_columns: Sequence[Column]
    label_columns: Sequence[Column]
    split_column: Column | None
    json_lists: str | None
    require_labels: bool
    task: str
