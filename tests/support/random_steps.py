"""A seeded generator of models on batches of graphs, made of the parts that users write."""

import math
import random

import torch
import torch.nn.functional as F
from support.replays import WIDTH as W
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import (
    add_self_loops,
    degree,
    remove_self_loops,
    scatter,
    softmax,
    to_dense_batch,
)


class Part(nn.Module):
    """`function(x, batch, *modules)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.modules_ = function, nn.ModuleList(modules)

    def forward(self, x, batch):
        return self.function(x, batch, *self.modules_)


def plain(function, *makers):
    return lambda: Part(lambda x, b, *m: function(x, *m), *(make() for make in makers))


def on_batch(function, *makers):
    return lambda: Part(function, *(make() for make in makers))


def module(make, *fields):
    return on_batch(lambda x, b, m: m(x, *(b[field] for field in fields)), make)


def linear():
    return nn.Linear(W, W)


def _edge_mlp(x, b, first, second):
    src, dst = b.edge_index
    offset = x[dst] - x[src] + b.edge_attr
    direction = offset / offset.norm(dim=1, keepdim=True)  # NaN for a padded edge
    return scatter(second(first(direction).tanh()) * x[src], dst, dim_size=len(x), reduce="mean")


def _indexed_attention(x, b, project):
    src, dst = b.edge_index
    weight = softmax((project(x)[dst] * x[src]).sum(1), dst, num_nodes=x.size(0))
    return x.new_zeros(x.shape).index_add_(0, dst, weight[:, None] * x.index_select(0, src))


def _with_loops(x, b):
    edge_index, _ = add_self_loops(remove_self_loops(b.edge_index)[0], num_nodes=len(x))
    share = degree(edge_index[1], len(x), x.dtype).reciprocal()
    return scatter(x[edge_index[0]], edge_index[1], dim_size=len(x)) * share[:, None]


def _edit_in_place(x, b):
    x = x.clone()
    x[: b.num_graphs] *= 2
    x[:, 1] = 0.5
    x[b.is_known] = 0.25
    x[b.ptr[:-1]] += 1
    return x


def _put_by_mask(x, b):
    out = torch.zeros_like(x)
    out[b.is_known] = x[b.is_known].softmax(0)
    return out + x


def _dense_batch(x, b):
    dense, is_real = to_dense_batch(x, b.batch)
    scores = (dense @ dense.mT).masked_fill(~is_real[:, None], -math.inf)
    return (scores.softmax(-1) @ dense).sum(1)[b.batch] + x.roll(1, 0)


def _split_and_join(x, b):
    first, second = x.split([b.num_graphs, len(x) - b.num_graphs])
    return torch.cat([second.sin(), first.cos()])


LAYERS = {
    "linear": plain(lambda x, m: m(x).tanh(), linear),
    "nan in the padding": plain(lambda x, m: m(x.square().add(1).log() / x.norm(dim=0)), linear),
    "batch norm": module(lambda: nn.BatchNorm1d(W)),
    "plain batch norm": module(lambda: nn.BatchNorm1d(W, affine=False, track_running_stats=False)),
    "frozen batch norm": plain(lambda x, m: m.eval()(x), lambda: nn.BatchNorm1d(W)),
    "layer norm": module(lambda: nn.LayerNorm(W)),
    "rms norm": module(lambda: nn.RMSNorm(W, eps=1e-6)),
    "group norm": module(lambda: nn.GroupNorm(2, W)),
    "graph norm": module(lambda: pyg.GraphNorm(W), "batch"),
    "instance norm": module(lambda: pyg.InstanceNorm(W, affine=True), "batch"),
    "tracked instance norm": module(lambda: pyg.InstanceNorm(W, track_running_stats=True), "batch"),
    "graph layer norm": module(lambda: pyg.LayerNorm(W), "batch"),
    "whole layer norm": module(lambda: pyg.LayerNorm(W)),
    "pair norm": module(pyg.PairNorm, "batch"),
    "size norm": module(pyg.GraphSizeNorm, "batch"),
    "prelu": module(lambda: nn.PReLU(W)),
    "gru": plain(lambda x, m: m(x, x.sin()), lambda: nn.GRUCell(W, W)),
    "glu": plain(lambda x: F.glu(torch.cat([x, x.cos()], 1))),
    "embedding": on_batch(lambda x, b, m: x + m(b.kind), lambda: nn.Embedding(W, W)),
    "gcn": module(lambda: pyg.GCNConv(W, W), "edge_index"),
    "sage": module(lambda: pyg.SAGEConv(W, W), "edge_index"),
    "sage max": module(lambda: pyg.SAGEConv(W, W, aggr="max"), "edge_index"),
    "gat": module(lambda: pyg.GATConv(W, W // 2, 2), "edge_index"),
    "gatv2": module(lambda: pyg.GATv2Conv(W, W // 2, 2, edge_dim=W), "edge_index", "edge_attr"),
    "transformer": module(lambda: pyg.TransformerConv(W, W // 2, 2), "edge_index"),
    "gine": module(lambda: pyg.GINEConv(linear(), train_eps=True), "edge_index", "edge_attr"),
    "gen": module(lambda: pyg.GENConv(W, W, learn_t=True), "edge_index"),
    "edge conv": module(lambda: pyg.EdgeConv(pyg.MLP([2 * W, W, W])), "edge_index"),
    "edge mlp": on_batch(_edge_mlp, linear, linear),
    "indexed attention": on_batch(_indexed_attention, linear),
    "with loops": on_batch(_with_loops),
    "virtual node": on_batch(lambda x, b: x + pyg.global_mean_pool(x, b.batch)[b.batch]),
    "by ptr": on_batch(lambda x, b: x + x[b.ptr[1:] - 1].repeat_interleave(b.ptr.diff(), 0)),
    "pooled by ptr": on_batch(lambda x, b: x + pyg.MeanAggregation()(x, ptr=b.ptr)[b.batch]),
    "dense batch": on_batch(_dense_batch),
    "counts": on_batch(lambda x, b: x / b.batch.bincount()[b.batch, None]),
    "standardised": plain(lambda x: (x - x.mean(0)) / x.std(0) + x.var() + x.amax(0) - x.min()),
    "by length": plain(lambda x: x * math.sqrt(len(x)) / (len(x) - 1) + 1 / float(len(x))),
    "by position": plain(
        lambda x: x + torch.arange(len(x), device=x.device).to(x)[:, None] / len(x)
    ),
    "dense attention": plain(lambda x, m: (m(x) @ x.T).softmax(-1) @ x, linear),
    "gram": plain(lambda x: x @ (x.T @ x) / x.numel()),
    "running sum": plain(lambda x: x.cumsum(0).tanh() + x.flip(0) + x[-1]),
    "sorted": plain(lambda x: x.sort(0).values + x.topk(2, 0).values.sum(0)),
    "shifted": plain(lambda x: F.pad(x[1:], (0, 0, 1, 0)) + F.pad(x[::2], (0, 0, 0, len(x) // 2))),
    "transposed": plain(lambda x: x.T.reshape(-1).view(len(x), W)),
    "stacked": plain(lambda x, m: m(torch.stack([x, x.sin()])).mean(0), linear),
    "in place": on_batch(_edit_in_place),
    "by mask": on_batch(_put_by_mask),
    "split": on_batch(_split_and_join),
}


def _contrastive(x, b):
    pooled = F.normalize(pyg.global_add_pool(x, b.batch))
    return F.cross_entropy(pooled @ pooled.sin().T, torch.arange(len(pooled), device=x.device))


def _links(x, b):
    src, dst = b.edge_index
    scores = torch.cat([(x[src] * x[dst]).sum(1), (x * x.flip(0)).sum(1)])
    labels = torch.cat([x.new_ones(len(src)), x.new_zeros(len(x))])
    return F.binary_cross_entropy_with_logits(scores, labels)


LOSSES = {
    "mean pool": lambda x, b: F.cross_entropy(pyg.global_mean_pool(x, b.batch), b.y),
    "max pool": lambda x, b: F.cross_entropy(
        pyg.global_max_pool(x, b.batch), b.y, label_smoothing=0.1
    ),
    "sized pool": lambda x, b: F.nll_loss(
        pyg.global_add_pool(x, b.batch, len(b)).log_softmax(1), b.y
    ),
    "weighted": lambda x, b: F.cross_entropy(x, b.kind, x.new_tensor([1, 2, 3, 4]), ignore_index=2),
    "masked": lambda x, b: F.cross_entropy(x[b.is_known], b.kind[b.is_known]),
    "seeds": lambda x, b: F.cross_entropy(x[: b.batch_size], b.kind[: b.batch_size]),
    "squared": lambda x, b: F.mse_loss(x, b.x),
    "absolute": lambda x, b: F.l1_loss(x, b.x, reduction="sum") / len(x),
    "huber": lambda x, b: F.huber_loss(x, b.x) + F.smooth_l1_loss(x, b.x, reduction="none").mean(),
    "binary": lambda x, b: F.binary_cross_entropy(x.sigmoid(), b.x.sigmoid()),
    "divergence": lambda x, b: F.kl_div(x.log_softmax(1), b.x.softmax(1), reduction="batchmean"),
    "logsumexp": lambda x, b: x.logsumexp(0).mean() + x.tanh().add(1).prod(0).sum() * 0,
    "contrastive": _contrastive,
    "links": _links,
}


class Model(nn.Module):
    def __init__(self, layers, loss):
        super().__init__()
        self.first, self.loss = linear(), loss
        self.layers = nn.ModuleList(LAYERS[name]() for name in layers)

    def forward(self, batch):
        x = self.first(batch.x)
        for layer in self.layers:
            x = x + layer(x, batch).tanh()
        return LOSSES[self.loss](x, batch), x


def random_model(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    return Model(choose.sample(sorted(LAYERS), choose.randint(2, 4)), choose.choice(sorted(LOSSES)))
