"""What ``gnn-train`` and ``gnn-profile`` do.

An ``experiment`` is one ``run`` for each split and seed, and a ``search`` tries many. In a run,
``loop`` drives a trainer and writes to the run's folder.
"""
