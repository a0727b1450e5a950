"""A fused program in words: its passes, the memory that it saves, and its source."""

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.codegen.work import Buffer, Call, Chain, Pass
from edgefuse.compiler.ir import Kind, Node
from edgefuse.compiler.program import Program
from edgefuse.compiler.trace.pending import Launch

_ONLINE = {"exp": "online softmax", "eq": "ties"}
_ROWS = {Kind.EDGE: "edge", Kind.TABLE: "row", Kind.SHARED: "shared"}


def summary(launch: Launch) -> list[str]:
    program, graphs = launch.program, launch.graphs
    num_edges = graphs[0].num_edges
    as_written = num_edges * launch.bytes_per_edge
    stored = num_edges * sum(
        buffer.node.size * buffer.dtype.itemsize
        for part, is_by_block in program.forward.parts()
        for buffer in (part.results if is_by_block else _written(part))
        if buffer.node.kind is Kind.EDGE
    )
    vectors = ", ".join(f"ids{k} over {graph.num_dst:,} rows" for k, graph in enumerate(graphs))
    lines = [
        f"{num_edges:,} edges; {vectors}",
        f"Per-edge tensors of the forward pass: {as_written:,} bytes as written, {stored:,} fused. "
        f"That saves {as_written - stored:,} bytes.",
    ]
    for direction, executable in _executables(program).items():
        lines.append(f"{direction}:")
        for part, is_by_block in executable.parts():
            lines += ["  for each block of edges:"] * is_by_block
            margin = "    " if is_by_block else "  "
            lines += [f"{margin}{text}" for step in part.steps if (text := _describe(step))]
    return lines


def sources(launch: Launch) -> list[str]:
    executables, device = _executables(launch.program).values(), launch.graphs[0].device
    parts = [part for executable in executables for part, _ in executable.parts()]
    return [each.source for part in parts for each in part.kernels(device).values()]


def listing(launch: Launch) -> str:
    return ir.describe([result.node for result in launch.program.forward.results])


def _written(executable: Executable) -> list[Buffer]:
    passes = [step for step in executable.steps if not isinstance(step, Call)]
    calls = [step for step in executable.steps if isinstance(step, Call) and not step.is_copy]
    return [*(buffer for step in passes for buffer in step.stores), *(c.result for c in calls)]


def _executables(program: Program) -> dict[str, Executable]:
    given = tuple(k not in program.constant_outputs for k in range(len(program.outputs)))
    backward = {"Backward": program.backward(given)[0]} if any(given) else {}
    return {"Forward": program.forward, **backward}


def _describe(step: Pass | Call | Chain) -> str | None:
    if isinstance(step, Chain):
        names = {"product": "product", "outer": "a matrix's gradient"}
        work = [f"{names[n.op]} {n.attr.inner} x {n.attr.columns}" for n in step.products]
        work += [f"total[{node.size}]" for stage in step.stages for node in stage.totals]
        return _line("a pass over tiles of edges, on tensor cores", work, step.stores)
    if isinstance(step, Call):
        node = step.result.node
        if step.is_copy or node.op not in ir.PRODUCTS:
            return None
        place = "edges" if node.args[0].kind is Kind.EDGE else "nodes"
        what = "a matrix product" if node.op.endswith("product") else "a matrix's gradient"
        if node.op.startswith("typed"):
            place += ", each with its own" if node.attr.ids is None else f" by ids{node.attr.ids}"
        return f"{what} on the {place}, {node.attr.inner} x {node.attr.columns}"
    if step.ids is not None:
        title = f"a pass over the edges by ids{step.ids}"
    else:
        title = f"a pass over the {'edges' if step.like.kind is Kind.EDGE else 'nodes'}"
    work = [
        f"{_ONLINE[online.weight.op] if online else node.op.removeprefix('segment_')}[{node.size}]"
        for node, online in step.reductions.items()
    ]
    work += [f"total[{node.size}]" for node in step.totals]
    return _line(title, work, step.stores)


def _line(title: str, work: list[str], stores: list[Buffer]) -> str:
    writes = ", ".join(_sized(buffer.node) for buffer in stores)
    return f"{title}: " + "; ".join(filter(None, (", ".join(work), writes and f"writes {writes}")))


def _sized(node: Node) -> str:
    return f"{_ROWS[node.kind]}[{node.size}]"
