"""A link predictor's answers: the scores of given pairs, or the best new links of each node."""

from contextlib import suppress
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from edgefuse.data.files.reader import read_graph
from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.encoding import Encoding
from edgefuse.harness.data.link_task import nodes_with_keys
from edgefuse.harness.data.node_keys import id_array, node_keys
from edgefuse.harness.trainers.links import has_own_decoder, score_many

_SCORES_AT_ONCE = 2**24


def read_pairs(path: Path, data: Data, settings: DatasetSettings, encoding: Encoding) -> Tensor:
    """An edge list, as [2, P] nodes of ``data`` in the file's order."""

    def read(columns: list[str] | None) -> Data:
        return read_graph(
            path,
            relabel=True,
            edge_columns=columns,
            weight_column=False,
            encoding=settings.encoding,
        )

    listed, names = None, encoding.columns("source") + encoding.columns("target")
    if len(names) == 2 and not any(name.isdecimal() for name in names):
        with suppress(InputError):  # the columns need not be named as in training
            listed = read(names)
    try:
        listed = read(None) if listed is None else listed
    except InputError as error:
        if "; set " not in str(error):
            raise
        cause = str(error).partition("; set ")[0]  # there is no place for the reader's options
        raise InputError(f"{cause}; give it a header with source and target") from error
    nodes = nodes_with_keys(data, node_keys(listed))
    if (unknown := int((nodes < 0).sum())) > 0:
        name = id_array(listed)[int(nodes.argmin())]
        raise InputError(f"{path}: {unknown:,} of its nodes are not in the graph, such as '{name}'")
    return nodes[listed.edge_index]


def pair_table(model: nn.Module, embeddings: Tensor, data: Data, pairs: Tensor) -> pd.DataFrame:
    return _table(data, pairs, score_many(model, embeddings, pairs.to(embeddings.device)))


@torch.no_grad()
def best_links(model: nn.Module, embeddings: Tensor, data: Data, count: int) -> pd.DataFrame:
    """Up to ``count`` for each node, among those that no edge joins it to in either direction."""
    size, device = len(embeddings), embeddings.device
    ends = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
    sources, targets = ends[:, ends[0].argsort()].contiguous()
    nodes, tables = torch.arange(size, device=device), []
    for rows in nodes.split(max(_SCORES_AT_ONCE // size, 1)):
        if has_own_decoder(model):
            pairs = torch.cartesian_prod(rows, nodes).T.contiguous()
            scores = score_many(model, embeddings, pairs).view(len(rows), size)
        else:
            scores = embeddings[rows] @ embeddings.T
        first = int(rows[0])
        own = slice(*torch.searchsorted(sources, torch.tensor([first, first + len(rows)])).tolist())
        scores[sources[own] - first, targets[own]] = -torch.inf
        scores[rows - first, rows] = -torch.inf
        best, partners = scores.topk(min(count, size))
        row, place = (best > -torch.inf).nonzero().T
        table = _table(data, torch.stack([rows[row], partners[row, place]]), best[row, place])
        tables.append(table.assign(rank=place.cpu().numpy() + 1))
    return pd.concat(tables, ignore_index=True)


def _table(data: Data, pairs: Tensor, logits: Tensor) -> pd.DataFrame:
    source, target = id_array(data)[pairs.cpu().numpy()]
    # In fp32, the best scores would all round to 1.
    score = logits.cpu().double().sigmoid().numpy()
    return pd.DataFrame({"source": source, "target": target, "score": score})
