"""For each operation, how it runs on padded tensors. One that has no rule is not replayed."""

from edgefuse.cuda_graphs.padding.rules import (  # noqa: F401
    batch_norm,
    elementwise,
    indexing,
    kernels,
    layers,
    layout,
    reductions,
)
from edgefuse.cuda_graphs.padding.rules.table import has_rule, rule_for

__all__ = ["has_rule", "rule_for"]
