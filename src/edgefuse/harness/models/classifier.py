"""The model that a YAML file describes: a stack of layers, then a linear head."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn

from edgefuse.backends import use_backend
from edgefuse.errors import InputError, blame
from edgefuse.graph import Graph
from edgefuse.harness.config.model import LayerSettings, ModelConfig
from edgefuse.harness.models.blocks import PlainLayer, PreNormBlock, ResidualBlock
from edgefuse.harness.models.parts import NORMS


class NodeClassifier(nn.Module):
    """Gives logits or, for a regression, one prediction a target."""

    def __init__(self, config: ModelConfig, num_features: int, num_outputs: int) -> None:
        super().__init__()
        outputs = config.num_classes or num_outputs
        if outputs < num_outputs:
            raise InputError(f"num_classes is {outputs}, but the data has {num_outputs}")
        self.pooling, self.blocks = config.pooling, nn.ModuleList()
        self._backends: list[str | None] = []
        width = num_features
        for index, layer in enumerate(config.blocks):
            with blame(f"layers[{index}]"):
                if layer.in_channels not in (None, width):
                    stated = layer.in_channels
                    raise InputError(f"in_channels is {stated}, but its input has {width}")
                for _ in range(layer.repeat):
                    width = self._append(layer, width, layer.out_channels or outputs)

        last = config.blocks[-1]
        if last.out_channels is None and config.dropout:
            raise InputError("dropout: 'out_channels: num_classes' leaves no head to precede")
        # A pre-norm stack leaves its sum unnormalised.
        self.norm = NORMS[last.norm if last.layer_type == "prenorm_block" else "none"](width)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(width, outputs) if last.out_channels else nn.Identity()

    def _append(self, layer: LayerSettings, in_channels: int, width: int) -> int:
        if layer.layer_type == "prenorm_block":
            first = not (self.blocks and isinstance(self.blocks[-1], PreNormBlock))
            self.blocks.append(PreNormBlock(in_channels, width, layer, first=first))
        else:
            block = PlainLayer if layer.layer_type == "plain" else ResidualBlock
            self.blocks.append(block(in_channels, width, layer))
        self._backends.append(layer.backend)
        return width

    def compile(self) -> None:
        """Batches run it block by block."""
        for block in self.blocks:
            block.compile()

    def forward(self, graph: Graph, x: Tensor, *, hidden: bool = False) -> Tensor:
        depth, finish = self.ending(hidden)
        for index in range(depth):
            x = self.apply_block(index, graph, x)
        return finish(x)

    def apply_block(self, index: int, graph: Graph, x: Tensor) -> Tensor:
        backend = self._backends[index]
        with use_backend(backend) if backend else nullcontext():
            return self.blocks[index](graph, x)

    def ending(self, hidden: bool) -> tuple[int, Callable[[Tensor], Tensor]]:
        """How many blocks lead to the outputs or the last hidden layer, and what follows them."""
        if hidden:  # with no head, the last block gives the outputs
            return len(self.blocks) - isinstance(self.head, nn.Identity), self.norm
        return len(self.blocks), self.apply_head

    def apply_head(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.norm(x)))
