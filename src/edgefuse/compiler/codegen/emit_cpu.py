"""A kernel as C++: plain loops of constant length, which the compiler vectorises."""

from edgefuse.compiler.codegen.emit import C_TYPES, Emitter, indent
from edgefuse.compiler.codegen.loops import Loop
from edgefuse.compiler.ir import Node


class CpuEmitter(Emitter):
    def source(self) -> str:
        self.members = [f"Real state{node.attr}[{node.size}]" for node in self.kernel.states]
        indices = [f"const int64_t {name} = {text};" for name, text in self.indices().items()]
        methods = self.methods("int64_t position", indices)
        prefetches = [f"fetch<{node.size}>({self.address(node.attr)});" for node in self.gathered]
        body = [
            *self.traits(),
            "const Arguments call;",
            *(f"alignas(32) {member};" for member in self.members),
            "explicit Kernel(const Arguments& call) : call(call) {}",
            "EF_METHOD void prefetch(int64_t position) {",
            *indent([*indices, *prefetches]),
            "}",
            *methods,
        ]
        return "\n".join(
            [
                '#include "compiler/cpu_walk.h"',
                "namespace edgefuse {",
                *self.declarations(),
                *("struct Kernel {", *indent(body), "};"),
                'extern "C" void edgefuse_pass(const Arguments* call, ParallelFor parallel_for) {',
                "  run<Kernel>(*call, parallel_for);",
                "}",
                "}  // namespace edgefuse\n",
            ]
        )

    def taken(self, node: Node) -> str:
        return self.element(node.args[0], self.position(node.attr, "first", "step"))

    def element(self, node: Node, index: str = "f") -> str:
        if node in self.arrays or node.op != "memory":
            return f"{self._name(node)}[{index}]"
        return f"widen({self.address(node.attr)}[{index}])"

    def part(self, name: str) -> list[str]:
        lines = []
        for step in self.steps[name]:
            if isinstance(step, Loop):
                lines += self._loop(step)
            else:
                lines += self._fold(step) if step.op == "fold" else self._join(step)
        return lines

    def _name(self, node: Node) -> str:
        return self.arrays.get(node) or f"state{node.attr}"

    def _new_array(self, node: Node) -> str:
        self.arrays[node] = f"array{len(self.members)}"
        self.members.append(f"Real {self.arrays[node]}[{node.size}]")
        return self.arrays[node]

    def _loop(self, loop: Loop) -> list[str]:
        body, names = self.values(loop)
        body += [f"{self._new_array(node)}[f] = {names[node]};" for node in loop.arrays]
        for target, value in loop.assignments:
            place = f"state{target.attr}" if target.op == "state" else self.address(target.attr)
            body.append(f"{place}[f] = {self._stored(target, names[value])};")
        return _for_each_feature(loop.size, loop.run, body)

    def _stored(self, target: Node, value: str) -> str:
        """`value` in the type of its target."""
        if target.op == "state" or isinstance(target.attr.operand, str):
            return value
        return f"narrow<{C_TYPES[self.kernel.operands[target.attr.operand].dtype]}>({value})"

    def _fold(self, node: Node) -> list[str]:
        source, length = self._name(node.args[0]), node.args[0].size // node.size
        return [f"fold_{node.attr}<{node.size}, {length}>({source}, {self._new_array(node)});"]

    def _join(self, node: Node) -> list[str]:
        name, lines = self._new_array(node), []
        if sum(piece.size for piece in node.args) < node.size:
            lines += _for_each_feature(node.size, node.size, [f"{name}[f] = 0;"])
        for piece, index in zip(node.args, node.attr, strict=True):
            copy = f"{name}[{self.position(index, 'first', 'step')}] = {self._name(piece)}[f];"
            run = index.strided.shape[-1] if index.strided else piece.size
            lines += _for_each_feature(piece.size, run, [copy])
        return lines


def _for_each_feature(size: int, run: int, body: list[str]) -> list[str]:
    return [
        f"EF_FOR_EACH_FEATURE({size}, {run}) {{",
        "  const int f = first + step;",
        *indent(body),
        "}",
    ]
