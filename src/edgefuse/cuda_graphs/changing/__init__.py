"""Replays of a step whose arguments change in size.

``padded_step`` finds a ``trace`` that holds for a batch, and ``capacities`` a recording of it that
is large enough. The package ``padding`` computes what is recorded.
"""
