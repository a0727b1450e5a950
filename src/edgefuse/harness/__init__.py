"""The experiment harness behind the commands. The library imports nothing from here."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgefuse.harness.inference.prediction import predict as predict


def __getattr__(name: str) -> Any:
    if name != "predict":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgefuse.harness.inference.prediction import predict  # PyG takes seconds to import

    return predict
