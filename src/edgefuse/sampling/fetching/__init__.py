"""From a sample to a batch: the rows of each attribute, from wherever they are kept."""
