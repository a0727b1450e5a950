# The graph autoencoder of Kipf and Welling 2016.
embedding_dim: 16
layers:
  - {layer_type: plain, conv_type: gcn, out_channels: 32, bias: false}
  - {layer_type: plain, conv_type: gcn, out_channels: num_classes, bias: false}
