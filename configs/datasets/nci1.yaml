dataset:
  source: pyg
  name: nci1
  root: data
  task: graph_classification
