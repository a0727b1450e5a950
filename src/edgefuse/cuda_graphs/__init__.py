"""Replays a whole training step as one CUDA graph.

``step`` decides each call. Arguments that keep their sizes get a plain ``recording``, and any
others go to ``changing``. Both are guarded by ``state``.
"""

from edgefuse.cuda_graphs.errors import CaptureError
from edgefuse.cuda_graphs.step import capture

__all__ = ["CaptureError", "capture"]
