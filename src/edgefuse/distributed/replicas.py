"""Makes the ranks' copies of a model act as one model on the whole graph."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from edgefuse.context import with_memory
from edgefuse.distributed.halo import Exchange, Route, Transfer

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# PyG's norms with statistics over the nodes. By name, because this package does not need PyG.
_GRAPH_NORMS = {
    "GraphNorm",
    "GraphSizeNorm",
    "InstanceNorm",
    "LayerNorm",
    "MeanSubtractionNorm",
    "PairNorm",
}


def sum_gradients(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Gives every rank the sum of all ranks' gradients. Call it once between backward and step.

    A parameter keeps `grad=None` only if it has no gradient on any rank, as in one process.
    """
    parameters = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    if not parameters:
        return
    # Every rank sends the same layout: all the gradients, then a flag for each that it has.
    shares = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flags = torch.tensor([p.grad is not None for p in parameters], device="cpu")
    flags = flags.to(shares[0].device, non_blocking=True)
    totals = torch.cat([*(share.flatten() for share in shares), flags])
    dist.all_reduce(totals, group=group)
    *sums, counts = totals.split([*(share.numel() for share in shares), len(flags)])
    lacks_any = any(p.grad is None for p in parameters)  # only then wait for the device
    has_grad = counts.bool().tolist() if lacks_any else [True] * len(parameters)
    for parameter, share, summed, keep in zip(parameters, shares, sums, has_grad, strict=True):
        if keep:
            parameter.grad = share.copy_(summed.view(share.shape))


def sync_batch_norm(model: ModuleT, group: dist.ProcessGroup | None = None) -> ModuleT:
    """Makes each `BatchNorm1d` and graph norm of PyG use all ranks' rows, and returns `model`.

    The `state_dict` stays as it was. Unlike `nn.SyncBatchNorm`, this also runs on the CPU.
    """
    for module in model.modules():
        if type(module) is nn.BatchNorm1d:
            module.__class__ = _GlobalBatchNorm
            vars(module)["_group"] = group
        elif _is_graph_norm(module) and "_all_rows" not in vars(module):
            hooks = vars(module)["_all_rows"] = _AllRows(group)
            module.register_forward_pre_hook(hooks.gather, with_kwargs=True)
            module.register_forward_hook(hooks.keep_own, prepend=True)
    return model


def total(share: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum over all ranks, on each of them. Differentiable."""
    return _Total.apply(share, group)


def concatenate(rows: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """All ranks' rows, rank after rank, on each of them. Their numbers may differ."""
    route = _route_to_all(rows, group)
    return Transfer(route, torch.cat([rows.detach()] * len(route.sent))).wait()


def _route_to_all(rows: Tensor, group: dist.ProcessGroup | None) -> Route:
    size = dist.get_world_size(group)
    count = torch.full((size,), len(rows), device=rows.device)
    counts = Transfer(Route([1] * size, [1] * size, group), count).wait().tolist()
    return Route([len(rows)] * size, counts, group)


def _is_graph_norm(module: nn.Module) -> bool:
    return getattr(module, "mode", None) != "node" and any(
        base.__name__ in _GRAPH_NORMS and base.__module__.startswith("torch_geometric.")
        for base in type(module).__mro__
    )


class _AllRows:
    """Hooks that run a module on all ranks' rows, and keep this rank's of the result."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group, self._own = group, slice(None)

    def gather(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        route = _route_to_all(args[0] if args else kwargs["x"], self._group)
        start = sum(route.received[: dist.get_rank(self._group)])
        self._own = slice(start, start + route.sent[0])

        def of_all_ranks(rows: Tensor) -> Tensor:
            return Exchange(route, torch.cat([rows] * len(route.sent))).finish()

        return tree_map_only(Tensor, of_all_ranks, (args, kwargs))

    def keep_own(self, _: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return output[self._own]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        result = share.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=group)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = with_memory(grad)
        return total(grad, ctx.group), None


class _GlobalBatchNorm(nn.BatchNorm1d):
    _group: dist.ProcessGroup | None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(x)
        self._check_input_dim(x)
        by_channel = x.movedim(1, -1)
        rows = by_channel.flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32))
        sums = total(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]), self._group)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        # A second pass: the mean of the squares would lose a small variance beside a large mean.
        centred = rows - mean
        variance = total(centred.square().sum(0), self._group) / count
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * (count / (count - 1)))
        scale = (variance + self.eps).rsqrt()
        out = centred * (scale if self.weight is None else scale * self.weight)
        if self.bias is not None:
            out = out + self.bias
        return out.to(x.dtype).view(by_channel.shape).movedim(-1, 1)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        steps = self.num_batches_tracked.add_(1)
        rate = 1 / float(steps) if self.momentum is None else self.momentum
        for running, now in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(now.to(running.dtype), rate)
