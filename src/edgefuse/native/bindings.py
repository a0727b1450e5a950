"""Writes the C++ side of native/kernels.py: `Plan`, and an operator for each kernel of a family.

An operator checks its tensors, allocates its results, and passes a struct of both to a `launch`
that csrc/bindings/<family>_binding.cpp defines. Its helpers are in csrc/bindings/arrays.h.
"""

import ctypes

from edgefuse.native.kernels import KERNELS, SCORES, Array, Kernel, Plan

_NATIVE_TYPES = {"bool": "bool", "float": "double"}


def plan_header() -> str:
    types = {ctypes.c_void_p: "void*", ctypes.c_int64: "int64_t"}
    fields = "".join(f"  {types[field[1]]} {field[0]};\n" for field in Plan._fields_)
    return f"#pragma once\nnamespace edgefuse {{\nstruct Plan {{\n{fields}}};\n}}\n"


def operators_header(family: str, score: str | None) -> str:
    kernels = [kernel for kernel in KERNELS if kernel.family == family]
    is_scalar = score is not None and SCORES[score].has_scalar_operands
    operators = "".join(_operator(kernel, is_scalar) for kernel in kernels)
    body = f"namespace edgefuse {{\nnamespace {{\n{operators}}}\n}}\n"
    return f'#pragma once\n#include "bindings/arrays.h"\n{body}'


def _operator(kernel: Kernel, is_scalar: bool) -> str:
    def spec(array: Array) -> str:
        if array.row == "operand":
            array = Array(array.rows, "heads", "float32") if is_scalar else Array(array.rows)
        return f"Array{{Count::{array.rows}, Row::{array.row}, Type::{array.dtype}}}"

    # Bit i of `results` asks for result i.
    arguments = dict.fromkeys(("by_dst", "by_src", "stream", "results"), "int64_t")
    arguments |= dict.fromkeys(kernel.numbers, "int64_t")
    arguments |= {name: _NATIVE_TYPES[kernel.options[name]] for name in kernel.native_options}
    arguments |= {n: "Optional" if a.optional else "Tensor" for n, a in kernel.inputs.items()}
    struct = kernel.name.title().replace("_", "") + "Call"
    members = [f"  const {kind}& {name};" for name, kind in arguments.items()]
    members += [f"  void* {name};" for name in kernel.results]
    steps = [f'  arrays.check("{name}", {name}, {spec(a)});' for name, a in kernel.inputs.items()]
    for index, (name, (array, _)) in enumerate(kernel.results.items()):
        like = f"{spec(kernel.inputs[array])}, {array}" if isinstance(array, str) else spec(array)
        steps.append(f"  const Output {name} = arrays.output({index}, {like});")
    tensors = ", ".join(f"{name}.tensor" for name in kernel.results)
    returned = f"std::tuple<{', '.join(['Optional'] * len(kernel.results))}>"
    newline = "\n"
    return f"""
struct {struct} {{\n{newline.join(members)}\n}};
void launch(const {struct}& call);

{returned if len(kernel.results) > 1 else "Optional"} {kernel.name}(
    {", ".join(f"{kind} {name}" for name, kind in arguments.items())}) {{
  const Arrays arrays({kernel.features}, by_dst, by_src, results);
{newline.join(steps)}
  if (arrays.has_values()) {{
    launch({struct}{{{", ".join([*arguments, *(f"{name}.data" for name in kernel.results)])}}});
  }}
  return {{{tensors}}};
}}
EDGEFUSE_EXPORT({kernel.name})
"""
