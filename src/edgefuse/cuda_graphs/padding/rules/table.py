"""The table of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from edgefuse.cuda_graphs.padding.frame import Site
from edgefuse.cuda_graphs.padding.tape import Call

Rule = Callable[[Site], Any]
R = TypeVar("R", bound=Rule)
POINTWISE = "pointwise"
"""In the place of a name, for all that PyTorch has tagged so."""
_rules: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    """A name without an overload stands for all, and for the form that works in place."""

    def register(function: R) -> R:
        _rules.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return register


def has_rule(op: Any) -> bool:
    return _find(op) is not None


def rule_for(call: Call) -> Rule:
    if call.is_static and call.op.namespace != "edgefuse":
        return Site.run
    return _find(call.op) or _refuse


def _find(op: Any) -> Rule | None:
    name = op._schema.name.removeprefix("aten::")
    if any(each.is_out for each in op._schema.arguments):
        return None
    found = _rules.get(f"{name}.{op._overloadname}") or _rules.get(name)
    found = found or _rules.get(name.removesuffix("_"))
    return found or (_rules[POINTWISE] if torch.Tag.pointwise in op.tags else None)


def _refuse(site: Site) -> None:
    raise site.refusal()
