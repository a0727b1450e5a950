# The optimizer and schedule of Xu et al. 2019. Each run draws another split.
training:
  epochs: 200
  patience: null
  batch_size: 128
  splits: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

optimizer:
  name: adam
  lr: 0.01

scheduler: {name: step, step_size: 50, gamma: 0.5}
