"""A trained model's answers, as a table."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.data.topology import symmetrize
from edgefuse.errors import InputError, blame, is_out_of_memory
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.device import (
    open_device,
)
from edgefuse.harness.config.loader import model_of_run
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.encoding import DataRecord, Encoding
from edgefuse.harness.data.graph_task import GraphTask, prepare_unlabelled_graphs
from edgefuse.harness.data.link_task import prepare_unlabelled_links
from edgefuse.harness.data.node_keys import id_array
from edgefuse.harness.data.node_task import prepare_unlabelled
from edgefuse.harness.data.sources import dataset_config, load_like
from edgefuse.harness.data.targets import TargetEncoding
from edgefuse.harness.data.task import Task
from edgefuse.harness.inference.checkpoint import Checkpoint
from edgefuse.harness.inference.link_tables import best_links, pair_table, read_pairs
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.models.own import OwnModel, counts_nodes
from edgefuse.harness.trainers.building import Model
from edgefuse.harness.trainers.evaluation import autocast
from edgefuse.harness.trainers.graphs import predict_graphs
from edgefuse.harness.trainers.sampled import build_loader, predict_by_layer

_TOP_K = 10
_BATCH_SIZE = 16_384
# How many tensors of a row for each node a layer may hold at once, with room to spare.
_LIVE_COPIES = 8


class Prediction(NamedTuple):
    answers: pd.DataFrame
    # `id`, `embedding_0`, `embedding_1` and so on.
    embeddings: pd.DataFrame | None


def predict(
    checkpoint: str | os.PathLike[str],
    dataset: str | os.PathLike[str] | Data | DatasetConfig | None = None,
    *,
    model: str | None = None,
    pairs: str | os.PathLike[str] | None = None,
    top_k: int | None = None,
    embeddings: bool = False,
    device: str = "auto",
    backend: str = "auto",
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row for each node or graph: ``id``, ``prediction``, and ``p_<class>`` for each class.

    For links, a row for each pair: ``source``, ``target`` and ``score``.

    Args:
        checkpoint: A run folder of ``gnn-train``, or a checkpoint in it.
        dataset: What ``--dataset`` takes, or a PyG ``Data`` as ``read_graph`` gives it. Its
            columns are matched by name, and it needs no labels. By default the training data.
        model: What ``--model`` takes. Your own model is imported only if it is named here.
        pairs: An edge list whose pairs a link predictor scores.
        top_k: Without ``pairs``, it gives each node's best new links: this many, or 10.
        embeddings: Adds the last hidden layer, as ``embedding_0``, ``embedding_1`` and so on.
        batch_size: Goes layer by layer, with this many nodes at a time. By default that happens
            for a model that was trained on samples, and for a graph too large for the device.
    """
    stored = Checkpoint(Path(checkpoint).expanduser())
    if isinstance(dataset, str | os.PathLike):
        dataset = dataset_config(os.fspath(dataset))
    if embeddings and stored.dataset and stored.dataset.dataset.level == "link":
        raise InputError("a table of pairs has no place for embeddings; gnn-predict writes them")
    config = model_of_run(stored.config.get("model"), stored.path, model)
    answers, hidden = run_checkpoint(
        stored,
        dataset,
        config.with_flags(conv_type=None, backend=backend),
        pairs=None if pairs is None else Path(pairs).expanduser(),
        top_k=top_k,
        embeddings=embeddings,
        device=device,
        batch_size=batch_size,
    )
    return answers if hidden is None else answers.join(hidden.drop(columns="id"))


def run_checkpoint(
    stored: Checkpoint,
    dataset: Data | DatasetConfig | None,
    layers: ModelConfig,
    *,
    pairs: Path | None,
    top_k: int | None,
    embeddings: bool,
    device: str,
    batch_size: int | None,
) -> Prediction:
    config = dataset if isinstance(dataset, DatasetConfig) else stored.dataset
    if config is None:
        raise InputError(f"{stored.path}: holds no configuration")
    target = open_device(device, layers.backends)
    config, settings = stored.like_training(config), stored.settings(batch_size=batch_size)
    level, record = config.dataset.level, stored.record(config)
    if level != "link" and (pairs or top_k is not None):
        raise InputError(f"pairs and top_k are for links, and this model predicts {level}s")
    if top_k is not None and (pairs or top_k < 1):
        raise InputError("give either pairs, or a top_k of 1 or more")
    with blame("dataset" if isinstance(dataset, Data) else config.origin):
        if isinstance(dataset, Data):
            if level == "graph":
                raise InputError("for a model of graphs, name a data set's config")
            data = symmetrize(dataset) if config.dataset.undirected else dataset
        else:
            data = _read(config, record.encoding, layers)
        task = _unlabelled_task(data, config, record, target)
    model = stored.load_model(layers, task)

    if level == "link":
        rows = _finite(_on_whole_graph(model, task, False, settings.use_amp)).to(target)
        if pairs:
            asked = read_pairs(pairs, data, config.dataset, record.encoding)
            answers = pair_table(model, rows, data, asked)
        else:
            answers = best_links(model, rows, data, top_k or _TOP_K)
        return Prediction(answers, _embedding_table(data, rows) if embeddings else None)

    if embeddings and isinstance(model, OwnModel):
        raise InputError(f"the hidden layers of {layers.name} are its own, so it has no embeddings")
    if embeddings and isinstance(model, NodeClassifier) and not model.ending(hidden=True)[0]:
        raise InputError("the model's only layer gives its outputs, so it has no embeddings")

    def run(hidden: bool) -> Tensor:
        if isinstance(task, GraphTask):
            return predict_graphs(
                model, task, torch.arange(task.num_graphs), settings, hidden
            ).cpu()
        return _node_outputs(model, task, layers, settings, bool(batch_size), hidden)

    subjects = data.graphs if level == "graph" else data
    columns = _answers(record.encoding.targets, _finite(run(hidden=False))[:, : task.num_outputs])
    return Prediction(
        pd.DataFrame({"id": id_array(subjects), **columns}),
        _embedding_table(subjects, run(hidden=True)) if embeddings else None,
    )


def _unlabelled_task(
    data: Data, config: DatasetConfig, record: DataRecord, device: torch.device
) -> Task:
    if config.dataset.level == "link":
        return prepare_unlabelled_links(data, config.dataset, record, device)
    if config.dataset.level == "graph":
        return prepare_unlabelled_graphs(data, config.dataset, record.encoding, device)
    return prepare_unlabelled(data, config, record.encoding, device)


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise InputError("the model's outputs are not finite; look for huge values in the data")
    return outputs


def _embedding_table(data: Data, rows: Tensor) -> pd.DataFrame:
    table = pd.DataFrame(rows.cpu().numpy()).add_prefix("embedding_")
    return pd.DataFrame({"id": id_array(data)}).join(table)


@torch.no_grad()
def _node_outputs(
    model: Model,
    task: Task,
    layers: ModelConfig,
    settings: TrainingSettings,
    is_batch_size_given: bool,
    hidden: bool,
) -> Tensor:
    if isinstance(model, OwnModel):
        return _on_whole_graph(model, task, hidden, settings.use_amp)
    if not (is_batch_size_given or settings.num_neighbors):
        try:
            if _fits(task, layers, task.labels.device):
                return _on_whole_graph(model, task, hidden, settings.use_amp)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        settings = settings.model_copy(update={"batch_size": _BATCH_SIZE})
    loader = build_loader(task, settings)
    return predict_by_layer(model, loader, use_amp=settings.use_amp, hidden=hidden)


def _read(config: DatasetConfig, encoding: Encoding, model: ModelConfig) -> Data:
    """Integer ids with gaps make nodes that are in none of the files. Those get no row."""
    settings = config.dataset
    data = load_like(settings, encoding, require_labels=False)
    if settings.level == "graph" or (model.is_own and counts_nodes(model)):
        return data
    is_list = "source" in data.get("column_roles", {}).values()
    has_gaps = is_list and "node_ids" not in data and settings.num_nodes is None
    if has_gaps and not data.edge_index.flatten().bincount(minlength=data.num_nodes).all():
        with suppress(InputError):  # the file states its node count
            closed = settings.model_copy(update={"relabel": True})
            return load_like(closed, encoding, require_labels=False)
    return data


def _fits(task: Task, config: ModelConfig, device: torch.device) -> bool:
    """A host that runs out of memory kills the process, so it is not enough to try."""
    widths = [(layer.out_channels or task.num_outputs) * layer.heads for layer in config.blocks]
    needed = 4 * len(task.features) * (task.features.size(1) + _LIVE_COPIES * max(widths))
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    return needed < free


@torch.no_grad()
def _on_whole_graph(model: Model, task: Task, hidden: bool, use_amp: bool) -> Tensor:
    device = task.labels.device
    x = task.features.to(device)
    with autocast(device, use_amp):
        if isinstance(model, OwnModel):
            edges = {name: values.to(device) for name, values in task.edge_tensors.items()}
            return model({"x": x, **edges}).float().cpu()
        weights = task.edge_weights.to(device) if task.edge_weights else None
        return model(neighbourhood(task.graph.to(device), weights), x, hidden=hidden).float().cpu()


def _answers(targets: TargetEncoding, outputs: Tensor) -> dict[str, np.ndarray]:
    def by_column(
        prefix: str, names: list[str] | list[int], values: Tensor
    ) -> dict[str, np.ndarray]:
        return {f"{prefix}_{name}": v for name, v in zip(names, values.numpy().T, strict=True)}

    if targets.kind == "classification":
        classes = np.array(targets.classes, None if isinstance(targets.classes[0], int) else object)
        probabilities = by_column("p", targets.classes, outputs.softmax(1))
        return {"prediction": classes[outputs.argmax(1).numpy()], **probabilities}
    names = targets.names or list(map(str, range(targets.num_outputs)))
    if targets.kind == "multilabel":
        answers = by_column("prediction", names, (outputs > 0).long())
        return answers | by_column("p", names, outputs.sigmoid())
    values = targets.in_own_units(outputs)
    if len(names) == 1:
        return {"prediction": values[:, 0].numpy()}
    return by_column("prediction", names, values)
