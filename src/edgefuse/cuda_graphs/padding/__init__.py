"""Runs a step on tensors that are padded to a capacity, with the result that it has without.

The step is traced once with symbolic sizes, and a rule for each operation keeps the padding out of
the real entries. Nothing here needs a GPU.
"""
