"""Losses and scores. They stay on the device, with no host synchronisation."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from edgefuse.distributed import PartitionedGraph
from edgefuse.distributed.replicas import concatenate, total
from edgefuse.harness.config.dataset import LINK_METRICS, REGRESSION_METRICS
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.data.task import Task

# As the output files spell each metric, and as people do.
LABELS = {
    "loss": "loss",
    "acc": "accuracy",
    "majority_baseline": "majority baseline",
    "macro_f1": "macro F1",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "r2": "R2",
    "mae": "MAE",
    "rmse": "RMSE",
    "mrr": "MRR",
    "hits_at_20": "hits@20",
    "hits_at_50": "hits@50",
    "hits_at_100": "hits@100",
}
LOWER_IS_BETTER = ("loss", "mae", "rmse")


def metric_key(task: Task) -> str:
    return "acc" if task.metric == "accuracy" else task.metric


def score_keys(task: Task) -> list[str]:
    """What has a curve beside the loss."""
    if task.kind == "link":
        return list(LINK_METRICS)
    if task.kind == "regression":
        return list(REGRESSION_METRICS) if isinstance(task, GraphTask) else ["r2"]
    ranks_nodes = task.kind == "multilabel" or task.num_outputs == 2
    return ["acc", "macro_f1", *(["roc_auc", "average_precision"] if ranks_nodes else [])]


def loss(task: Task, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """A plain mean over the nodes, so that batches and ranks can add theirs up."""
    if task.kind == "classification":
        if task.class_weights is None:
            return cross_entropy(outputs, labels, label_smoothing=smoothing)
        each = cross_entropy(outputs, labels, label_smoothing=smoothing, reduction="none")
        return (each * task.class_weights[labels]).mean()
    is_known, labels = ~labels.isnan(), labels.nan_to_num()
    if task.kind == "regression":
        return mse_loss(outputs.where(is_known, 0), labels)
    smoothed = labels * (1 - smoothing) + smoothing / 2
    return binary_cross_entropy_with_logits(outputs, smoothed, weight=is_known.to(outputs.dtype))


def loss_share(task: Task, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The loss or, on a partitioned graph, this rank's share of the mean over all ranks' nodes."""
    if not isinstance(task.graph, PartitionedGraph):
        return loss(task, outputs, labels, smoothing)
    # A rank with no such nodes must still take part in the backward pass.
    summed = loss(task, outputs, labels, smoothing) * len(labels) if len(labels) else outputs.sum()
    return summed / total(torch.full((), len(labels), device=labels.device))


def macro_f1(predicted: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The mean over the classes that occur or are predicted."""
    zeros, ones = labels.new_zeros(num_classes), torch.ones_like(labels)
    hits = zeros.index_add(0, labels, (predicted == labels).long())
    both = zeros.index_add(0, labels, ones).index_add_(0, predicted, ones)
    return (2 * hits.double() / both).nanmean()


def ranking_scores(scores: Tensor, positive: Tensor, negative: Tensor) -> dict[str, Tensor]:
    """Means over the rows of [labels, nodes] that have both kinds of node; NaN if none has."""

    def below(group: Tensor, *, or_tied: bool = False) -> Tensor:
        ordered = scores.masked_fill(~group, torch.inf).sort().values
        return torch.searchsorted(ordered, scores, right=or_tied).double()

    scores = scores.contiguous()
    positives, negatives = (group.sum(1, keepdim=True) for group in (positive, negative))
    beaten = below(negative)
    # The chance that a positive node outranks a negative one, where a tie counts half.
    wins = (beaten + below(negative, or_tied=True)) / (2 * negatives)
    found = positives - below(positive)
    precision = (found / (found + negatives - beaten)).where(negatives > 0, torch.nan)
    return {
        key: (values.where(positive, 0).sum(1, keepdim=True) / positives).nanmean()
        for key, values in {"roc_auc": wins, "average_precision": precision}.items()
    }


def r2(predictions: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets. A constant target scores 1 if it is met, and otherwise 0."""
    targets = targets.double()
    error = (predictions - targets).square().nanmean(0)
    variance = (targets - targets.nanmean(0)).square().nanmean(0)
    return torch.where(variance == 0, (error == 0).double(), 1 - error / variance).nanmean()


def _errors(predictions: Tensor, targets: Tensor, scale: list[float]) -> dict[str, Tensor]:
    """In the targets' own units, as means over the targets."""
    errors = (predictions.double() - targets) * torch.tensor(scale).to(targets.device)
    return {
        "mae": errors.abs().nanmean(0).nanmean(),
        "rmse": errors.square().nanmean(0).sqrt().nanmean(),
    }


def _narrow(task: Task, outputs: Tensor) -> Tensor:
    """All that the scores need: of more than two classes, only the predicted one."""
    outputs = outputs[:, : task.num_outputs]
    is_wide = task.kind == "classification" and task.num_outputs > 2
    return outputs.argmax(1) if is_wide else outputs


def _class_scores(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    predicted = outputs if outputs.dim() == 1 else outputs.argmax(1)
    scores = {
        "acc": (predicted == labels).double().mean(),
        "majority_baseline": (labels == task.shares.index(max(task.shares))).double().mean(),
        "macro_f1": macro_f1(predicted, labels, task.num_outputs),
    }
    if task.num_outputs != 2:
        return scores
    margin = outputs[:, task.positive] - outputs[:, 1 - task.positive]
    positive = (labels == task.positive)[None]
    return scores | ranking_scores(margin[None], positive, ~positive)


def _multilabel_scores(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    positive, negative = labels == 1, labels == 0
    known = positive | negative

    def accuracy(says_yes: Tensor) -> Tensor:
        return positive.where(says_yes, negative).sum().double() / known.sum()

    predicted = (outputs > 0) & known
    f1 = 2 * (predicted & positive).sum(0).double() / (predicted.sum(0) + positive.sum(0))
    return {
        "acc": accuracy(predicted),
        "majority_baseline": accuracy(labels.new_tensor(task.shares) > 0.5),
        "macro_f1": f1.nanmean().nan_to_num(),
        **ranking_scores(outputs.T, positive.T.contiguous(), negative.T.contiguous()),
    }


def read_scores(task: Task, part: str, outputs: Tensor, part_loss: Tensor) -> dict[str, float]:
    """``val_loss``, ``val_acc`` and so on, from the outputs at the part's nodes. One read-back.

    Every rank gets the whole graph's scores. Nodes of one class have no ranking scores.
    """
    narrowed, labels = _narrow(task, outputs), task.labels[task.nodes[part]]
    if isinstance(task.graph, PartitionedGraph):
        narrowed, labels, part_loss = concatenate(narrowed), concatenate(labels), total(part_loss)
    scores = {"loss": part_loss.double()}
    if task.kind == "regression":
        scores["r2"] = r2(narrowed, labels)
        if isinstance(task, GraphTask) and task.record:
            scores |= _errors(narrowed, labels, task.record.encoding.targets.scale)
    else:
        of_kind = _multilabel_scores if task.kind == "multilabel" else _class_scores
        scores |= of_kind(task, narrowed, labels)
    return _read(part, scores)


def read_link_scores(
    part: str, links: Tensor, non_links: Tensor, part_loss: Tensor
) -> dict[str, float]:
    """From their logits. Each link is ranked among all the non-links."""
    logits = torch.cat([links, non_links])
    is_link = (torch.arange(len(logits), device=logits.device) < len(links))[None]
    scores = {"loss": part_loss.double(), **ranking_scores(logits[None], is_link, ~is_link)}
    ordered, links = non_links.sort().values, links.contiguous()
    tied_or_ahead, ahead = (
        len(ordered) - torch.searchsorted(ordered, links, right=right) for right in (False, True)
    )
    # As in OGB: a tie counts half in the rank, and is no hit.
    scores["mrr"] = (1 / (1 + (tied_or_ahead + ahead).double() / 2)).mean()
    scores |= {f"hits_at_{k}": (tied_or_ahead < k).double().mean() for k in (20, 50, 100)}
    return _read(part, scores)


def _read(part: str, scores: dict[str, Tensor]) -> dict[str, float]:
    values = zip(scores, torch.stack(list(scores.values())).tolist(), strict=True)
    return {
        f"{part}_{key}": value for key, value in values if key == "loss" or not math.isnan(value)
    }
