# For any model: gnn-train --search optimizer
trials: 30
parameters:
  optimizer.lr: {type: float, low: 1e-4, high: 1e-1, log: true}
  optimizer.weight_decay: {type: float, low: 1e-4, high: 1, log: true}
