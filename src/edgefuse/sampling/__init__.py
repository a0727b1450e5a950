"""Mini-batches of sampled neighbourhoods, for graphs that are too large to train on whole.

``order`` picks a batch's inputs, ``nodes`` and ``links`` turn them into seeds, ``sampler`` draws
their edges from each ``adjacency``, ``attributes`` fetches the rows, ``batch`` holds the result,
and ``epochs`` overlaps all that with training. This package needs PyG, but neither pyg-lib nor
torch-sparse.
"""

from edgefuse.sampling.batch import SampledBatch, SampledHeteroBatch
from edgefuse.sampling.link_loader import LinkNeighborLoader
from edgefuse.sampling.loader import NeighborLoader
from edgefuse.sampling.sharing import share_among_ranks

__all__ = [
    "LinkNeighborLoader",
    "NeighborLoader",
    "SampledBatch",
    "SampledHeteroBatch",
    "share_among_ranks",
]
