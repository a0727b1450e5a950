"""The index of one edge type that the kernels draw from: `Relation` in csrc/sampling/calls.h."""

import torch
from torch import Tensor


class Adjacency:
    """Checked edges as CSR by destination, each row in order of time. A position is a slot."""

    def __init__(
        self, edge_index: Tensor, num_dst: int, times: Tensor | None, weights: Tensor | None
    ) -> None:
        sources, destinations = edge_index.int()
        if times is None:
            destinations, order = destinations.sort(stable=True)
        else:
            by_time = times.argsort(stable=True)
            destinations, order = destinations[by_time].sort(stable=True)
            order = by_time[order]
        nodes = torch.arange(num_dst + 1, dtype=torch.int32, device=order.device)
        self.offsets = torch.searchsorted(destinations, nodes, out_int32=True)
        self.entries = torch.stack([sources[order], order.int()], dim=1)
        """Each slot's source and edge id, side by side so that one read gets both."""
        self.num_edges = len(order)
        self.highest_degree = int(self.offsets.diff().max()) if num_dst else 0
        self.times = None if times is None else times[order]
        self.masses = None if weights is None else self._masses(weights[order], destinations.long())

    def arrays(self) -> list[Tensor]:
        """As the kernels take them."""
        absent = self.offsets[:0]
        optional = (absent if array is None else array for array in (self.times, self.masses))
        return [self.offsets, self.entries, *optional]

    def endpoints(self) -> Tensor:
        """The int64 source and destination of each slot."""
        destinations = torch.repeat_interleave(
            self.offsets.diff().long(), output_size=self.num_edges
        )
        return torch.stack([self.entries[:, 0].long(), destinations])

    def _masses(self, weights: Tensor, rows: Tensor) -> Tensor:
        """Running sums of integer weights, whose differences are exact even where they wrap.

        Each row is scaled to sum to at most 2**62. A weight of zero becomes 1, so that such an
        edge is drawn when no other is left, and otherwise practically never.
        """
        degrees = self.offsets.diff()
        highest = weights.new_zeros(len(degrees)).scatter_reduce_(0, rows, weights, "amax")
        shares = weights / highest.masked_fill_(highest == 0, 1)[rows] / degrees[rows]
        masses = (shares * 2.0**62).long().clamp_(min=1)
        return torch.cat([masses.new_zeros(1), masses.cumsum(0)])
