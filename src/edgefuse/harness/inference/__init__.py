"""What ``gnn-validate`` and ``gnn-predict`` do with a ``checkpoint``."""
