"""How each kind of task takes a step and is scored.

``trainer`` and ``links`` take a ``step`` on the whole graph; ``sampled`` and ``graphs`` go through
``batches``.
"""
