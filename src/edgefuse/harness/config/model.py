"""The schema of a model's YAML file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from edgefuse.errors import InputError
from edgefuse.harness.config.device import check_backend_name
from edgefuse.harness.config.section import Document, Probability, Section, key_error, one_of
from edgefuse.limits import MAX_HEADS, MAX_LAYERS, MAX_WIDTH


class ConvType(NamedTuple):
    op: str
    """Its graph operation, as `edgefuse.tune` names it."""
    kwargs: tuple[str, ...] = ()
    """The `conv_kwargs` that it takes; a `plain` layer also takes `plain_kwargs`."""
    plain_kwargs: tuple[str, ...] = ()


CONV_TYPES = {
    **{f"{reduce}_aggr": ConvType(reduce) for reduce in ("sum", "mean", "min", "max")},
    "gcn": ConvType("gcn"),
    "random_walk": ConvType("random_walk"),
    "gat": ConvType("gat", ("dropout", "negative_slope"), ("concat",)),
    "gat_v2": ConvType("gatv2", ("dropout", "negative_slope"), ("concat",)),
    "gt": ConvType("dot", ("dropout",), ("concat", "root_weight")),
    "agnn": ConvType("dot", ("requires_grad",)),
    "gin": ConvType("sum", ("eps", "train_eps")),
    "sage": ConvType("mean", ("normalize", "root_weight")),
    "dot_aggr": ConvType("sum"),
}
PLAIN_CONV_TYPES = [name for name in CONV_TYPES if name not in ("random_walk", "dot_aggr")]
LAYER_TYPES = ("residual_block", "prenorm_block", "plain")
MAX_REPEAT = 1000
NORMS = ("none", "batch", "layer", "rms")
ACTIVATIONS = ("relu", "gelu", "prelu", "elu", "tanh", "sigmoid", "silu", "none")

POOLINGS = ("mean", "sum", "max")
BLOCKS = "node_classifier"
"""The architecture that is made of a config's `layers`. Any other names the user's own code."""

_REFERENCE = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+")
_Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
_OR_AUTO = BeforeValidator(lambda value: None if value == "auto" else value)


class ConvKwargs(Section):
    dropout: Probability = 0.0
    negative_slope: float = 0.2
    requires_grad: bool = True
    eps: float = 0.0
    train_eps: bool = False
    normalize: bool = False
    root_weight: bool = True
    concat: bool = True


class LayerSettings(Section):
    layer_type: Annotated[str, one_of(LAYER_TYPES)] = "residual_block"
    # `None`, spelled `num_classes`, makes this layer the model's output in place of the head.
    out_channels: _Width | None
    in_channels: Annotated[PositiveInt | None, _OR_AUTO] = None
    conv_type: Annotated[str, one_of(CONV_TYPES)] | None = None
    backend: Annotated[str, AfterValidator(check_backend_name)] | None = None
    heads: Annotated[int, Field(gt=0, le=MAX_HEADS)] = 1
    bias: bool = True
    dropout: Probability = 0.0
    residual: bool = False
    conv_kwargs: ConvKwargs = ConvKwargs()
    norm: Annotated[str, one_of(NORMS)] = "none"
    activation: Annotated[str, one_of(ACTIVATIONS)] = "relu"
    repeat: Annotated[int, Field(ge=1, le=MAX_REPEAT)] = 1
    feed_forward_ratio: PositiveFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _default_by_layer_type(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if str(values.get("layer_type")).lower() == "prenorm_block":
            return {"norm": "layer", "activation": "gelu", "residual": True, **values}
        if values.get("out_channels") == "num_classes":
            return {"activation": "none", **values}
        return values

    @field_validator("out_channels", mode="before")
    @classmethod
    def _read_num_classes(cls, value: object) -> object:
        if value is None:
            raise ValueError("has no value; give a width, or 'num_classes'")
        return None if value == "num_classes" else value

    @field_serializer("out_channels")
    def _write_num_classes(self, value: int | None) -> int | str:
        return value or "num_classes"

    @model_validator(mode="after")
    def _check_together(self) -> "LayerSettings":
        if self.feed_forward_ratio != 1 and self.layer_type != "prenorm_block":
            raise key_error("applies to a 'prenorm_block' only", "feed_forward_ratio")
        if (self.out_channels or 1) * self.feed_forward_ratio > MAX_WIDTH:
            raise key_error(f"makes a layer wider than {MAX_WIDTH:,}", "feed_forward_ratio")
        if self.out_channels is None and (self.layer_type != "plain" or self.repeat > 1):
            raise key_error("'num_classes' is for a single 'plain' layer", "out_channels")
        return self


class EncoderSettings(Section):
    layers: Annotated[list[LayerSettings], Field(min_length=1)]


def names_code(text: str) -> bool:
    """Whether it is ``file.py:Name`` or ``package.module:Name``, and not meant as a config."""
    if text.endswith((".py", ".py:")):
        raise InputError(f"name the class too, as in {text.removesuffix(':')}:Net")
    return _REFERENCE.fullmatch(text) is not None


def with_full_path(architecture: str, beside: Path = Path()) -> str:
    """A file is looked for in the folder ``beside``, then in the working folder."""
    place, _, name = architecture.rpartition(":")
    if not place.endswith(".py"):
        return architecture
    file = Path(place).expanduser()
    return f"{os.path.abspath(beside / file if (beside / file).exists() else file)}:{name}"


def _read_architecture(value: object) -> object:
    if str(value).lower() == BLOCKS:
        return BLOCKS
    if not isinstance(value, str) or not names_code(value):
        raise ValueError(
            f"unknown value {value!r}; choose from {BLOCKS}, file.py:Name, package.module:Name"
        )
    return value


class ModelConfig(Document):
    architecture: Annotated[str, BeforeValidator(_read_architecture)] = BLOCKS
    # Of the user's own model. Blocks have their own.
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda given: given or {})] = Field(
        default_factory=dict
    )
    backend: Annotated[str, AfterValidator(check_backend_name)] | None = None
    # From a graph's nodes to the graph; and the number of outputs where links are predicted.
    pooling: Annotated[str, one_of(POOLINGS)] = "mean"
    embedding_dim: _Width = 64
    num_classes: Annotated[_Width | None, _OR_AUTO] = None
    dropout: Probability = 0.0
    # Where `dataset.undirected` is unset, a file that lists each edge one way only is undirected.
    infer_undirected: bool = False
    # Two spellings of one list; read it through `blocks`.
    encoder: EncoderSettings | None = None
    layers: Annotated[list[LayerSettings], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _require_one_layer_list(self) -> "ModelConfig":
        foreign = ("layers", "encoder", "dropout", "num_classes")
        for key in foreign if self.is_own else ("arguments", "backend"):
            if getattr(self, key) and self.is_own:
                raise key_error("is not for your own model, which takes 'arguments'", key)
            if getattr(self, key):
                raise key_error("is for your own model, which 'architecture' names", key)
        if self.is_own:
            return self
        if (self.encoder is None) == (self.layers is None):
            raise key_error("give exactly one of 'layers' and 'encoder.layers'", "layers")
        if any(layer.out_channels is None for layer in self.blocks[:-1]):
            raise key_error("only the last layer may have 'out_channels: num_classes'", "layers")
        if (depth := sum(layer.repeat for layer in self.blocks)) > MAX_LAYERS:
            raise key_error(f"there are {depth:,}, past the limit of {MAX_LAYERS:,}", "layers")
        return self

    @property
    def blocks(self) -> list[LayerSettings]:
        return self.encoder.layers if self.encoder else self.layers or []

    @property
    def is_own(self) -> bool:
        return self.architecture != BLOCKS

    @property
    def name(self) -> str:
        """The user's class, or the conv types."""
        convs = dict.fromkeys(str(layer.conv_type) for layer in self.blocks)
        return "+".join(convs) or self.architecture.rpartition(":")[2]

    @property
    def backends(self) -> list[str | None]:
        return [layer.backend for layer in self.blocks] or [self.backend]

    @property
    def paths(self) -> tuple[Path, ...]:
        place = self.architecture.rpartition(":")[0]
        return (*self._paths, Path(place)) if place.endswith(".py") else self._paths

    def with_flags(self, *, conv_type: str | None, backend: str | None) -> "ModelConfig":
        """Apply ``--conv_type`` and ``--backend``, where given, to every layer."""
        if self.is_own:
            if conv_type is not None:
                raise InputError(f"--conv-type is for a model of blocks, not for {self.name}")
            return self.model_copy(update={"backend": backend or self.backend})
        flags: dict[str, Any] = {"conv_type": conv_type, "backend": backend}
        given = {key: value for key, value in flags.items() if value is not None}
        layers = [layer.model_copy(update=given) for layer in self.blocks]
        return self.model_copy(update={"encoder": None, "layers": layers})
