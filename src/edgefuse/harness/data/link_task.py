"""A graph made ready for predicting its links.

A link is an unordered pair of nodes, so an edge, its repeats and its reverse are in one part of the
split. Only the edges that are not held out carry messages, and all else is fitted on those.
"""

import copy
import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.choices import PARTS
from edgefuse.data.topology import edges_of
from edgefuse.errors import InputError, blame
from edgefuse.graph import Graph
from edgefuse.harness.config.dataset import LINK_METRICS, DatasetSettings
from edgefuse.harness.data.encoding import DataRecord, Encoding, edge_scale
from edgefuse.harness.data.features import FeatureEncoding
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.data.targets import TargetEncoding
from edgefuse.harness.data.task import Task, Trained, edge_weights_of

_HELD_OUT_SHARES = {"val": 0.05, "test": 0.1}
_MOST_DRAWS = 100

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LinkTask(Task):
    """`graph` has the edges that carry messages. `labels` and `nodes` are empty."""

    # [2, P] for each part.
    links: dict[str, Tensor]
    # Pairs that are no links, for the held-out parts. Training draws its own in each step.
    non_links: dict[str, Tensor]


def pair_numbers(pairs: Tensor, num_nodes: int) -> Tensor:
    """The same for a pair and its reverse."""
    return torch.minimum(pairs[0], pairs[1]) * num_nodes + torch.maximum(pairs[0], pairs[1])


def prepare_link_task(
    data: Data, settings: DatasetSettings, device: torch.device, trained: Trained | None = None
) -> LinkTask:
    with blame(f"data set {settings.name!r}"):
        if trained and trained.redraw:
            raise InputError("another split would score links that were trained on")
        links = _as_trained(data, trained.record) if trained else _split(data, settings)
        for part, pairs in links.items():
            if not pairs.size(1):
                which = "none of the training's" if trained else "too few edges for"
                raise InputError(f"has {which} {part} links")
        messages = _without(data, links["val"], links["test"])
        record = trained.record if trained else _fit(messages, links, settings)
        task = _task(messages, settings, record, device)
        non_links = _non_links(data, links, settings.split)
    metric = settings.metric or data.get("metric", "roc_auc")
    if metric not in LINK_METRICS:
        raise InputError(f"dataset.metric: {metric!r} is not a metric for link prediction")
    return replace(
        task,
        feature_dropout=settings.feature_dropout,
        metric=metric,
        links={part: pairs.to(device) for part, pairs in links.items()},
        non_links={part: pairs.to(device) for part, pairs in non_links.items()},
    )


def prepare_unlabelled_links(
    data: Data, settings: DatasetSettings, record: DataRecord, device: torch.device
) -> LinkTask:
    """For predicting. What the training held out still carries no messages."""
    return _task(_without(data, *_as_trained(data, record).values()), settings, record, device)


def _task(
    messages: Data, settings: DatasetSettings, record: DataRecord, device: torch.device
) -> LinkTask:
    edge_index = edges_of(messages, self_loops=settings.self_loops).to(device)
    return LinkTask(
        graph=Graph.from_edge_index(edge_index, messages.num_nodes),
        features=record.encoding.features.apply(messages).to(device),
        feature_dropout=0.0,
        kind="link",
        metric="roc_auc",
        labels=torch.empty(0, device=device),
        num_outputs=0,
        nodes={},
        edge_weights=edge_weights_of(messages, record.encoding, settings, device),
        record=record,
        links={},
        non_links={},
    )


def _distinct_links(data: Data) -> Tensor:
    """Each pair of neighbours once, as its first edge lists it, in an order free of the file's."""
    edges = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    return edges[:, np.unique(pair_numbers(edges, data.num_nodes), return_index=True)[1]]


def _split(data: Data, settings: DatasetSettings) -> dict[str, Tensor]:
    if "test_links" in data:
        if settings.split:
            raise InputError(f"has only split 0, and dataset.split is {settings.split}")
        held_out = {part: data[f"{part}_links"] for part in _HELD_OUT_SHARES}
        rest = _without(data, *held_out.values())
        if count := data.num_edges - rest.num_edges:
            message = "%s: %s training edge(s) join a held-out pair, and are left out"
            _logger.warning(message, settings.name, f"{count:,}")
        return {"train": _distinct_links(rest), **held_out}
    links, generator = _distinct_links(data), torch.Generator().manual_seed(settings.split)
    count = links.size(1)
    if data.is_undirected():  # or the lower id would come first in every link, and give it away
        links = links.sort(0).values
        links = links.where(torch.rand(count, generator=generator) < 0.5, links.flip(0))
    val, test = (int(share * count) for share in _HELD_OUT_SHARES.values())
    parts = torch.randperm(count, generator=generator).split([count - val - test, val, test])
    return {part: links[:, ids.sort().values] for part, ids in zip(PARTS, parts, strict=True)}


def _without(data: Data, *held_out: Tensor) -> Data:
    numbers = pair_numbers(torch.cat(held_out, dim=1), data.num_nodes)
    kept = ~torch.isin(pair_numbers(data.edge_index, data.num_nodes), numbers)
    rest = copy.copy(data)
    rest.edge_index = data.edge_index[:, kept]
    if "edge_weight" in data:
        rest.edge_weight = data.edge_weight[kept]
    return rest


def _fit(messages: Data, links: dict[str, Tensor], settings: DatasetSettings) -> DataRecord:
    nodes, keys = torch.arange(messages.num_nodes), node_keys(messages)
    encoding = Encoding(
        features=FeatureEncoding.fit(messages, nodes, settings),
        targets=TargetEncoding(kind="link", names=[]),
        edge_scale=edge_scale(messages, nodes, settings),
        roles=messages.get("column_roles", {}),
    )
    held_out = {part: keys[links[part]] for part in _HELD_OUT_SHARES}
    return DataRecord(encoding, {"train": keys.new_empty(2, 0), **held_out})


def nodes_with_keys(data: Data, wanted: Tensor) -> Tensor:
    """The node that has each of these `node_keys`, or -1."""
    keys, order = node_keys(data).sort()
    places = torch.searchsorted(keys, wanted.contiguous()).clamp(max=len(keys) - 1)
    return order[places].where(keys[places] == wanted, -1)


def _as_trained(data: Data, record: DataRecord) -> dict[str, Tensor]:
    """The links that the training held out, as far as this data has their nodes."""
    found = {part: nodes_with_keys(data, record.split[part]) for part in _HELD_OUT_SHARES}
    return {part: pairs[:, (pairs >= 0).all(0)] for part, pairs in found.items()}


def _non_links(data: Data, links: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """As many as each held-out part has links, uniform among the pairs that are none."""
    if "test_non_links" in data:
        return {part: data[f"{part}_non_links"] for part in _HELD_OUT_SHARES}
    sizes, count = [links[part].size(1) for part in _HELD_OUT_SHARES], data.num_nodes
    taken = pair_numbers(torch.cat([data.edge_index, *links.values()], dim=1), count).unique()
    # Not the split's own stream, whose numbers have chosen the links.
    generator = torch.Generator().manual_seed(seed ^ 0x5EED)
    found = data.edge_index.new_empty(2, 0)
    for _ in range(_MOST_DRAWS):
        drawn = torch.randint(count, (2, 2 * sum(sizes)), generator=generator)
        is_free = (drawn[0] != drawn[1]) & ~torch.isin(pair_numbers(drawn, count), taken)
        found = torch.cat([found, drawn[:, is_free]], dim=1)
        found = found[:, np.sort(np.unique(pair_numbers(found, count), return_index=True)[1])]
        if found.size(1) >= sum(sizes):
            parts = found[:, : sum(sizes)].split(sizes, dim=1)
            return dict(zip(_HELD_OUT_SHARES, parts, strict=True))
    raise InputError("nearly every pair of nodes is linked, so there are too few that are not")
