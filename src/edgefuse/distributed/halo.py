"""The halo exchange: an all-to-all of rows going forward, and of their gradients going back."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.context import with_memory
from edgefuse.distributed.part import Part, PartitionError
from edgefuse.graph import Graph
from edgefuse.graph.capture import current_capture
from edgefuse.ops import aggregate


class Route(NamedTuple):
    """How many rows go to each rank of a group, and how many come from each."""

    sent: list[int]
    received: list[int]
    group: dist.ProcessGroup | None

    def reversed(self) -> "Route":
        return Route(self.received, self.sent, self.group)


class Transfer:
    """An asynchronous all-to-all. On NCCL, `wait` blocks the stream and not the host."""

    def __init__(self, route: Route, sent: Tensor) -> None:
        if current_capture(sent.device) is not None:
            raise NotImplementedError("a step on a partitioned graph cannot be captured")
        self.rows = sent.new_empty((sum(route.received), *sent.shape[1:]))
        self._work = dist.all_to_all_single(
            self.rows, sent.contiguous(), route.received, route.sent, route.group, async_op=True
        )

    def wait(self) -> Tensor:
        self._work.wait()
        return self.rows


class Exchange:
    """A differentiable transfer, which starts when it is built.

    Autograd goes back through a program in reverse order. So the gradients' transfer starts at
    `finish` and ends here, and whatever was computed between the two overlaps it as well.
    """

    def __init__(self, route: Route, sent: Tensor) -> None:
        self._state = _State(route)
        self._unfinished = _Start.apply(sent, self._state)

    def finish(self) -> Tensor:
        return _Finish.apply(self._unfinished, self._state)


class _State:
    """What the two ends of an exchange share: the transfer that is under way in either pass."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.under_way: list[Transfer] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, state: _State) -> Tensor:
        ctx.state = state
        state.under_way.append(Transfer(state.route, sent.detach()))
        # Only the link to `_Finish`: it has the shape of the rows, and no memory.
        return sent.new_empty(()).expand(state.under_way[-1].rows.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = with_memory(grad)
        if torch.is_grad_enabled():
            return Exchange(ctx.state.route.reversed(), grad).finish(), None
        return ctx.state.under_way.pop().wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, state: _State) -> Tensor:
        ctx.state = state
        return state.under_way.pop().wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = with_memory(grad)
        if not torch.is_grad_enabled():
            ctx.state.under_way.append(Transfer(ctx.state.route.reversed(), grad))
        return grad, None


class Halo:
    """Building one is collective: each rank tells the others which of their rows it needs."""

    def __init__(self, part: Part, device: torch.device, group: dist.ProcessGroup | None) -> None:
        ones = [1] * dist.get_world_size(group)
        each = Route(ones, ones, group)
        offers = torch.tensor([[count, part.checksum] for count in part.halo_counts], device=device)
        counts, checksums = Transfer(each, offers).wait().t().tolist()
        if len(set(checksums)) > 1:
            other = next(rank for rank, found in enumerate(checksums) if found != checksums[0])
            raise PartitionError(
                f"ranks 0 and {other} hold parts of different graphs, or of different cuts of one"
            )
        self.route = Route(counts, part.halo_counts, group)
        wanted = Transfer(self.route.reversed(), part.halo.to(device)).wait()
        rows = torch.searchsorted(part.nodes.to(device), wanted)
        # One edge from a node to each place where it is sent. The fused sum over these gathers the
        # rows, and over their reverse adds up the gradients that return, in a fixed order.
        picks = torch.stack([rows, torch.arange(len(rows), device=device)])
        self._picks = Graph.from_edge_index(picks, (len(part.nodes), len(rows)))

    def fetch(self, x: Tensor) -> Exchange:
        """Starts to bring the halo's rows, given each rank's own."""
        return Exchange(self.route, self.pick(x))

    def append_to(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.fetch(x).finish()])

    def pick(self, x: Tensor) -> Tensor:
        """The own rows that other ranks need, in the order in which they are sent."""
        return aggregate(self._picks, x, backend="auto")

    def add_up(self, returned: Tensor) -> Tensor:
        """The gradient of `pick`."""
        return aggregate(self._picks.reversed(), returned, backend="auto")
