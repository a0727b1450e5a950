"""The tables that set our times beside other libraries'."""

from collections import Counter
from typing import NamedTuple

from reporting import cells
from reporting.cells import COLUMNS, FLOOR, OPTIMIZED, OURS, PLAIN, REAL_GRAPHS, standard
from reporting.markdown import RECORDED, bold, mean, number, paragraphs, ratio, table, times

PEERS = {
    "cusparse": "cuSPARSE",
    "turbo-gnn": "turbo-gnn",
    "cudnn": "cuDNN",
    "pyg": "Eager PyG",
    cells.SPARSE: "Sparse PyG",
    cells.COMPILED: "Compiled PyG",
}
SHAPE_PEERS = ("cusparse", "pyg", cells.COMPILED)
OP_NAMES = {"sum": "Sum", "max": "Max", "gat": "GAT", "gatv2": "GATv2", "gt": "Dot attention"}
COLUMN_NAMES = [" ".join(column) for column in COLUMNS]


class Lead(NamedTuple):
    """The fastest peer's time over ours."""

    factor: float | None = None
    peer: str = ""
    recorded: bool = False

    def __str__(self):
        if self.factor is None:
            return ""
        return bold(times(self.factor), self.factor < 1) + RECORDED * self.recorded


def lead(results, case, system=OPTIMIZED):
    ours, best = results[case.by(system)].ms, results.best(case, *PEERS)
    return Lead(best.ms / ours, PEERS[best.system], best.recorded) if ours and best else Lead()


def leads(results, op, precision, system=OPTIMIZED):
    return [lead(results, standard(graph, op, precision), system) for graph in REAL_GRAPHS]


def mean_lead(each):
    """With the peer that is fastest most often. It counts as recorded if any time in it is."""
    ((usual, _),) = Counter(one.peer for one in each).most_common(1)
    return Lead(mean(one.factor for one in each), usual, any(one.recorded for one in each))


def lead_beside_compiled(results, op, precision):
    """On the graphs where compiled PyG is among the peers. Empty unless it ran on each."""
    cases = [standard(graph, op, precision) for graph in cells.SHAPE_GRAPHS]
    if not all(results[case.by(cells.COMPILED)].ms for case in cases):
        return Lead()
    return mean_lead([lead(results, case) for case in cases])


def _beside_compiled(results, op, precision):
    cases = (standard(graph, op, precision).by(cells.COMPILED) for graph in cells.SHAPE_GRAPHS)
    failure = max(results[case].failure for case in cases)
    return f"({failure})" if failure else str(lead_beside_compiled(results, op, precision))


def _microseconds(results, cell):
    best = results.best(cell, cell.system)
    if best is None:
        return results[cell].failure
    return number(1e3 * best.ms) + RECORDED * best.recorded


def summary(results):
    rows = []
    for op, precision in COLUMNS:
        each = leads(results, op, precision)
        if (overall := mean_lead(each)).factor is None:
            continue
        worst, graph = min(zip(each, REAL_GRAPHS, strict=True))
        plain = mean_lead(leads(results, op, precision, PLAIN))
        cases = [standard(name, op, precision) for name in REAL_GRAPHS]
        floor = mean(ratio(results[case].ms, results[case.by(FLOOR)].ms) for case in cases)
        figures = [str(plain), str(overall), f"{worst} `{graph}`", times(floor)]
        figures.append(_beside_compiled(results, op, precision))
        rows.append([op, precision, overall.peer, *figures])
    header = ["Operation", "Precision", "Usual fastest peer", "Lead", "With `optimize()`"]
    header += ["On the worst graph", "Our time over the floor", "On the two with compiled PyG"]
    return table(header, rows, labels=3)


def compiled(results):
    def row(label, system, field, unit):
        def figure(*column):
            cases = (standard(graph, *column).by(system) for graph in cells.SHAPE_GRAPHS)
            return ratio(mean(getattr(results[case], field) for case in cases), unit)

        return [label, *(number(figure(*column)) for column in COLUMNS)]

    rows = [
        row(f"{name}, {unit}", system, field, size)
        for field, unit, size in (("ms", "µs", 1e-3), ("mib", "MiB", 1))
        for name, system in (("Ours", OPTIMIZED), ("Compiled PyG", cells.COMPILED))
    ]
    return table(["Device time and peak memory", *COLUMN_NAMES], rows)


def our_times(results):
    def row(label, figure):
        return [label, *(number(figure(*column)) for column in COLUMNS)]

    def microseconds(graph):
        return lambda *column: ratio(results[standard(graph, *column)].ms, 1e-3)

    def mean_of(system, field, unit=1):
        def figure(*column):
            each = (results[standard(graph, *column).by(system)] for graph in REAL_GRAPHS)
            return ratio(mean(getattr(result, field) for result in each), unit)

        return figure

    rows = [
        *(row(f"`{graph}`", microseconds(graph)) for graph in REAL_GRAPHS),
        row("**Geometric mean**", mean_of(OPTIMIZED, "ms", 1e-3)),
        row("The same without `optimize()`", mean_of(PLAIN, "ms", 1e-3)),
        row("The same for eager PyG", mean_of("pyg", "ms", 1e-3)),
        row("Our peak memory, MiB", mean_of(OPTIMIZED, "mib")),
        row("Eager PyG's peak memory, MiB", mean_of("pyg", "mib")),
        *(row(f"`{graph}`", microseconds(graph)) for graph in cells.GENERATED_GRAPHS),
    ]
    return table(["Device time in µs, with `optimize()`", *COLUMN_NAMES], rows)


def _is_measured(results, case):
    return any(case.by(system) in results.measured for system in OURS)


def every_case(results):
    def row(case):
        figures = [_microseconds(results, case.by(system)) for system in (*OURS, *PEERS, FLOOR)]
        over_floor = times(ratio(results[case].ms, results[case.by(FLOOR)].ms))
        figures += [str(lead(results, case)), over_floor, number(results[case].mib)]
        return [f"`{case.graph}`", case.precision, *figures]

    header = ["µs", "Precision", "Ours", "With `optimize()`", *PEERS.values(), "Floor"]
    header += ["Our lead", "Our time over the floor", "Our MiB"]
    cases = [case for case in cells.standard_cases(cells.GRAPHS) if _is_measured(results, case)]
    tables = {
        name: table(header, [row(case) for case in cases if case.op == op], labels=2)
        for op, name in OP_NAMES.items()
    }
    return paragraphs(*(text and f"### {name}\n\n{text}" for name, text in tables.items()))


def _shape_cases(results):
    cases = [case for case in cells.shape_cases() if _is_measured(results, case)]
    # The cases of width 128 come with another section too, and make no sweep by themselves.
    return cases if set(cases) - set(cells.standard_cases(cells.SHAPE_GRAPHS)) else []


def shapes(results):
    cases = _shape_cases(results)
    columns = [(graph, each) for graph in cells.SHAPE_GRAPHS for each in cells.PRECISIONS]

    def overview(op, shape, heads, head_width):
        row = (cells.Cell(graph, op, each, heads, head_width) for graph, each in columns)
        return [op, shape, *(str(lead(results, case, PLAIN)) for case in row)]

    kinds = dict.fromkeys((case.op, case.shape, case.heads, case.head_width) for case in cases)
    header = [
        "Lead, without `optimize()`",
        "Shape",
        *(f"`{name}` {each}" for name, each in columns),
    ]
    return table(header, [overview(*kind) for kind in kinds], labels=2)


def every_shape(results):
    def row(case):
        figures = (_microseconds(results, case.by(system)) for system in (*OURS, *SHAPE_PEERS))
        return [f"`{case.graph}`", case.op, case.shape, case.precision, *figures]

    header = ["µs", "Operation", "Shape", "Precision", "Ours", "With `optimize()`"]
    header += [PEERS[peer] for peer in SHAPE_PEERS]
    return table(header, map(row, _shape_cases(results)), labels=4)


def behind(results):
    cases = dict.fromkeys([*cells.standard_cases(cells.GRAPHS), *_shape_cases(results)])
    rows, compared = [], 0
    for case in cases:
        both = [lead(results, case, system) for system in OURS]
        known = [one for one in both if one.factor is not None]
        compared += bool(known)
        if any(one.factor < 1 for one in known):
            labels = [f"`{case.graph}`", case.op, case.shape, case.precision, known[0].peer]
            rows.append([*labels, *map(str, both)])
    if not compared:
        return None
    header = ["Graph", "Operation", "Shape", "Precision", "Peer", "Lead", "With `optimize()`"]
    count = f"A peer is ahead, with or without `optimize()`, in {len(rows)} of {compared} cases."
    return paragraphs(count, table(header, rows, labels=5))
