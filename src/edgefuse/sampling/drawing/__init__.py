"""From seed nodes to a ``sample``: the graph's index, and the ``sampler`` that draws from it."""
