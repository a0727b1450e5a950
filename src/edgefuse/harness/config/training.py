"""The schema of the YAML files given to ``--config``."""

import math
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from edgefuse.harness.config.dataset import Metric
from edgefuse.harness.config.device import check_device_name
from edgefuse.harness.config.section import (
    Document,
    Probability,
    Section,
    Seed,
    key_error,
    one_of,
    with_booleans,
)

OPTIMIZERS = ("adamw", "adam", "sgd", "rmsprop", "adagrad", "lion")
SCHEDULERS = (
    "none",
    "step",
    "multistep",
    "exponential",
    "cosine",
    "cosine_warmup",
    "warm_restarts",
    "onecycle",
)
MONITORS = ("auto", "val_loss", "val_acc", *(f"val_{name}" for name in get_args(Metric)[1:]))


def _refuse_repeats(numbers: list[int]) -> list[int]:
    if len(set(numbers)) < len(numbers):
        raise ValueError("lists a number twice")
    return numbers


def _check_fan_out(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError(f"should be at least 1, or -1 for all neighbours, got {count}")
    return count


def _read_none(value: object) -> object:
    return None if isinstance(value, str) and value.lower() == "none" else value


def _read_zero_or_none(value: object) -> object:
    return None if value == 0 else _read_none(value)


def _read_amp(value: object) -> object:
    if isinstance(value, str) and value not in ("bf16", "none"):
        raise ValueError(f"should be true or 'bf16', or false or 'none', got {value!r}")
    return value == "bf16" if isinstance(value, str) else value


def _read_switch(value: object) -> object:
    if not isinstance(switch := with_booleans(value), bool) and switch != "auto":
        raise ValueError(f"should be true, false or 'auto', got {value!r}")
    return switch


# For keys that null turns off. `patience: 0` could also mean "stop at once", so it is refused.
_NONE_IS_OFF = BeforeValidator(_read_none)
_ZERO_OR_NONE_IS_OFF = BeforeValidator(_read_zero_or_none)
_Distinct = Annotated[list[Seed], Field(min_length=1), AfterValidator(_refuse_repeats)]
_FanOuts = Annotated[list[Annotated[int, AfterValidator(_check_fan_out)]], Field(min_length=1)]
_OnHost = Annotated[str, one_of(["features", "all"])]


class TrainingSettings(Section):
    epochs: PositiveInt = 100
    patience: Annotated[PositiveInt | None, _NONE_IS_OFF] = 20
    monitor: Annotated[str, one_of(MONITORS)] = "auto"
    seed: Seed = 0
    # There is one run for each pair of a split and a seed.
    seeds: _Distinct | None = None
    splits: _Distinct | Literal["all"] | None = None
    device: Annotated[str, BeforeValidator(check_device_name)] = "auto"
    use_amp: Annotated[bool, BeforeValidator(_read_amp)] = False
    clip_grad_norm: Annotated[PositiveFloat | None, _ZERO_OR_NONE_IS_OFF] = None
    accumulation_steps: Annotated[int, Field(gt=0, lt=2**31)] = 1
    label_smoothing: Probability = 0.0
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    cuda_graph: Annotated[bool | Literal["auto"], BeforeValidator(_read_switch)] = "auto"
    eval_interval: PositiveInt = 1
    log_interval: PositiveInt = 10
    checkpoint_interval: Annotated[PositiveInt | None, _ZERO_OR_NONE_IS_OFF] = None
    profile: bool = False

    # A fan-out for each layer turns sampling on. Without one, the keys below change nothing.
    num_neighbors: Annotated[_FanOuts | None, _NONE_IS_OFF] = None
    keep_on_host: Annotated[_OnHost | None, _NONE_IS_OFF] = None
    batch_size: PositiveInt | None = None
    num_workers: Annotated[int, Field(ge=0, le=1024)] = 0
    pin_memory: bool = False
    cache_mib: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @field_validator("splits", mode="wrap")
    @classmethod
    def _explain_splits(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:  # it would name the union's branches
            raise ValueError(
                f"should be 'all' or a list of different split numbers, got {value!r}"
            ) from None

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _read_class_weights(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        by_class = dict(enumerate(value)) if isinstance(value, list) else _read_none(value)
        if isinstance(by_class, dict):
            by_class = {str(name): weight for name, weight in by_class.items()}
        try:
            return validate(by_class)
        except ValidationError:
            raise ValueError(
                "should be 'balanced', or positive weights by class, as in {fraud: 10}"
            ) from None


class OptimizerSettings(Section):
    """A key left at ``None`` takes the optimizer's own default."""

    name: Annotated[str, one_of(OPTIMIZERS)] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat | None = None
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] | None = None
    eps: PositiveFloat | None = None
    momentum: NonNegativeFloat | None = None
    nesterov: bool | None = None
    amsgrad: bool | None = None
    foreach: bool | None = None
    fused: bool | None = None
    no_decay_norm_bias: bool = True


class SchedulerSettings(Section):
    name: Annotated[str, one_of(SCHEDULERS)] = "none"
    step_size: PositiveInt = 30
    gamma: PositiveFloat = 0.1
    milestones: list[PositiveInt] | None = None
    eta_min: NonNegativeFloat = 0.0
    T_max: PositiveInt | None = None
    T_0: PositiveInt = 10
    T_mult: PositiveInt = 1
    warmup_epochs: NonNegativeInt | None = None
    warmup_steps: NonNegativeInt | None = None
    step_on_batch: bool = False
    max_lr: PositiveFloat | None = None
    pct_start: Annotated[float, Field(gt=0, lt=1)] = 0.3
    div_factor: PositiveFloat = 25.0
    final_div_factor: PositiveFloat = 1e4

    @model_validator(mode="after")
    def _check_together(self) -> "SchedulerSettings":
        if self.name == "multistep" and not self.milestones:
            raise key_error("'multistep' needs a list of 'milestones'", "name")
        return self

    @property
    def depends_on_epochs(self) -> bool:
        """Whether a longer run would have had other rates from the start."""
        return self.name == "onecycle" or (self.name.startswith("cosine") and not self.T_max)

    def warmup(self, steps_per_epoch: int) -> int:
        """In the schedule's unit. Of two keys, that of this unit wins."""
        steps, epochs = self.warmup_steps or 0, self.warmup_epochs or 0
        if self.step_on_batch:
            return steps or epochs * steps_per_epoch
        return epochs or math.ceil(steps / steps_per_epoch)


_Steps = Annotated[int, Field(ge=0, le=10**6)]


class ProfilerSettings(Section):
    """The schedule of ``torch.profiler``, in optimizer steps."""

    wait: _Steps = 1
    warmup: _Steps = 1
    active: Annotated[int, Field(gt=0, le=10_000)] = 3
    # 0 repeats until the last epoch.
    repeat: _Steps = 1
    with_stack: bool = False
    profile_memory: bool = False
    output_dir: str | None = None

    @property
    def cycle(self) -> int:
        return self.wait + self.warmup + self.active


# YAML reads a tag such as 2024 as a number.
_Label = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class CometExperiment(Section):
    name: _Label | None = None
    tags: list[_Label] | None = None


class CometStart(Section):
    project_name: str | None = None
    workspace: str | None = None
    mode: Annotated[str, one_of(["create", "get", "get_or_create"])] = "create"
    online: bool | None = None


class CometSettings(Section):
    ExperimentConfig: CometExperiment = CometExperiment()
    start: CometStart = CometStart()


class TrainingConfig(Document):
    training: TrainingSettings = TrainingSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    profiler: ProfilerSettings = ProfilerSettings()
    comet_ml: CometSettings | None = None

    @field_validator("comet_ml", mode="before")
    @classmethod
    def _read_empty_as_off(cls, value: object) -> object:
        return None if value == {} or with_booleans(value) is False else value

    def with_training(self, **keys: object) -> "TrainingConfig":
        """A copy with these keys of the ``training`` section replaced."""
        return self.model_copy(update={"training": self.training.model_copy(update=keys)})
