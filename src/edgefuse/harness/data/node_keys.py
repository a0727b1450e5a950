"""A node's identity across files, in which its number may differ."""

import hashlib
import re

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def node_ids(data: Data) -> Tensor | list[str]:
    """As the user's files spell them."""
    return data.node_ids if "node_ids" in data else torch.arange(data.num_nodes)


def id_array(data: Data) -> np.ndarray:
    ids = node_ids(data)
    return ids.numpy() if isinstance(ids, Tensor) else np.array(ids, object)


def node_keys(data: Data) -> Tensor:
    """An int64 for each node: its id if that is an integer, and otherwise a hash of the name."""
    ids = node_ids(data)
    return ids if isinstance(ids, Tensor) else torch.tensor([_key(str(name)) for name in ids])


def _key(name: str) -> int:
    # One new name among integers makes all of a file's ids text. They are still the same nodes.
    if _INTEGER.fullmatch(name) and -(2**63) <= int(name) < 2**63:
        return int(name)
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
