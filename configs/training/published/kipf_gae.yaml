# Kipf and Welling 2016. Each run draws another split.
training:
  epochs: 200
  patience: null
  splits: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

optimizer:
  name: adam
  lr: 0.01
