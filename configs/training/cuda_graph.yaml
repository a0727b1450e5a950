# Insists on replaying the step, and says why if it cannot: --config default --config cuda_graph
training:
  cuda_graph: true
