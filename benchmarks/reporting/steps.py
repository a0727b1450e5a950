"""Which whole training steps are measured: every model of `suite/`, in every mode that it has."""

from typing import NamedTuple

CHANGING, SMALL = "Batches that change", "Small graphs"
FAMILIES = {
    "PyG's common layers": ("GCN", "SAGE", "GATv2", "Transformer"),
    "Any message": ("ResGated", "PNA", "Nearest attention"),
    "MLPs on edges": ("Edge filter", "EdgeConv", "Interaction"),
    "Typed graphs": ("RGCN", "HGT", "HeteroConv"),
    CHANGING: ("GINE batches", "ResGated batches"),
    SMALL: ("Small GCN", "Small SAGE", "Small GATv2"),
}
MODELS = [model for models in FAMILIES.values() for model in models]
TAKES_SPARSE = ("GCN", "SAGE", "Small GCN", "Small SAGE")

PYG, OURS = "pyg", "edgefuse"
WAYS = ("", " sparse", " captured", " compiled", " compiled captured")
MODES = (*(PYG + way for way in WAYS), *(OURS + way for way in WAYS if way != " sparse"))

EDGES = {"cuda": 600_000, "cpu": 100_000}
PRECISIONS = {"cuda": ("fp32", "bf16"), "cpu": ("fp32",)}
GROWTH = 10


class Step(NamedTuple):
    family: str
    model: str
    precision: str
    mode: str
    scale: int = 1

    @property
    def job(self):
        return self._replace(mode="")

    @property
    def way(self):
        return self.mode.removeprefix(OURS if self.is_ours else PYG)

    @property
    def is_ours(self):
        return self.mode.startswith(OURS)

    @property
    def label(self):
        return f"{self.model} {self.precision} {self.mode}" + f" ×{self.scale}" * (self.scale > 1)


class StepResult(NamedTuple):
    ms: float | None = None
    """By the clock."""
    mib: float | None = None
    error: float | None = None
    """Of the gradient, relative to eager PyG's in fp32; None if it was not checked."""
    failure: str = ""


def _applies(step, device_type):
    if "sparse" in step.mode:
        return step.model in TAKES_SPARSE
    if "captured" not in step.mode:
        return True
    # A CUDA graph has fixed shapes, and the padding that lifts this is ours.
    return device_type == "cuda" and (step.is_ours or step.family != CHANGING)


def whole_suite(device_type):
    steps = [
        Step(family, model, precision, mode)
        for family, models in FAMILIES.items()
        for model in models
        for precision in PRECISIONS[device_type]
        for mode in MODES
    ]
    return [step for step in steps if _applies(step, device_type)]


def growth(device_type):
    """Each family's first model at two sizes. Captured on a GPU, where the host hides growth."""
    mode = f"{OURS} captured" if device_type == "cuda" else OURS
    return [
        Step(family, models[0], "fp32", mode, scale)
        for scale in (1, GROWTH)
        for family, models in FAMILIES.items()
        if family != SMALL
    ]


SECTIONS = {"models": whole_suite, "growth": growth}
