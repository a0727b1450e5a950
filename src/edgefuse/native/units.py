"""The pieces in which the native code is built, so that a model compiles only what it uses."""

from typing import NamedTuple

import torch

from edgefuse.native.bindings import operators_header, plan_header
from edgefuse.native.kernels import KERNELS, SCORES

DTYPES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
METHODS = ("tcgnn", "fusegnn", "dfgnn", "probes")
"""The CUDA families that are in `csrc/methods`, each beside its binding."""


class Unit(NamedTuple):
    """One shared library: a family of kernels and its binding, for one dtype and score."""

    device: str
    family: str
    dtype: torch.dtype | None = None
    score: str | None = None

    @classmethod
    def of(cls, device: str, family: str | None, dtype: torch.dtype, score: str | None) -> "Unit":
        """The one that has a kernel of this family for these features. Softmax is always fp32."""
        assert family is not None
        return cls(device, family, None if family == "softmax" else dtype, score)

    @property
    def name(self) -> str:
        dtype = DTYPES[self.dtype].lower() if self.dtype else None
        return "_".join(filter(None, (self.device, self.family, self.score, dtype)))

    @property
    def sources(self) -> tuple[str, str]:
        """The paths in `csrc` of its binding and its kernels."""
        suffix = "cu" if self.device == "cuda" else "cpp"
        if self.family == "sampling":
            return "sampling/binding.cpp", f"sampling/{self.device}.{suffix}"
        is_method = self.family in METHODS
        bindings, kernels = ("methods", "methods") if is_method else ("bindings", self.device)
        return f"{bindings}/{self.family}_binding.cpp", f"{kernels}/{self.family}.{suffix}"

    @property
    def defines(self) -> list[str]:
        dtype = [f"-DEDGEFUSE_DTYPE={DTYPES[self.dtype]}"] if self.dtype else []
        score = [f"-DEDGEFUSE_SCORE={SCORES[self.score].struct}"] if self.score else []
        return dtype + score

    @property
    def headers(self) -> dict[str, str]:
        """Generated texts by file name, for `#include "generated/<name>"`."""
        headers = {"plan.h": plan_header()}
        if any(kernel.family == self.family for kernel in KERNELS):
            headers["operators.h"] = operators_header(self.family, self.score)
        return headers


def all_units(device: str) -> list[Unit]:
    return [
        Unit(device, "rows"),
        Unit(device, "softmax"),
        Unit(device, "sampling"),
        *(Unit(device, "aggregate", dtype) for dtype in DTYPES),
        *(Unit(device, "attention", dtype, score) for dtype in DTYPES for score in SCORES),
        *(Unit(device, family) for family in METHODS if device == "cuda"),
    ]
