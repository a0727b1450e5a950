"""Our own operators. A padded edge joins two padded nodes, so only sums over all rows need care."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.compiler import autograd
from edgefuse.compiler.ir import Kind, Node
from edgefuse.compiler.masking import without_padding
from edgefuse.cuda_graphs.padding.frame import Frame, IdUse, Padded, Site
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.cuda_graphs.padding.sizes import Size, is_symbolic
from edgefuse.native import kernels

_KERNELS = {f"edgefuse::{each.name}": each for each in (*kernels.KERNELS, kernels.GATHER)}
_NO_EDGE = -1


class Nodes(NamedTuple):
    """One side of a graph. If its size is fixed and its edges are padded, it gets a spare row."""

    frame: Frame
    size: Size
    has_spare: bool

    @classmethod
    def of(cls, ids: Padded, size: Size) -> "Nodes":
        return cls(ids.frame, size, bool(ids.padded()) and not is_symbolic(size))

    @property
    def capacity(self) -> Any:
        return self.frame.capacity(self.size) + int(self.has_spare)

    def widened(self, rows: Tensor, fill: float = 0) -> Tensor:
        if not self.has_spare:
            return rows
        return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])

    def narrowed(self, rows: Tensor) -> Tensor:
        return rows[:-1] if self.has_spare else rows

    def mask(self) -> Tensor | None:
        if self.has_spare:
            return self.frame.positions(self.capacity) < self.size
        return self.frame.mask(self.size) if is_symbolic(self.size) else None


@rule("edgefuse::snapshot")
def _snapshot(site: Site) -> Any:
    ids, call, frame = site["edge_index"], site.call, site.frame
    ends = [(site[f"num_{end}"], site[f"wraps_{end}"]) for end in ("src", "dst")]
    if call.is_static and frame.tape.is_fixed(ids.value):
        return site.run()
    sides = [Nodes.of(ids, size) for size, _ in ends]
    rows = []
    for row in [None] if ends[0] == ends[1] else [0, 1]:
        size, wraps = ends[row or 0]
        use = IdUse(ids.value, row, call.position, size, wraps, call.line)
        rows.append(frame.ids(ids, use, spare=size if sides[row or 0].has_spare else 0))
    joined = torch.cat(rows) if rows[1:] else rows[0]
    return torch.ops.edgefuse.adopt(joined, *(side.capacity for side in sides))


@rule(*_KERNELS)
def _kernel(site: Site) -> Any:
    if site.call.is_static:
        return site.run()
    kernel, ids = _KERNELS[site.op._schema.name], site["edge_index"]
    stored = [Nodes.of(ids, site[name]) for name in ("num_src", "num_dst")]
    sides = dict(zip(("num_src", "num_dst"), stored[:: -1 if site["reversed"] else 1], strict=True))
    spread, gather = _edge_layout(site, sides)
    # The gradient of an attention vector is a sum over all edges. Zeros keep it finite.
    is_zeroed = site["att"] is not None or site["query_att"] is not None or _is_lopsided(site)
    inputs = {}
    for name, array in kernel.inputs.items():
        if (given := site[name]) is not None:
            data = given.filled(0) if is_zeroed and name != "stats" else given.data
            if array.rows in sides:
                data = sides[array.rows].widened(
                    data, {"argmax": _NO_EDGE, "stats": 1}.get(name, 0)
                )
            inputs[name] = spread(data) if array.rows == "num_edges" else data
    found = site.run(num_src=stored[0].capacity, num_dst=stored[1].capacity, **inputs)
    results = []
    for (like, _), data in zip(kernel.results.values(), _tuple(found), strict=True):
        rows = (kernel.inputs[like] if isinstance(like, str) else like).rows
        if data is not None and rows != "one":
            data = sides[rows].narrowed(data) if rows in sides else gather(data)
        results.append(data)
    return results


def _tuple(found: Any) -> tuple[Any, ...]:
    return found if isinstance(found, tuple) else (found,)


def _is_lopsided(site: Site) -> bool:
    """With self-loops on a bipartite graph, a padded node may get a loop from a real one."""
    return site["loops"] and site["num_src"] != site["num_dst"]


Move = Callable[[Tensor], Tensor]


def _edge_layout(site: Site, sides: dict[str, Nodes]) -> tuple[Move, Move]:
    """To a kernel's order of edges, in which padding lies before the self-loops, and back."""
    frame, ids = site.frame, site["edge_index"]
    if not site["loops"]:
        return (lambda rows: rows), (lambda rows: rows)
    is_attention = "attention" in site.op._schema.name
    if site["reduce"] not in (None, "sum") or (_is_lopsided(site) and not is_attention):
        raise site.refusal()
    if _is_lopsided(site):
        frame.conditions[sides["num_dst"].size <= sides["num_src"].size] = site.call.line
    listed, loops = ids.shape[1], sides["num_dst"]
    length = ids.data.shape[1] + torch.sym_min(*(side.capacity for side in sides.values()))

    def spread(rows: Tensor) -> Tensor:
        own = torch.arange(length, device=frame.device)
        gap = ids.data.shape[1] - frame.number(listed)
        places = torch.where(own < frame.number(listed), own, own - gap)
        is_real = (own < frame.number(listed)) | (own >= ids.data.shape[1])
        is_real &= places < frame.number(listed + loops.size)
        found = rows.index_select(0, places.clamp(0, rows.shape[0] - 1))
        return torch.where(is_real[(..., *[None] * (rows.dim() - 1))], found, 0)

    def gather(rows: Tensor) -> Tensor:
        own = frame.positions(listed + loops.size)
        gap = ids.data.shape[1] - frame.number(listed)
        places = torch.where(own < frame.number(listed), own, own + gap)
        return rows.index_select(0, places.clamp(max=length - 1))

    return spread, gather


@rule("edgefuse::edge_program")
def _edge_program(site: Site) -> list[Tensor]:
    if site.call.is_static:
        return site.run()
    executable, ids, sizes = autograd.executable_named(site["name"]), site["ids"], site["sizes"]
    stored = [Nodes.of(ids[k // 2], size) for k, size in enumerate(sizes)]
    tables = [stored[2 * k + 1 - is_reversed] for k, is_reversed in enumerate(site["reversals"])]

    def mask_of(node: Node) -> Tensor | None:
        if node.kind is Kind.TABLE:
            return tables[node.span or 0].mask()
        return site.frame.mask(ids[0].shape[1]) if ids[0].padded() else None

    masked, summed = without_padding(executable, lambda node: mask_of(node) is not None)
    given = dict(zip(executable.input_slots, (each.data for each in site["inputs"]), strict=True))
    given |= {
        node.attr[0]: tables[node.span or 0].widened(given[node.attr[0]])
        for node in executable.table_inputs
    }
    given |= {node.attr[0]: mask_of(node) for node in summed}
    found = site.run(
        name=autograd.register(masked),
        sizes=[side.capacity for side in stored],
        inputs=[given[slot] for slot in masked.input_slots],
    )
    return [
        tables[each.node.span or 0].narrowed(data) if each.node.kind is Kind.TABLE else data
        for each, data in zip(executable.results, found, strict=True)
    ]
