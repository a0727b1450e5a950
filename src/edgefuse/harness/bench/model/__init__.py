"""``gnn-benchmark --model``: whole training steps, with and without edgefuse."""
