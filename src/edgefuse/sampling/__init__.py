"""Mini-batches of sampled neighbourhoods, for graphs that are too large to train on whole.

A ``batch`` is made in three steps: ``inputs`` picks its seeds, ``drawing`` its edges, and
``fetching`` brings its rows. ``epochs`` overlaps them with training. This package needs PyG, but
neither pyg-lib nor torch-sparse.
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
