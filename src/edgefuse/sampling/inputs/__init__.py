"""Which inputs make up a batch, and the seed nodes that they stand for."""
