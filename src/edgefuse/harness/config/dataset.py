"""The schema of a data set's YAML file."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from edgefuse.choices import DECIMAL_MARKS, JSON_LISTS, LAYOUTS, REORDERINGS, TASKS
from edgefuse.distributed.part import METHODS
from edgefuse.errors import InputError
from edgefuse.harness.config.section import (
    Document,
    Probability,
    Section,
    Seed,
    key_error,
    one_of,
    with_booleans,
)
from edgefuse.harness.config.text import printable

OFF = -1

FILE_KEYS = ("path", "features", "labels", "partitions")

Metric = Literal[
    "accuracy",
    "macro_f1",
    "roc_auc",
    "average_precision",
    "r2",
    "mae",
    "rmse",
    "mrr",
    "hits_at_20",
    "hits_at_50",
    "hits_at_100",
]
REGRESSION_METRICS = ("r2", "mae", "rmse")
RANK_METRICS = ("mrr", "hits_at_20", "hits_at_50", "hits_at_100")
LINK_METRICS = ("roc_auc", "average_precision", *RANK_METRICS)

Level = Literal["node", "link", "graph"]
_LEVELS: dict[str, Level] = {
    "link_prediction": "link",
    "graph_classification": "graph",
    "graph_regression": "graph",
}


def _read_column(value: object) -> object:
    if type(value) not in (str, int):
        raise ValueError(f"must be a column's name, or its number from 0, got {value!r}")
    return value


def _read_columns(value: object) -> object:
    if isinstance(value, list) and value:
        return list(map(_read_column, value))
    return _read_column(value)


def _read_weight_column(value: object) -> object:
    return value if value is False else _read_column(value)


_Column = Annotated[str | int, BeforeValidator(_read_column)]


class FileOptions(Section):
    """The keys that only a graph file takes. They are arguments of ``read_graph``."""

    relabel: bool | None = None
    num_nodes: PositiveInt | None = None
    layout: Annotated[str, one_of(LAYOUTS)] | None = None
    header: bool | None = None
    edge_columns: Annotated[list[_Column], Field(min_length=2, max_length=2)] | None = None
    weight_column: Annotated[str | bool | int, BeforeValidator(_read_weight_column)] | None = None
    encoding: str = "utf-8"
    decimal: Annotated[str, one_of(DECIMAL_MARKS)] | None = None
    features: str | None = None
    feature_columns: Annotated[list[_Column], Field(min_length=1)] | None = None
    labels: str | None = None
    category_columns: list[_Column] | None = None
    ignore_columns: list[_Column] | None = None
    label_column: Annotated[_Column | list[_Column], BeforeValidator(_read_columns)] | None = None
    split_column: _Column | None = None
    id_column: _Column | None = None
    missing_values: list[str | int | float] | None = None
    json_lists: Annotated[str, one_of(JSON_LISTS)] | None = None


class DatasetSettings(FileOptions):
    name: Annotated[str, AfterValidator(printable)]  # it goes into messages and plots
    source: Annotated[str, one_of(["auto", "builtin", "pyg", "ogbn", "dgl", "file"])] = "auto"
    root: str = "data"
    loader_kwargs: Annotated[dict[str, Any], BeforeValidator(with_booleans)] = Field(
        default_factory=dict
    )
    path: str | None = None
    graph_column: str | None = None
    # None also keeps the edges as they are, but points out a file that lists them one way.
    undirected: bool | None = None
    self_loops: bool = True

    task: Annotated[str, one_of([*TASKS, *_LEVELS])] = "auto"
    metric: Annotated[Metric, one_of(get_args(Metric))] | None = None
    allow_random_split: bool = False
    # Which of a data set's splits to use, or the seed of a random one.
    split: Seed = 0
    normalize_features: bool = False
    # None scales the columns of tables, and leaves arrays as they are.
    standardize_features: bool | None = None
    standardize_targets: bool = True
    # False hands the features of a collection of graphs to the model as they are, codes too.
    encode_features: bool = True
    # Not a model key: a bag of words gains from a rate that would ruin two coordinates.
    feature_dropout: Probability = 0.0
    edge_weights: bool = True
    # The version of the rules that turn data into numbers. Stored runs keep theirs.
    preparation: Literal[1, 2] = 2

    # How several ranks share the graph; and a folder of parts, to read in place of the data set.
    partitioning: Annotated[str, one_of(METHODS)] = "ranges"
    partitions: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("path"), str):
            return {"name": Path(values["path"].removesuffix(".gz")).stem, **values}
        return values

    @model_validator(mode="after")
    def _check_together(self) -> "DatasetSettings":
        if self.level != "graph" and (self.graph_column or not self.encode_features):
            key = "graph_column" if self.graph_column else "encode_features"
            raise key_error("is for the tasks graph_classification and graph_regression", key)
        if self.path is None:
            if self.source == "file":
                raise key_error("'file' needs the key 'path'", "source")
            for key, field in FileOptions.model_fields.items():
                # Stored runs have `relabel: false` whatever their source.
                if getattr(self, key) not in (field.default, False if key == "relabel" else None):
                    raise key_error("is for a graph file, and there is no 'path'", key)
        elif self.source not in ("auto", "file"):
            raise key_error(f"cannot be read by the source {self.source!r}; use 'file'", "path")
        elif self.loader_kwargs:
            raise key_error("is for a library's loader, not for a file", "loader_kwargs")
        return self

    @property
    def stated_task(self) -> str:
        """What the labels are, by ``task`` or ``metric``; ``auto`` leaves it to them."""
        if self.level == "link":
            return "auto"
        if self.task != "auto" or self.metric is None:
            return self.task.removeprefix("graph_")
        return "regression" if self.metric in REGRESSION_METRICS else "classification"

    @property
    def level(self) -> Level:
        """What gets a prediction."""
        return _LEVELS.get(self.task, "node")


def _read_off(value: object) -> object:
    return OFF if isinstance(value, str) and value.lower() == "none" else value


def _read_quantile(value: object) -> object:
    value = _read_off(value)
    if isinstance(value, int | float) and value != OFF and not 0 <= value <= 1:
        raise ValueError(f"must be from 0 to 1, or -1 or none for off, got {value}")
    return value


def _read_parts(value: object) -> object:
    value = OFF if value is None else _read_off(value)
    if isinstance(value, int) and value != OFF and value < 1:
        raise ValueError(f"must be a number of parts, or -1 or none for off, got {value}")
    return value


# None leaves the choice to the kernels.
_Quantile = Annotated[float | None, BeforeValidator(_read_quantile)]


class KernelSettings(Section):
    """How a graph is laid out for the kernels. None of this changes what is computed."""

    huge_degree_threshold_quantile: _Quantile = None
    forward_huge_degree_threshold_quantile: _Quantile = None
    backward_huge_degree_threshold_quantile: _Quantile = None
    index_dtype: Annotated[
        str,
        one_of(["int32", "int64"]),
        BeforeValidator(lambda name: name and str(name).removeprefix("torch.")),
    ] = "int32"
    graph_reordering: Annotated[str, one_of(["auto", "none", *REORDERINGS])] = "auto"
    graph_reordering_partition_size: Annotated[int, BeforeValidator(_read_parts)] = OFF

    @property
    def quantiles(self) -> tuple[float | None, float | None]:
        """Of the forward and the backward pass; a direction's own key wins."""
        both = self.huge_degree_threshold_quantile
        forward = self.forward_huge_degree_threshold_quantile
        backward = self.backward_huge_degree_threshold_quantile
        return both if forward is None else forward, both if backward is None else backward

    @property
    def reordering(self) -> str | None:
        if self.graph_reordering == "auto":
            return None if self.graph_reordering_partition_size == OFF else "metis"
        return None if self.graph_reordering == "none" else self.graph_reordering


def _parse_graph_setting(key: str, value: object) -> Any:
    try:
        return getattr(KernelSettings.model_validate({key: value}), key)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first.get("ctx", {}).get("error")
        problem = problem or f"{first['msg'].removeprefix('Input ')}, got {value!r}"
        raise InputError(str(problem)) from error


GRAPH_SETTINGS = {key: partial(_parse_graph_setting, key) for key in KernelSettings.model_fields}


class DatasetConfig(Document):
    dataset: DatasetSettings
    kernel_related_kwargs: KernelSettings = KernelSettings()

    def with_dataset(self, **keys: object) -> "DatasetConfig":
        """A copy with these keys of the ``dataset`` section replaced."""
        return self.model_copy(update={"dataset": self.dataset.model_copy(update=keys)})

    def prepared_like(self, stored: "DatasetConfig") -> "DatasetConfig":
        """A copy for going on with a run or with partitions, whose rules may be older."""
        if stored.dataset.preparation > 1:
            return self
        scaled = bool(self.dataset.standardize_features)
        relabel = bool(self.dataset.relabel)  # gaps in integer ids stayed
        return self.with_dataset(preparation=1, standardize_features=scaled, relabel=relabel)
