"""The adjacency matrix as small dense tiles, for tensor cores.

A window is `height` consecutive destinations. The sources that any of them has an edge from are
its columns. They are packed in ascending order, `width` to a tile, and the last tile is padded.

A source has as many columns in a window as it has edges to any one row there, and the k-th copy of
an edge lies in the k-th of them. So one bit for each place is exact for duplicate edges too.
Hidden edges are left out. Building waits for the GPU, because the sizes depend on the data.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

_BITMAP_DTYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32, 64: torch.int64}


T = TypeVar("T")


class Graph(Protocol):
    """What this module needs of an `edgefuse.Graph`, whose `optimize` builds tiles."""

    num_src: int
    num_dst: int
    device: torch.device

    def derived(self, key: Hashable, build: Callable[[], T]) -> T: ...
    def hidden_edges(self) -> Tensor | None: ...
    def _edge_list(self) -> tuple[Tensor, int, int]: ...


class Tiles(NamedTuple):
    offsets: Tensor
    """int32 [windows + 1]. Window w has the tiles from `offsets[w]` up to `offsets[w + 1]`."""
    columns: Tensor
    """int32 [tiles, width]: the source of each column, or -1 for padding."""
    bitmaps: Tensor
    """[tiles, height] integers of `width` bits. Bit c of `[t, r]` is set where row r of the tile's
    window has an edge from `columns[t, c]`."""


class TileEdges(NamedTuple):
    """Which edge each set bit stands for, for kernels that read or write a value for each edge."""

    offsets: Tensor
    """int32 [tiles + 1]. Tile t has the entries from `offsets[t]` up to `offsets[t + 1]`."""
    ids: Tensor
    """int32: the position of the entry's edge in the caller's order."""
    places: Tensor
    """int32: `row * width + column` within the tile, ascending in each tile."""


def tiles_of(graph: Graph, height: int = 16, width: int = 8) -> Tiles:
    """The graph's tiles, built on its device at first use. `width` is 8, 16, 32 or 64."""

    def build() -> Tiles:
        placed, _ = _place_graph(graph, height, width)
        bitmaps = placed.bitmaps(height, placed.row, placed.column).to(_BITMAP_DTYPES[width])
        return Tiles(placed.offsets, placed.columns(width), bitmaps)

    return graph.derived((Tiles, height, width), build)


def tile_edges_of(graph: Graph, height: int = 16, width: int = 8) -> TileEdges:
    """The edges of `tiles_of(graph, height, width)`, tile by tile."""

    def build() -> TileEdges:
        placed, edge = _place_graph(graph, height, width)
        area = height * width
        places, order = (placed.tile * area + placed.row * width + placed.column).sort()
        starts = torch.arange(placed.num_tiles + 1, device=graph.device) * area
        offsets = torch.searchsorted(places, starts, out_int32=True)
        return TileEdges(offsets, edge[order].int(), (places % area).int())

    return graph.derived((TileEdges, height, width), build)


def edges_per_column(graph: Graph, height: int = 16) -> float:
    """How many edges a loaded source row serves on average, in windows of this height."""

    def measure() -> float:
        keys, _ = _sorted_keys(graph, height)
        return keys.numel() / max(torch.unique_consecutive(keys // height).numel(), 1)

    return graph.derived((edges_per_column, height), measure)


def cut_windows(offsets: Tensor, most_tiles: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """How many pieces of at most `most_tiles` each window needs, and each piece's window and place
    in it. An empty window has one piece too, which writes its zeros."""
    counts = ((offsets.diff() + most_tiles - 1) // most_tiles).clamp(min=1)
    window = torch.repeat_interleave(counts)
    place = torch.arange(len(window), device=window.device) - (counts.cumsum(0) - counts)[window]
    return counts, window, place


class Placement(NamedTuple):
    """The tiles of each window, and then an int64 for each edge."""

    offsets: Tensor
    num_tiles: int
    source: Tensor
    tile: Tensor
    row: Tensor
    column: Tensor

    def columns(self, width: int) -> Tensor:
        columns = self.offsets.new_full((self.num_tiles, width), -1)
        columns[self.tile, self.column] = self.source.int()
        return columns

    def bitmaps(self, num_words: int, word: Tensor, bit: Tensor) -> Tensor:
        """int64 [tiles, num_words]. No two edges share a place, so adding their bits sets them."""
        bitmaps = self.tile.new_zeros(self.num_tiles * num_words)
        return bitmaps.index_add_(0, self.tile * num_words + word, 1 << bit).view(-1, num_words)


def place_edges(keys: Tensor, num_rows: int, stride: int, height: int, width: int) -> Placement:
    """`keys` are sorted, and are (window * stride + source) * height + row."""
    copy = torch.arange(keys.numel(), device=keys.device) - torch.searchsorted(keys, keys)

    # A pair is a window and one of its sources.
    pairs, pair = torch.unique_consecutive(keys // height, return_inverse=True)
    copies = torch.zeros_like(pairs).scatter_reduce_(0, pair, copy + 1, "amax")
    pair_starts = pad(copies.cumsum(0), (1, 0))
    windows = torch.arange(-(-num_rows // height) + 1, device=keys.device)
    window_starts = pair_starts[torch.searchsorted(pairs, windows * stride)]

    offsets = pad(((window_starts.diff() + width - 1) // width).cumsum(0), (1, 0))
    padding_before = offsets * width - window_starts
    position = (pair_starts[:-1] + padding_before[pairs // stride])[pair] + copy
    return Placement(
        offsets.int(),
        int(offsets[-1]),
        source=(pairs % stride)[pair],
        tile=position // width,
        row=keys % height,
        column=position % width,
    )


def _place_graph(graph: Graph, height: int, width: int) -> tuple[Placement, Tensor]:
    """Its visible edges, and their ids."""
    if height < 1 or width not in _BITMAP_DTYPES:
        raise ValueError(f"a tile has rows, and 8, 16, 32 or 64 columns, not {height} x {width}")
    keys, edge = _sorted_keys(graph, height)
    return place_edges(keys, graph.num_dst, max(graph.num_src, 1), height, width), edge


def _sorted_keys(graph: Graph, height: int) -> tuple[Tensor, Tensor]:
    """A key that orders the visible edges by window, source and row, and their ids."""
    # Not `graph.endpoints()`, which would keep 16 bytes an edge for each direction.
    ids, destination_row, num_loops = graph._edge_list()
    loops = torch.arange(num_loops, device=graph.device)
    source, destination = (
        torch.cat([ids[row].long(), loops]) for row in (1 - destination_row, destination_row)
    )
    keys = (destination // height * graph.num_src + source) * height + destination % height
    keys, edge = keys.sort(stable=True)
    hidden = graph.hidden_edges()
    if hidden is None:
        return keys, edge
    visible = ~hidden[edge]
    return keys[visible], edge[visible]
