"""The models whose training steps `make performance` times, and the data that they train on.

They are plain PyG programs that import nothing of edgefuse, written so that PyG is at its best:
no layer adds self-loops in every call, so each can be compiled whole and captured.
"""
