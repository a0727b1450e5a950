"""Which nodes train, validate and test."""

import logging

import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.choices import PARTS
from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetSettings

_logger = logging.getLogger(__name__)


def num_splits(data: Data) -> int:
    """How many splits come with the data. With no masks it is 1, and any seed gives another."""
    return num_own_splits(data) or 1


def num_own_splits(data: Data) -> int:
    data = data.get("graphs", data)
    return max((mask.size(1) for mask in _masks(data).values()), default=0)


def is_random(data: Data, settings: DatasetSettings) -> bool:
    return len(_masks(data)) < (len(PARTS) if settings.preparation == 1 else 1)


def split_nodes(data: Data, is_labelled: Tensor, settings: DatasetSettings) -> dict[str, Tensor]:
    """The labelled nodes of each part: from the data's masks, or at random."""
    if not is_random(data, settings):
        nodes = _completed(_given_split(data, is_labelled, settings), is_labelled, settings)
    elif settings.allow_random_split or settings.level == "graph":
        nodes = _random_split(data, is_labelled, settings)
    else:
        raise InputError("has no masks and no split column; set dataset.allow_random_split: true")
    for part, ids in nodes.items():
        if len(ids) == 0:
            raise InputError(f"the {part} split is empty")
    # In the order in which `held_out_nodes` finds them, so that their losses round alike.
    return nodes | {part: nodes[part].sort().values for part in PARTS[1:]}


def held_out_nodes(
    data: Data,
    is_labelled: Tensor,
    settings: DatasetSettings,
    trained: dict[str, Tensor],
    *,
    redraw: bool,
) -> dict[str, Tensor]:
    """The nodes to score a model on, given a mask for each part of its training.

    Those keep their parts, unless the data has masks or ``redraw`` asks for a random split.
    Labelled nodes that had no part are "new", or the test nodes where there are no others.
    """
    nodes = {part: (trained[part] & is_labelled).nonzero().flatten() for part in PARTS[1:]}
    if not is_random(data, settings):
        given = _given_split(data, is_labelled, settings)
        if "test" in given:  # validation nodes that were drawn at random must not be among them
            nodes["val"] = nodes["val"][~torch.isin(nodes["val"], given["test"])]
        nodes |= given
    elif redraw:
        nodes = _random_split(data, is_labelled, settings)
    else:
        had_part = trained["train"] | trained["val"] | trained["test"]
        new = (is_labelled & ~had_part).nonzero().flatten()
        nodes["new" if len(nodes["test"]) else "test"] = new
    nodes.pop("train", None)
    for part, ids in nodes.items():
        nodes[part] = _leave_out(ids, trained["train"], part, "were trained on", settings)
    if not len(nodes["val"]) + len(nodes["test"]):
        raise InputError("has no labelled node to score that the model was not trained on")
    return nodes


def _masks(data: Data) -> dict[str, Tensor]:
    return {
        part: data[f"{part}_mask"].reshape(data.num_nodes, -1).bool()
        for part in PARTS
        if f"{part}_mask" in data
    }


def _given_split(data: Data, is_labelled: Tensor, settings: DatasetSettings) -> dict[str, Tensor]:
    """Only the parts that have a labelled node. No node is in two of them."""
    count = num_splits(data)
    if settings.split >= count:
        raise InputError(f"has splits 0 to {count - 1}, and dataset.split is {settings.split}")
    nodes, masks, is_taken = {}, _masks(data), torch.zeros_like(is_labelled)
    for part in filter(masks.__contains__, ("train", "test", "val")):
        # Some data sets share one test mask between their splits.
        ids = masks[part].expand(-1, count)[:, settings.split].nonzero().flatten()
        ids = _leave_out(ids, ~is_labelled, part, "have no label", settings)
        if len(ids := _leave_out(ids, is_taken, part, "are in another one too", settings)):
            nodes[part], is_taken[ids] = ids, part == "train" or settings.preparation > 1
    return nodes


def _completed(
    nodes: dict[str, Tensor], is_labelled: Tensor, settings: DatasetSettings
) -> dict[str, Tensor]:
    """A missing part gets the labelled nodes that are in none, or a fifth of those to train."""
    is_spare = is_labelled.clone()
    for ids in nodes.values():
        is_spare[ids] = False
    spare = is_spare.nonzero().flatten()
    for part in ("train", "test", "val"):
        if part in nodes:
            continue
        if part == "train" or len(spare):
            nodes[part], spare, origin = spare, spare[:0], "the other labelled nodes"
        else:
            train = _shuffled(nodes["train"], settings.split)
            nodes["train"], nodes[part] = train.tensor_split([len(train) * 8 // 10])
            origin = "a random fifth of the training nodes"
        _logger.warning("%s: marks no %s nodes, so they are %s", settings.name, part, origin)
    return {part: nodes[part] for part in PARTS}


def _leave_out(ids: Tensor, mask: Tensor, part: str, why: str, settings: DatasetSettings) -> Tensor:
    if count := int(mask[ids].sum()):
        message = "%s: %s node(s) of the %s split %s, and are left out of it"
        _logger.warning(message, settings.name, f"{count:,}", part, why)
    return ids[~mask[ids]]


def _shuffled(ids: Tensor, seed: int) -> Tensor:
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))]


def _random_split(data: Data, is_labelled: Tensor, settings: DatasetSettings) -> dict[str, Tensor]:
    """Nodes are split 60/20/20. Graphs are split 80/10/10, with each class in those shares."""
    ids = _shuffled(is_labelled.nonzero().flatten(), settings.split)
    if settings.level == "node":
        parts = ids.tensor_split([len(ids) * 6 // 10, len(ids) * 8 // 10])
        return dict(zip(PARTS, parts, strict=True))
    if settings.stated_task == "classification" and data.y[0].numel() == 1:
        ids = ids[data.y.flatten()[ids].argsort(stable=True)]
    tenth = torch.arange(len(ids)) % 10  # dealt out like cards
    return {"train": ids[tenth % 5 != 4], "val": ids[tenth == 4], "test": ids[tenth == 9]}
