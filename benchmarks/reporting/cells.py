"""Which operations are measured, in which cases and beside which peers."""

from itertools import product
from typing import NamedTuple

REAL_GRAPHS = (
    "cit-HepPh",
    "cnr-2000",
    "copter2",
    "fb100-Cornell5",
    "github",
    "mdual",
    "ogbl-ddi",
    "road-FLA",
    "soc-Slashdot0902",
    "tolokers",
)
GENERATED_GRAPHS = ("arxiv-sized", "roads-sized", "dense-blocks", "reddit-sized", "products-sized")
GRAPHS = REAL_GRAPHS + GENERATED_GRAPHS
SHAPE_GRAPHS = ("github", "copter2")
SMALLER, TEN_TIMES = "skewed-5m", "skewed-50m"
STARS, SCATTERED = ("star-in", "star-out"), "scattered"

REDUCTIONS, ATTENTIONS = ("sum", "max"), ("gat", "gatv2", "gt")
OPS = REDUCTIONS + ATTENTIONS
PRECISIONS = ("fp32", "bf16")
COLUMNS = tuple(product(OPS, PRECISIONS))
REDUCTION_SHAPES = tuple((1, width) for width in (16, 47, 64, 100, 128, 256, 512))
ATTENTION_SHAPES = ((1, 7), (8, 8), (4, 32), (1, 128), (8, 64))

# Ours on a graph as built and after `optimize()`, and the time that the memory floor allows.
PLAIN, OPTIMIZED, FLOOR = "plain", "optimized", "floor"
OURS = (PLAIN, OPTIMIZED)
COMPILED, SPARSE = "pyg_compiled", "pyg_sparse"
PYG = ("pyg", SPARSE, COMPILED)
SYSTEMS = (*OURS, FLOOR, "cusparse", "cudnn", *PYG)

WEIGHTS, DROPOUT, PREPARING = "weights", "dropout", "preparing"
DROPOUT_RATE = 0.1


class Cell(NamedTuple):
    """One system in one case."""

    graph: str
    op: str
    precision: str
    heads: int
    head_width: int
    option: str = ""
    system: str = OPTIMIZED

    def by(self, system):
        return self._replace(system=system)

    @property
    def inputs(self):
        """What cells have in common if they run on the same tensors."""
        return self._replace(option="", system="")

    @property
    def shape(self):
        return (
            f"{self.heads} × {self.head_width}" if self.op in ATTENTIONS else f"{self.head_width}"
        )

    @property
    def label(self):
        return f"{self.graph} {self.op} {self.shape} {self.precision} {self.option}".strip()


def standard(graph, op, precision):
    """The case of width 128."""
    return Cell(graph, op, precision, *((4, 32) if op in ATTENTIONS else (1, 128)))


def standard_cases(graphs):
    return [standard(graph, *column) for graph in graphs for column in COLUMNS]


def shape_cases():
    return [
        Cell(graph, op, precision, *shape)
        for graph, op in product(SHAPE_GRAPHS, OPS)
        for shape in (ATTENTION_SHAPES if op in ATTENTIONS else REDUCTION_SHAPES)
        for precision in PRECISIONS
    ]


def with_option(case):
    return case._replace(option=DROPOUT if case.op in ATTENTIONS else WEIGHTS)


def preparing(graph):
    """What a new graph adds to its first step, which also finishes what was left for first use."""
    return standard(graph, "sum", "bf16")._replace(option=PREPARING)


def _cells(cases, systems):
    cells = [case.by(system) for case in cases for system in systems]
    return [cell for cell in cells if cell.system not in ("cusparse", SPARSE) or cell.op == "sum"]


_GROWTH = (SMALLER, TEN_TIMES)
SECTIONS = {
    "graphs": [
        *_cells(standard_cases(GRAPHS), (*OURS, FLOOR, "cusparse", "cudnn", "pyg", SPARSE)),
        *_cells(standard_cases(["arxiv-sized"]), [COMPILED]),  # also with no data
    ],
    "shapes": _cells(shape_cases(), (*OURS, "cusparse", "pyg", COMPILED)),
    "options": _cells(
        [each for case in standard_cases(REAL_GRAPHS) for each in (case, with_option(case))], OURS
    ),
    "scaling": _cells(
        [*standard_cases([*_GROWTH, *STARS, SCATTERED]), *map(preparing, _GROWTH)], OURS
    ),
    "optimize": _cells([*standard_cases(GRAPHS), *map(preparing, GRAPHS)], OURS),
}


def in_running_order(cells):
    """Each once, and together by graph and case, which are costly to set up.

    Compiled PyG comes last: it is the slowest to start, and may crash.
    """
    graphs, cases = {}, {}
    for cell in cells:
        graphs.setdefault(cell.graph, len(graphs))
        cases.setdefault(cell.inputs, len(cases))

    def place(cell):
        return (
            cell.system == COMPILED,
            graphs[cell.graph],
            cell.option == PREPARING,
            cases[cell.inputs],
        )

    return sorted(dict.fromkeys(cells), key=place)
