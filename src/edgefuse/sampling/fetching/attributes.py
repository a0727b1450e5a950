"""Fetches a sample's rows from a graph's attributes, wherever those are kept."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.sampling.batch import SampledBatch, SampledHeteroBatch
from edgefuse.sampling.drawing.sample import Sample
from edgefuse.sampling.drawing.sampler import Sampler
from edgefuse.sampling.fetching.gather import take_on_device
from edgefuse.sampling.fetching.host_rows import HostRows, take_on_host
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import AnyData, Fields, Key, NodeType, all_stores, ends_of, name_of
from edgefuse.sampling.streams import deliver

_NEVER_COPIED = ("num_nodes", "num_edges", "edge_index")


class Attribute(NamedTuple):
    key: Key
    name: str
    values: Any
    ids_name: str | None
    """"n_id" if it has a row for each node, "e_id" for each edge."""
    dim: int = 0


class Gathered(NamedTuple):
    """A batch in the making. A field of None keeps `data`'s attribute of that name out."""

    fields: Fields
    ids: dict[tuple[Key, str], Tensor | None]


class Attributes:
    """Serves one pass, and reads `data` anew for each batch. PyG says what is by node or edge."""

    def __init__(self, data: AnyData, sampler: Sampler, device: torch.device, pin: bool) -> None:
        self._data, self._sampler, self.device = data, sampler, device
        stores = all_stores(data)
        self._matrices = {
            key: topology.matrix_of(stores.get(key, {}))
            for key, topology in sampler.topologies.items()
        }
        self.has_matrices = any(matrix is not None for matrix in self._matrices.values())
        self.readers: dict[tuple[Key, str, str | None], HostRows] = {
            (each.key, each.name, each.ids_name): HostRows(each.values, device, pin)
            for each in self._attributes({})
            if each.ids_name and each.dim == 0 and HostRows.suits(each.values, device)
        }

    def readers_of_nodes(self) -> dict[NodeType, list[HostRows]]:
        readers: dict[Any, list[HostRows]] = {}
        for (key, _, ids_name), reader in self.readers.items():
            if ids_name == "n_id":
                readers.setdefault(key, []).append(reader)
        return readers

    def begin(self, sample: Sample, of_inputs: Fields, takes_all: bool) -> Gathered:
        """The sample's own fields, and the rows from the host; or with `takes_all`, everything."""
        fields: Fields = {key: {} for key in (*sample.nodes, *sample.edges, *of_inputs)}
        gathered = Gathered(fields, {})
        for key, nodes in sample.nodes.items():
            fields[key] |= {"num_nodes": nodes.ids.numel(), "num_sampled_nodes": nodes.per_hop}
            gathered.ids[key, "n_id"] = nodes.ids
            if nodes.inputs is not None:
                fields[key]["batch"] = nodes.inputs
        for edge_type, edges in sample.edges.items():
            num_src, num_dst = (sample.nodes[end].ids.numel() for end in ends_of(edge_type))
            topology = self._sampler.topologies[edge_type]
            own = topology.fields(edges, num_src, num_dst, self._matrices[edge_type])
            gathered.ids[edge_type, "e_id"] = own.pop("e_id")
            fields[edge_type] |= own | {"num_sampled_edges": edges.per_hop}
        for store, given in of_inputs.items():
            fields[store] |= given
        for each in fields.values():
            for name, value in each.items():
                if isinstance(value, Tensor):
                    each[name] = deliver(value, self.device)
        if takes_all or self.readers:
            self._gather(gathered, takes_all)
        return gathered

    def finish(self, gathered: Gathered, is_whole: bool) -> SampledBatch | SampledHeteroBatch:
        if not is_whole:
            self._gather(gathered, takes_all=True)
        batch = SampledHeteroBatch() if self._sampler.is_hetero else SampledBatch()
        whole = all_stores(batch)[None]
        for key, fields in gathered.fields.items():
            if present := {name: value for name, value in fields.items() if value is not None}:
                # Assigning them one by one would take a tenth of a batch's time on a GPU.
                (whole if key is None else batch[key])._mapping.update(present)
        batch._mark_short_lived()
        return batch

    def _gather(self, gathered: Gathered, takes_all: bool) -> None:
        fields, moved = gathered.fields, {}

        def ids_on(device: torch.device, key: Key, name: str) -> Any:
            if (device, key, name) not in moved:
                ids = gathered.ids[key, name]
                moved[device, key, name] = None if ids is None else deliver(ids, device)
            return moved[device, key, name]

        for key, name, values, ids_name, dim in self._attributes(fields):
            reader = self.readers.get((key, name, ids_name))
            reader = reader if reader is not None and reader.serves(values) else None
            if reader is None and not takes_all:
                continue
            if ids_name is None:
                rows = values.to(self.device) if isinstance(values, Tensor) else values
            elif (ids := gathered.ids[key, ids_name]) is None:
                rows = None
            elif reader is not None:
                rows = reader.take(ids_on(self.device, key, ids_name) if reader.is_direct else ids)
            else:
                rows = self._take(values, dim, ids_on(home_of(values), key, ids_name))
            fields.setdefault(key, {})[name] = rows
        if takes_all:
            for key, name in gathered.ids:
                if name not in fields[key]:  # as in PyG, `data` may have ids of its own
                    fields[key][name] = ids_on(self.device, key, name)

    def _attributes(self, known: Fields) -> Iterator[Attribute]:
        data, sizes, adjacencies = self._data, self._sampler.sizes, self._sampler.adjacencies
        for key, store in all_stores(data).items():
            topology = self._sampler.topologies.get(key)  # type: ignore[arg-type]
            skipped = (*_NEVER_COPIED, *known.get(key, ()), *(topology.keys if topology else ()))
            for name, values in store.items():
                if name in skipped:
                    continue
                if key in sizes and store.is_node_attr(name):
                    ids_name, needed = "n_id", sizes[key]
                elif key in adjacencies and store.is_edge_attr(name):
                    ids_name, needed = "e_id", adjacencies[key].num_edges
                elif name == "x" and key in sizes:
                    raise ValueError(
                        f"{name_of(key)}.x has {len(values)} rows, but there are "
                        f"{store.num_nodes} nodes"
                    )
                else:
                    yield Attribute(key, name, values, None)
                    continue
                dim = data.__cat_dim__(name, values, store)
                attribute = Attribute(key, name, values, ids_name, dim)
                _check_rows(attribute, needed)
                yield attribute

    def _take(self, values: Any, dim: int, ids: Tensor) -> Any:
        if isinstance(values, (list, tuple)):
            return [values[index] for index in ids.tolist()]
        if not isinstance(values, (Tensor, np.ndarray)):  # PyTorch Frame's tables
            return values[ids].to(self.device)
        if isinstance(values, np.ndarray) or values.is_cpu:
            return take_on_host(values, dim, ids, self.device)
        return deliver(take_on_device(values, dim, ids), self.device)


def home_of(values: Any) -> torch.device:
    return values.device if isinstance(values, Tensor) else HOST


def _check_rows(attribute: Attribute, needed: int) -> None:
    key, name, values, ids_name, dim = attribute
    if getattr(values, "layout", torch.strided) not in (torch.strided, torch.sparse_coo):
        raise TypeError(f"{name_of(key)}.{name} is {values.layout}; make it dense or sparse COO")
    found = values.shape[dim] if isinstance(values, (Tensor, np.ndarray)) else len(values)
    if found < needed:
        raise ValueError(
            f"{name_of(key)}.{name} has {found} rows, but the loader was built on {needed} "
            f"{'nodes' if ids_name == 'n_id' else 'edges'}; build a new loader for a new graph"
        )
