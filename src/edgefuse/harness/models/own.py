"""The user's own model: how it is built and called. docs/own_models.md has the contract."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from edgefuse.backends import use_backend
from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.models.importing import import_model, users_code
from edgefuse.nn import accelerate

INPUTS = ("x", "edge_index", "edge_weight", "edge_attr", "pos", "batch", "ptr")
Inputs = Mapping[str, Tensor]
"""Those of `INPUTS` that the data has. Labels are never among them."""

AS_WRITTEN = "pyg"
"""The backend that leaves the model alone."""

_SPELLINGS = {
    "in_channels": (
        "in_dim",
        "in_feats",
        "in_features",
        "input_dim",
        "num_features",
        "num_node_features",
    ),
    "out_channels": ("out_dim", "out_feats", "out_features", "output_dim", "num_classes"),
    "edge_dim": ("num_edge_features",),
    "num_nodes": (),
}
# PyG's ready-made models have no defaults for these.
_USUAL = {"hidden_channels": 128, "num_layers": 2}
_NAMED_INPUTS = (*INPUTS, "batch_size")
_DATA = "data"


class OwnModel(nn.Module):
    """Has no weights of its own, and stores the user's under their own names."""

    def __init__(self, config: ModelConfig, sizes: Mapping[str, int], *, embeds: bool) -> None:
        """``sizes`` has what the data tells of the keys of ``_SPELLINGS``.

        A model that ``embeds`` the nodes, to predict links, may give rows of any width.
        """
        super().__init__()
        self.name, self.pooling, self.backend = config.name, config.pooling, config.backend
        self._width = None if embeds else sizes["out_channels"]
        factory = import_model(config.architecture)
        with blame(self.name):
            self.net = _construct(factory, config.arguments, sizes)
            has_forward = type(self.net).forward is not nn.Module.forward
            # As in PyG's examples, a model with a decoder gives its embeddings by `encode`.
            uses_encode = hasattr(self.net, "encode") and (embeds or not has_forward)
            if not (uses_encode or has_forward):
                raise InputError("has no forward method")
            self._method = "encode" if uses_encode else "forward"
            method = getattr(self.net, self._method)
            self._parameters_taken = _inputs_taken(method)
        # In a list, so that it does not become a second child.
        self._callee: list[Callable[..., Any]] = [method if uses_encode else self.net]
        if self.backend != AS_WRITTEN:
            # gnn-benchmark reports that, and training has no use for it.
            warnings.filterwarnings("ignore", "edgefuse.accelerate has fused nothing")
            accelerate(self.net, optimize="num_nodes" in sizes)

    def compile(self) -> None:
        self._callee = [torch.compile(self._callee[0])]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.net.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.net.load_state_dict(*args, **kwargs)

    def forward(self, inputs: Inputs) -> Tensor:
        """A row for each node or, where ``inputs`` has several graphs, perhaps for each graph."""
        arguments = {
            name: value
            for name, (wanted, is_required) in self._parameters_taken.items()
            if (value := self._input(inputs, wanted, is_required)) is not None
        }
        is_chosen = self.backend not in (None, AS_WRITTEN)
        with users_code(), use_backend(str(self.backend)) if is_chosen else nullcontext():
            return self._checked(self._callee[0](**arguments), inputs)

    def decode(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        with users_code():
            scores = self.net.decode(embeddings, pairs)  # type: ignore[operator]
        count = pairs.size(1)
        if not isinstance(scores, Tensor) or scores.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{self.name}: decode returned {_describe(scores)}, and must return [{count}]: "
                "a logit for each pair"
            )
        return scores.view(-1)

    def _input(self, inputs: Inputs, name: str, is_required: bool) -> Any:
        if name == _DATA:
            return (Batch if "batch" in inputs else Data)(**inputs)
        if name == "batch_size" and "ptr" in inputs:
            return inputs["ptr"].size(0) - 1
        if name not in inputs and is_required:
            raise InputError(f"{self.name}: {self._method} needs {name}, which this data lacks")
        return inputs.get(name)

    def _checked(self, out: object, inputs: Inputs) -> Tensor:
        rows = {"node": inputs["x"].size(0)}
        if "ptr" in inputs:
            rows["graph"] = inputs["ptr"].size(0) - 1
        width = self._width
        if isinstance(out, Tensor) and out.is_floating_point():
            table = out[:, None] if out.dim() == 1 and width == 1 else out
            if (
                table.dim() == 2
                and any(table.size(0) == count for count in rows.values())
                and width in (None, table.size(1))
            ):
                return table
        wanted = (f"[{n}, {width or 'any width'}], a row for each {of}" for of, n in rows.items())
        raise InputError(
            f"{self.name}: {self._method} returned {_describe(out)}, "
            f"and must return floats of {', or '.join(wanted)}"
        )


def counts_nodes(config: ModelConfig) -> bool:
    """Such a model may have a weight for each node, so the nodes must keep their numbers."""
    return "num_nodes" in _named_parameters(import_model(config.architecture))


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for name, each in inspect.signature(function).parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def _construct(
    factory: Callable[..., Any], given: Mapping[str, Any], sizes: Mapping[str, int]
) -> nn.Module:
    if isinstance(factory, type) and not issubclass(factory, nn.Module):
        raise InputError("must be a subclass of torch.nn.Module")
    parameters = _named_parameters(factory)
    arguments: dict[str, Any] = {
        name: sizes[size]
        for size, others in _SPELLINGS.items()
        for name in (size, *others)
        if name in parameters and size in sizes
    }
    if "edge_dim" in sizes and getattr(factory, "supports_edge_attr", False):
        arguments["edge_dim"] = sizes["edge_dim"]  # PyG's models hand it on to their layers
    required = [name for name, each in parameters.items() if each.default is each.empty]
    arguments |= {name: _USUAL[name] for name in required if name in _USUAL} | dict(given)
    if lacking := [name for name in required if name not in arguments]:
        raise InputError(f"needs the argument {lacking[0]}; pass --set arguments.{lacking[0]}=…")
    try:
        with users_code():
            net = factory(**arguments)
    except TypeError as error:
        # Through `**kwargs`, a wrong name may get far before it is refused.
        wrong = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not wrong or wrong[1] not in given:
            raise
        hint = suggest(wrong[1], parameters) if parameters else "it takes none"
        raise InputError(f"takes no argument {wrong[1]!r}; {hint}") from error
    if not isinstance(net, nn.Module):
        raise InputError(f"gives {_describe(net)}, and must give a torch.nn.Module")
    if not any(weight.requires_grad for weight in net.parameters()):
        raise InputError("has no weights to train")
    return net


def _inputs_taken(method: Callable[..., Any]) -> dict[str, tuple[str, bool]]:
    """For each of its parameters that gets an input: which, and whether it must have it."""
    parameters = _named_parameters(method)
    required = [name for name, each in parameters.items() if each.default is each.empty]
    if len(required) == 1 and required != ["x"] and "edge_index" not in parameters:
        return {required[0]: (_DATA, True)}
    taken = {name: name for name in parameters if name in _NAMED_INPUTS}
    unnamed = [name for name in ("x", "edge_index") if name not in taken]
    for name in (name for name in required if name not in _NAMED_INPUTS):
        if not unnamed:
            known = ", ".join(_NAMED_INPUTS)
            raise InputError(f"{method.__name__} needs {name}; it can be given {known}")
        taken[name] = unnamed.pop(0)
    if not taken:
        raise InputError(f"{method.__name__} must name its arguments, such as x and edge_index")
    return {name: (wanted, name in required) for name, wanted in taken.items()}
