"""The tiles on which the CUDA kernels sum and attend on a dense graph. See csrc/cuda/tiles.cuh.

They are those of tiles.py, but a window's rows are neighbours in `optimize`'s order, and the bits
lie as the lanes of a warp need them. Building waits for the GPU.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from edgefuse.graph.rows import Rows
from edgefuse.graph.tiles import cut_windows, place_edges

HEIGHT, WIDTH = 64, 32
EDGES_AT_A_TIME = 2**23
"""Placing an edge takes about 100 bytes for a moment."""
_FEWEST_EDGES_A_COLUMN = 6.0
"""For tiles to beat gathers. Padding and the copies for duplicate edges count as columns."""
_WARP_TASKS = 352
"""For each 32 features. At a width of 128, a large GPU then runs them all at once."""
_SHORTEST_TASK, _LONGEST_TASK, _LARGEST_TEAM = 8, 64, 4


class Windows(NamedTuple):
    """`Windows` in csrc/common/arguments.h explains the fields."""

    pieces: Tensor
    window_rows: Tensor
    tile_sources: Tensor
    tile_bitmaps: Tensor
    num_split_pieces: int
    team_shift: int

    def reuse(self, num_edges: int) -> float:
        """The edges a column."""
        return num_edges / max(self.tile_sources.numel(), 1)

    def pay_for(self, num_edges: int) -> bool:
        return self.reuse(num_edges) >= _FEWEST_EDGES_A_COLUMN

    def plan_fields(self) -> dict[str, int]:
        fields = self._asdict() | {"num_pieces": len(self.pieces)}
        return {name: x.data_ptr() if isinstance(x, Tensor) else x for name, x in fields.items()}


def build_windows(rows: Rows, ranks: Tensor | None) -> Windows:
    """Of a graph with rows, in the order of `ranks` or else as given."""
    num_rows, device = rows.plan.num_rows, rows.items.device
    order = torch.arange(num_rows, device=device) if ranks is None else ranks.argsort()
    counts, sources, bitmaps = map(torch.cat, zip(*_tiles(rows, order), strict=True))
    task = min(max(len(sources) // _WARP_TASKS, _SHORTEST_TASK), _LONGEST_TASK)
    team = min(max(len(sources) // (len(counts) * task), 1), _LARGEST_TEAM)
    team_shift = (team - 1).bit_length()
    pieces, num_split = _pieces(counts, task << team_shift)
    window_rows = pad(order.int(), (0, -num_rows % HEIGHT), value=-1)
    return Windows(pieces, window_rows, sources, bitmaps, num_split, team_shift)


def _tiles(rows: Rows, order: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For some windows at a time: how many tiles each has, and their sources and bitmaps."""
    _, offsets, neighbours, _ = rows.arrays
    degrees = offsets.diff()[order]
    edges_before = pad(degrees.cumsum(0), (1, 0))
    shifts = offsets[order] - edges_before[:-1]
    _, sizes = (edges_before[:-1:HEIGHT] // EDGES_AT_A_TIME).unique_consecutive(return_counts=True)
    ends = pad(sizes.cumsum(0) * HEIGHT, (1, 0)).clamp(max=len(order))
    stride = max(rows.plan.num_columns, 1)
    for (first, begin), (last, end) in pairwise(
        torch.stack([ends, edges_before[ends]], 1).tolist()
    ):
        row = torch.repeat_interleave(degrees[first:last].long(), output_size=end - begin)
        source = neighbours[torch.arange(begin, end, device=row.device) + shifts[first:][row]]
        keys = ((row // HEIGHT * stride + source) * HEIGHT + row % HEIGHT).sort().values
        placed = place_edges(keys, last - first, stride, HEIGHT, WIDTH)
        lane, bit = _lanes_and_bits(row.device)[:, placed.row * WIDTH + placed.column]
        yield placed.offsets.diff(), placed.columns(WIDTH), placed.bitmaps(WIDTH, lane, bit)


def _lanes_and_bits(device: torch.device) -> Tensor:
    """Of each place in a tile. For 16 columns, a lane has 16 registers of two halves."""
    place = torch.arange(HEIGHT * WIDTH)
    row, column = place // WIDTH, place % WIDTH
    register = row // 16 * 4 + column // 8 % 2 * 2 + row // 8 % 2
    bit = column // 16 * 32 + column // 4 % 2 * 16 + register
    return torch.stack([row % 8 * 4 + column % 4, bit]).to(device)


def _pieces(tile_counts: Tensor, usual_length: int) -> tuple[Tensor, int]:
    """And how many are of split windows. A hub's are longer, which keeps their merge short."""
    offsets = pad(tile_counts.cumsum(0), (1, 0))
    counts, window, place = cut_windows(offsets, tile_counts.sqrt().long().clamp(min=usual_length))
    is_split = counts[window] > 1
    order = is_split.argsort(descending=True, stable=True)
    window, place = window[order], place[order]
    count, length = counts[window], tile_counts[window].long()
    bounds = [offsets[window] + length * each // count for each in (place, place + 1)]
    first_slot = torch.arange(len(window), device=window.device) - place
    return torch.stack([window, *bounds, first_slot, count], 1).int(), int(is_split.sum())
