"""Data sets. Each source gives a PyG ``Data``, and ``loading`` makes a ``task`` of it."""
