"""Draws the ends of negative links, on the host."""

import torch
from torch import Tensor

from edgefuse.sampling.checks import weights_for_each
from edgefuse.sampling.kernels import HOST


class NegativeNodes:
    """Those of one type, uniformly or by weight. With times, only the nodes that exist by then."""

    def __init__(self, end: str, count: int, weights: Tensor | None, times: Tensor | None) -> None:
        self._end, self._count = end, count
        self._times = self._order = self._masses = None
        if times is not None:
            self._times, self._order = times.sort(stable=True)
        if weights is not None:
            name = f"neg_sampling.{end}_weight"
            weights = weights_for_each(name, weights, count, "nodes").to(HOST)
            weights = weights if self._order is None else weights[self._order]
            self._masses = torch.cat([weights.new_zeros(1), weights.cumsum(0)])

    def check(self, times: Tensor | None) -> None:
        """That there is a node to draw at each of the links' times."""
        if self._times is not None and times is not None:
            is_empty = self._mass_by(times) == 0
            if is_empty.any():
                raise ValueError(
                    f"no negative {self._end} node can be drawn for link "
                    f"{int(is_empty.nonzero()[0])}: none exists yet at its edge_label_time"
                )

    def draw(self, count: int, times: Tensor | None, generator: torch.Generator) -> Tensor:
        points = torch.rand(count, dtype=torch.float64, device=HOST, generator=generator)
        points *= self._mass_by(times)
        if self._masses is None:
            picks = points.long()
        else:
            picks = torch.searchsorted(self._masses, points, right=True) - 1
        return picks if self._order is None else self._order[picks]

    def _mass_by(self, times: Tensor | None) -> Tensor:
        """The number, or the weight, of the nodes that exist at these times."""
        if self._times is None or times is None:
            existing = torch.tensor(self._count, device=HOST)
        else:
            existing = torch.searchsorted(self._times, times, right=True)
        return existing if self._masses is None else self._masses[existing]
