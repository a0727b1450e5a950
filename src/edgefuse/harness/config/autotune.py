"""The two ways of telling ``gnn-autotune`` what to try: an Optuna file, and a YAML of lists."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from edgefuse.harness.config.loader import find_config, load_config
from edgefuse.harness.config.section import Document, Section, key_error, one_of, with_booleans
from edgefuse.harness.config.yaml_text import parse_yaml, read_yaml
from edgefuse.tuning.space import Interval

_RANGE_KEYS = ("low", "high", "step", "log")


class Parameter(Section):
    type: Annotated[str, one_of(["categorical", "int", "float"])]
    choices: Annotated[list[Any], Field(min_length=1), BeforeValidator(with_booleans)] | None = None
    low: Annotated[float, Field(gt=-(2**31))] | None = None
    high: Annotated[float, Field(lt=2**31)] | None = None
    step: Annotated[float, Field(gt=0)] | None = None
    log: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> "Parameter":
        is_list = self.type == "categorical"
        for key in _RANGE_KEYS if is_list else ["choices"]:
            if getattr(self, key) is not Parameter.model_fields[key].default:
                raise key_error(f"is not for the type {self.type!r}", key)
        for key in ["choices"] if is_list else ["low", "high"]:
            if getattr(self, key) is None:
                raise key_error(f"the type {self.type!r} needs this key", key)
        if self.low is None or self.high is None:
            return self
        for key in ("low", "high", "step") if self.type == "int" else ():
            if (getattr(self, key) or 0) % 1:
                raise key_error(f"should be a whole number, got {getattr(self, key)}", key)
        if self.low > self.high:
            raise key_error(f"{self.low:g} is above high, which is {self.high:g}", "low")
        if self.log and self.low <= 0:
            raise key_error(f"needs a low above 0, and that is {self.low:g}", "log")
        if self.log and self.step is not None and (self.type, self.step) != ("int", 1):
            raise key_error("cannot go with a step", "log")
        return self

    def values(self) -> list[Any] | Interval | None:
        if self.low is None or self.high is None:
            return self.choices
        number = int if self.type == "int" else float
        return Interval(
            number(self.low), number(self.high), self.step and number(self.step), self.log
        )


_Parameters = Annotated[dict[str, Parameter], BeforeValidator(lambda entries: entries or {})]


class OptunaConfig(Document):
    parameters: _Parameters = Field(default_factory=dict)
    dataset_related_parameters: _Parameters = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_together(self) -> "OptunaConfig":
        for name in self.parameters.keys() & self.dataset_related_parameters.keys():
            raise key_error("is also given in parameters", "dataset_related_parameters", name)
        return self


def load_optuna_config(name_or_path: str) -> tuple[dict[str, Any], str]:
    """The values of each setting, and the file. A setting's name tells what it sets."""
    config = load_config(OptunaConfig, [find_config(name_or_path, "optuna")])
    entries = config.parameters | config.dataset_related_parameters
    return {name: entry.values() for name, entry in entries.items()}, config.origin


def load_param_space(text_or_path: str) -> tuple[dict[str, Any], str]:
    """The same from `name: [values]` lines, inline or in a file."""
    if ":" in text_or_path and not os.path.isfile(text_or_path):
        origin = "--param-space"
        return with_booleans(parse_yaml(os.fsencode(text_or_path), origin)), origin
    path = find_config(text_or_path, "optuna")
    return with_booleans(read_yaml(path)), str(path)
