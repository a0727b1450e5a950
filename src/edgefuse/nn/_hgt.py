"""The heterogeneous graph transformer, with all its relations in one attention call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg

from edgefuse import ops
from edgefuse.compiler.trace.deferred import computed
from edgefuse.graph import Graph
from edgefuse.nn._base import FusedLayer, plain_parameters
from edgefuse.nn._blocks import (
    Block,
    BlockGraph,
    Outputs,
    are_edge_lists,
    lay_out,
    plan_blocks,
    small_graph,
    why_no_blocks,
)
from edgefuse.nn._pairs import Pairs, for_gathering, graph_of, sum_along
from edgefuse.nn._patches import StockCode, is_unobserved
from edgefuse.nn._relational import HeteroLinear, is_plain

__all__ = ["HGTConv"]

_LINEAR_CODE = StockCode(
    (kind, "forward", kind) for kind in (pyg.HeteroDictLinear, pyg.HeteroLinear)
)


class _Plan(NamedTuple):
    sources: Pairs
    """A row of keys and values for each relation and each source of its edges."""
    nodes: Pairs
    """A row for each node, in tiles of one type."""
    attention: Graph
    """The edges, from the first kind of row to the second."""


def _plan(graphs: Sequence[BlockGraph], ids: Sequence[Tensor]) -> _Plan:
    sources, nodes = graphs[0].pairs(ids[0], by_source=True), graphs[1].pairs(ids[1])
    ends = (sources.row_of_edge(), nodes.row_of_edge()[ids[0][1]])
    return _Plan(sources, nodes, graph_of(*ends, sources.edges.num_dst, nodes.edges.num_dst))


class HGTConv(FusedLayer, pyg.HGTConv):
    # propagate_type: (k: Tensor, q: Tensor, v: Tensor, edge_attr: Tensor)

    _is_attention = True

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: Any) -> dict[str, Tensor]:
        if reason := self._why_dicts(x_dict, edge_index_dict):
            return self._fall_back(reason, x_dict, edge_index_dict)
        if not torch.compiler.is_dynamo_compiling():
            x_dict, edge_index_dict = computed((x_dict, edge_index_dict))
        xs = {name: x_dict[name] for name in self.kqv_lin.lins if name in x_dict}
        places, total = lay_out({name: len(x) for name, x in xs.items()})
        relations = [
            Block(edges, places[key[0]], places[key[-1]], self.edge_types_map[key])
            for key, edges in edge_index_dict.items()
        ]
        nodes = [Block(None, place, place, kind) for kind, place in enumerate(places.values())]
        graphs = [
            BlockGraph(relations, total, total, len(self.edge_types)),
            BlockGraph(nodes, total, total, len(nodes)),
        ]
        try:
            plan = plan_blocks(graphs, _plan)
        except ValueError:
            return self._fall_back("a node id is out of range", x_dict, edge_index_dict)
        if parameters := self._parameters_if_alike(xs):
            return self._all_types_at_once(plan, xs, list(edge_index_dict), parameters)
        return self._type_by_type(plan, x_dict, list(edge_index_dict), list(xs))

    def _parameters_if_alike(self, xs: dict[str, Tensor]) -> Any:
        """Those of `kqv_lin` and then those of `out_lin`, if one product can serve all types."""
        modules, widths = (self.kqv_lin, self.out_lin), {x.shape[1] for x in xs.values()}
        # A wider input is better projected once for a node than once for each relation.
        if len(widths) > 1 or max(widths) > self.out_channels:
            return None
        if not all(type(each) is pyg.HeteroDictLinear and is_unobserved(each) for each in modules):
            return None
        if not all(name in self.out_lin.lins for name in xs):
            return None
        found = plain_parameters(*[each.lins[name] for each in modules for name in xs])
        is_alike = found and all(weight.shape[1] in widths for weight, _ in found[: len(xs)])
        return found if is_alike and all(bias is not None for _, bias in found or ()) else None

    def _all_types_at_once(
        self, plan: _Plan, xs: dict[str, Tensor], relations: list[Any], parameters: Any
    ) -> dict[str, Tensor]:
        """A relation's matrices are folded into its source's projection: two maps make one."""
        (sources, nodes, graph), names, x = plan, list(xs), torch.cat(list(xs.values()))
        weights, biases = zip(*parameters, strict=True)
        count = len(names)
        weight = torch.cat(weights[:count]).unflatten(0, (count, -1)).mT
        maps = torch.cat([weight, torch.cat(biases[:count]).view(count, 1, -1)], dim=1)
        key, query, value = maps.unflatten(2, (3, self.heads, -1)).unbind(2)
        of_source = small_graph(
            [names.index(each[0]) for each in relations],
            [self.edge_types_map[each] for each in relations],
            (count, len(self.edge_types)),
            x.device,
        )
        projections = sum_along(of_source, torch.stack([key, value], dim=2))
        folded = torch.einsum("rikhd,rkhde->rikhe", projections, self._matrices(relations))
        own = nodes.spread(x)
        rows = _affine(sources, sources.spread(for_gathering(x)), folded)
        attended = self._attend(graph, _affine(nodes, own, query), rows)

        outputs, readers = Outputs(), [(n in self.dst_node_types) << k for k, n in enumerate(names)]
        weight, bias = (outputs.cat(each[count:], readers) for each in (weights, biases))
        weight, bias = weight.unflatten(0, (count, -1)), bias.view(count, -1)
        out = nodes.multiply(attended, weight.mT, bias)
        if x.shape[1] == self.out_channels:
            skip = outputs.cat([self.skip[name] for name in names], readers)
            share = nodes.by_tile(skip.sigmoid().unsqueeze(1)).unsqueeze(1)
            out, own = (each.unflatten(0, (len(share), nodes.height)) for each in (out, own))
            out = torch.addcmul(share * out, 1 - share, own).flatten(0, 1)
        parts = outputs.split(nodes.collect(out), [len(each) for each in xs.values()])
        return {n: part for n, part in zip(names, parts, strict=True) if n in self.dst_node_types}

    def _type_by_type(
        self, plan: _Plan, xs: dict[str, Tensor], relations: list[Any], names: list[str]
    ) -> dict[str, Tensor]:
        projected, sources = self.kqv_lin(xs), plan.sources
        key, query, value = torch.cat([projected[name] for name in names]).chunk(3, dim=1)
        rows = sources.spread(torch.cat([key, value], dim=1))
        rows = sources.multiply(rows, self._matrices(relations).flatten(1, 2))
        attended = self._attend(sources.edges.reversed(), query, rows)
        parts = zip(names, attended.split([len(xs[name]) for name in names]), strict=True)
        outputs = self.out_lin({name: x for name, x in parts if name in self.dst_node_types})
        results = {}
        for name in names:
            if name in self.dst_node_types:
                out, x = outputs[name], xs[name]
                if out.shape[-1] == x.shape[-1]:
                    share = self.skip[name].sigmoid()
                    out = torch.addcmul(share * out, 1 - share, x)
                results[name] = out
        return results

    def _matrices(self, relations: list[Any]) -> Tensor:
        """[relations, 2, heads, in, out]: those of the keys, times the priors, and the values'."""
        width, present, p_rel = self.out_channels // self.heads, set(relations), self.p_rel
        priors = [p_rel["__".join(each)] for each in self.edge_types]
        pairs = zip(self.edge_types, priors, strict=True)
        prior = torch.cat([each if key in present else each.detach() for key, each in pairs])
        of_key, of_value = (
            linear.weight.view(self.heads, -1, width, width).transpose(0, 1)
            for linear in (self.k_rel, self.v_rel)
        )
        return torch.stack([of_key * prior[..., None, None], of_value], dim=1)

    def _attend(self, graph: Graph, query: Tensor, rows: Tensor) -> Tensor:
        key, value = rows.unflatten(1, (2, self.heads, -1)).unbind(1)
        query = query.unflatten(1, (self.heads, -1))
        return F.gelu(ops.dot_attention(graph, query, key, value).flatten(1))

    def _why_dicts(self, x_dict: Any, edges: Any) -> str | None:
        stand_in = self.p_rel["__".join(self.edge_types[0])].new_empty(0, 0)
        if not (edges and are_edge_lists(edges.values(), stand_in.device)):
            return "the edges are not tensors of shape [2, E]"
        if why := self._why_unfused(stand_in, next(iter(edges.values()))):
            return why
        if self.flow != "source_to_target" or not all(
            is_plain(x) and x.dim() == 2 for x in x_dict.values()
        ):
            return "the flow is reversed, or the features are not matrices"
        order = [self.edge_types_map[relation] for relation in edges]
        if order != sorted(order):
            return "the relations are not in the order of the metadata"
        if not all(type(x) is HeteroLinear and is_unobserved(x) for x in (self.k_rel, self.v_rel)):
            return "`k_rel` or `v_rel` is hooked or replaced"
        if _LINEAR_CODE.replaced() or not hasattr(self.kqv_lin, "lins"):
            return "a linear map is patched or replaced"
        if sum([len(x_dict[relation[0]]) for relation in edges]) == 0:
            return "no relation has a source"
        return why_no_blocks(stand_in.device)

    def _compiler_takes(self, reason: str) -> bool:
        return True


def _affine(pairs: Pairs, rows: Tensor, maps: Tensor) -> Tensor:
    """`maps` is [types, in + 1, ...], with the bias as its last row."""
    weight, bias = maps.flatten(2).split([maps.shape[1] - 1, 1], dim=1)
    return pairs.multiply(rows, weight, bias.squeeze(1))
