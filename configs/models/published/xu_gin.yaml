# GIN (Xu et al. 2019) as PyG builds it: the graph's logits are a sum over all layers and nodes.
architecture: torch_geometric.nn:GIN
arguments: {hidden_channels: 64, num_layers: 4, norm: batch_norm, jk: cat}
pooling: sum
