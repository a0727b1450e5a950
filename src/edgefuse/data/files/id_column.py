"""Whether a node table has a header, and which column holds its ids. The edges help to tell."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edgefuse.data.files.cells import Cells, is_number
from edgefuse.data.files.edges import Edges
from edgefuse.data.files.options import Options
from edgefuse.data.files.table import Table
from edgefuse.errors import InputError

_ID_NAME = re.compile(r"id|(node|vertex)([ _.]?id)?", re.IGNORECASE)
_LIKE_AN_ID_NAME = re.compile(
    r"(?i:(.*[ _.])?(id|key|name)|(node|vertex)(id)?)|.*[a-z](Id|ID)|(?i:id[ _.].*)"
)
_LABEL_NAMES = ("label", "labels", "class", "target", "y")
_SAMPLE_ROWS = 1000


def with_any_header(table: Table, options: Options, edges: Edges) -> Table:
    if table.names is not None:
        return table
    if any(map(_ID_NAME.fullmatch, table.commented_names)):
        return table.with_commented_header()
    chosen = [options.id_column, *(options.feature_columns or ())]
    first, second = table.row(0), table.row(1)
    if any(isinstance(column, str) for column in chosen) or any(map(_ID_NAME.fullmatch, first)):
        return table.with_header()
    key = 0 if options.id_column is None else table.position(options.id_column, "id_column")
    if is_number(first[key]) or any(
        end.integers is None and end.has_any([first[key]]) for end in (edges.sources, edges.targets)
    ):
        return table
    numbered = list(map(str, range(table.width - 1)))  # as pandas names columns
    is_header = is_number(second[key]) or (table.width > 2 and first[1:] == numbered)
    is_header |= not any(map(is_number, first)) or (not first[key] and bool(second[key]))
    return table.with_header() if is_header else table


def named_ids(table: Table) -> list[int]:
    return [p for p, name in enumerate(table.names or ()) if _ID_NAME.fullmatch(name)]


def choose_id(table: Table, options: Options, edges: Edges, *, has_every_node: bool) -> int:
    """The column named like ids, or else the one whose cells are the edges' nodes."""
    if options.id_column is not None:
        return table.position(options.id_column, "id_column")
    named = named_ids(table)
    if len(named) == 1:
        return named[0]
    columns = named or list(range(table.width))
    first = next((p for p in columns if not table.is_index(p) or not table.is_empty(p)), 0)
    if table.names is None:
        return first

    def is_like_ids(position: int) -> bool:
        return _LIKE_AN_ID_NAME.fullmatch(table.name(position)) is not None

    labels = [p for name in (*options.label_columns, *_LABEL_NAMES) for p in table.find(name)]
    columns = [position for position in columns if position not in labels] or columns
    shares = {p: _share_of_nodes(table, p, edges, has_every_node) for p in columns}
    fits = [p for p in columns if shares[p] == 1 or (shares[p] > 0.5 and is_like_ids(p))]
    plain = [position for position in fits if not table.is_index(position)]
    likely = [position for position in plain if is_like_ids(position)] or plain
    if not likely:
        return fits[0] if fits else max(columns, key=lambda p: (shares[p] > 0.5, p == first))
    choice = likely[0]
    if not is_like_ids(choice) and table[choice].integers is not None:
        # A rank or a count can pass for the nodes by chance, so a column named like ids goes first.
        keys = [p for p in columns if is_like_ids(p) and not table.name(p).lower().endswith("name")]
        keys = [p for p in keys if len(table[p].text.unique()) == len(table)]
        fits += keys
    rivals = likely[1:] if is_like_ids(choice) else [p for p in fits if p != choice]
    rivals += [position for position in fits if shares[position] > shares[choice]]
    rivals = [p for p in rivals if not table[p].text.equals(table[choice].text)]
    if rivals:
        one, other = sorted([choice, rivals[0]])
        raise InputError(
            f"columns {table.shown(one)} and {table.shown(other)} could both hold the node ids; "
            f"set id_column: {table.name(one)[:40]} or {table.name(other)[:40]}"
        )
    return choice


def _share_of_nodes(table: Table, position: int, edges: Edges, has_every_node: bool) -> float:
    """How much of a sample of the edges' nodes a column has; or of it, the edges have."""
    top = table.columns[position][:_SAMPLE_ROWS]
    if pa.types.is_nested(top.type) or pc.count_distinct(top).as_py() < len(top):
        return 0
    ends = [edges.sources, edges.targets]
    few, many = (ends, [table[position]]) if has_every_node else ([table[position]], ends)
    sample = pa.concat_arrays([_spelling(cells, _SAMPLE_ROWS) for cells in few]).unique()
    is_found = np.zeros(len(sample), bool)
    for cells in many:
        is_found[np.asarray(pc.index_in(_spelling(cells), sample).drop_null())] = True
    return float(is_found.mean()) if len(sample) else 0


def _spelling(cells: Cells, count: int | None = None) -> pa.Array:
    """Alike for ``7`` and ``7.0``, and for the Unicode forms of a name."""
    text = cells.text[:count].combine_chunks()
    if cells.integers is not None:
        return text
    return pc.utf8_normalize(pc.replace_substring_regex(text, r"\.0*$", ""), "NFD")
