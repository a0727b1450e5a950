"""Link prediction on the whole graph: the model embeds the nodes, and a decoder scores pairs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from torch.optim import Optimizer

from edgefuse.distributed.replicas import concatenate, total
from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.link_task import LinkTask, pair_numbers
from edgefuse.harness.models.own import AS_WRITTEN, OwnModel
from edgefuse.harness.trainers import metrics
from edgefuse.harness.trainers.evaluation import whole_graph_outputs
from edgefuse.harness.trainers.step import Step
from edgefuse.harness.trainers.trainer import Pass, Trainer
from edgefuse.ops import edge_dot

_PAIRS_AT_ONCE = 2**20


def has_own_decoder(model: nn.Module) -> bool:
    return isinstance(model, OwnModel) and hasattr(model.net, "decode")


def score_pairs(model: nn.Module, embeddings: Tensor, pairs: Tensor) -> Tensor:
    """A logit for each of [2, P] pairs: the model's own, or the dot product of the two ends."""
    if isinstance(model, OwnModel) and has_own_decoder(model):
        return model.decode(embeddings, pairs).float()
    if isinstance(model, OwnModel) and model.backend == AS_WRITTEN:
        return (embeddings.index_select(0, pairs[0]) * embeddings.index_select(0, pairs[1])).sum(1)
    graph = Graph.from_edge_index(pairs, len(embeddings))
    graph._store.is_short_lived = True
    return edge_dot(graph, embeddings, embeddings)


@torch.no_grad()
def score_many(model: nn.Module, embeddings: Tensor, pairs: Tensor) -> Tensor:
    blocks = pairs.split(_PAIRS_AT_ONCE, dim=1)
    return torch.cat([score_pairs(model, embeddings, block) for block in blocks])


@torch.no_grad()
def evaluate_links(
    model: nn.Module, task: LinkTask, part: str, settings: TrainingSettings
) -> dict[str, float]:
    embeddings = whole_graph_outputs(model.eval(), task, task.features, use_amp=settings.use_amp)
    links, non_links = (
        score_many(model, embeddings, pairs[part]) for pairs in (task.links, task.non_links)
    )
    loss = (softplus(-links).mean() + softplus(non_links).mean()) / 2
    return metrics.read_link_scores(part, links, non_links, loss)


class _LinkStep(Step):
    """Sets this rank's share of the training links against as many pairs that are drawn anew."""

    def __init__(
        self, model: nn.Module, task: LinkTask, optimizer: Optimizer, settings: TrainingSettings
    ) -> None:
        super().__init__(model, task, optimizer, settings)
        links = task.links["train"]
        self._count = links.size(1)
        self._links = links.tensor_split(ranks.count(), dim=1)[ranks.rank()].contiguous()
        # Sparing the held-out links too would tell the model which they are.
        self._known = pair_numbers(links, len(task.features)).sort().values

    def _loss(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs are [2, P]: the links, and the drawn pairs, with NaN for one that is void."""
        drawn = torch.randint_like(self._links, len(embeddings))
        numbers = pair_numbers(drawn, len(embeddings))
        nearest = torch.searchsorted(self._known, numbers).clamp(max=self._count - 1)
        is_void = (self._known.index_select(0, nearest) == numbers) | (drawn[0] == drawn[1])
        is_void = torch.stack([torch.zeros_like(is_void), is_void])
        scores = score_pairs(self._model, embeddings, torch.cat([self._links, drawn], dim=1))
        scores, smoothing = scores.view(2, -1), self._settings.label_smoothing / 2
        targets = torch.full_like(scores, smoothing)
        targets[0].fill_(1 - smoothing)
        summed = binary_cross_entropy_with_logits(
            scores, targets, weight=(~is_void).float(), reduction="sum"
        )
        return summed / (2 * self._count), scores.detach().masked_fill(is_void, torch.nan)


class LinkTrainer(Trainer):
    """Each rank holds the whole graph, and scores its share of the links."""

    task: LinkTask
    _step_type = _LinkStep

    def __init__(self, model: nn.Module, task: LinkTask, config: TrainingConfig) -> None:
        if task.links["train"].size(1) < ranks.count():
            raise InputError(f"there are fewer training links than the {ranks.count()} ranks")
        super().__init__(model, task, config)

    def _training_scores(self, passes: list[Pass]) -> dict[str, float]:
        ((loss, outputs, _),) = passes
        if ranks.count() > 1:
            loss, outputs = total(loss), concatenate(outputs.T.contiguous()).T
        links, drawn = outputs
        return metrics.read_link_scores("train", links, drawn[~drawn.isnan()], loss)

    def _evaluate(self, part: str) -> dict[str, float]:
        return evaluate_links(self.model, self.task, part, self.settings)
