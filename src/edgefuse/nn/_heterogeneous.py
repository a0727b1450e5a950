"""`HeteroConv`, with its relations' layers run together where they are alike."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import hetero_conv

from edgefuse.nn._patches import StockCode
from edgefuse.nn._relations import Relation, convolve_together

__all__ = ["HeteroConv"]


class HeteroConv(pyg.HeteroConv):
    _stock_code = StockCode(
        [(pyg.HeteroConv, "forward", pyg.HeteroConv), (hetero_conv, "group", hetero_conv)]
    )

    def forward(self, *args_dict: Any, **kwargs_dict: Any) -> dict[str, Tensor]:
        if len(args_dict) == 2 and not kwargs_dict and not self._stock_code.replaced():
            results = self._all_at_once(*args_dict)
            if results is not None:
                return results
        return super().forward(*args_dict, **kwargs_dict)

    def _all_at_once(self, xs: Any, edges: Any) -> dict[str, Tensor] | None:
        is_summed = self.aggr in ("sum", "mean")
        relations: list[Relation] = []
        arriving: dict[str, list[int]] = {}
        for key, conv in self.convs.items():
            if key in xs:
                return None
            if key in edges:
                numbers = arriving.setdefault(key[-1], [])
                numbers.append(list(arriving).index(key[-1]) if is_summed else len(relations))
                relations.append(Relation(conv, key[0], key[-1], edges[key], numbers[-1]))
        widened = []
        if self.aggr == "sum" and torch.is_autocast_enabled("cuda"):  # PyG's sum is then in fp32
            widened = [
                numbers[0]
                for name, numbers in arriving.items()
                if len(numbers) > 1 and getattr(xs.get(name), "is_cuda", False)
            ]
        outputs = convolve_together(relations, xs, widened)
        if outputs is None:
            return None
        results = {}
        for name, numbers in arriving.items():
            out = outputs[numbers[0]]
            if not is_summed:
                out = hetero_conv.group([outputs[k] for k in numbers], self.aggr)
            elif self.aggr == "mean" and len(numbers) > 1:
                out = out / len(numbers)
            results[name] = out
        return results
