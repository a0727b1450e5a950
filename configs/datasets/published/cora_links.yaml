# As in Kipf and Welling 2016: 5% of the links validate, and 10% test.
dataset:
  source: pyg
  name: cora
  root: data
  task: link_prediction
