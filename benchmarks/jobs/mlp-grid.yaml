# The dense grid that `plan: auto` is compared with, for Adam.
name: mlp-grid
workload: ../mlp.py:build
data: fashion-mnist
test_samples: 2000
optimizer: adam
epochs: 2
target: 0.84
stop_at_target: true
evals_per_epoch: 15
sweep:
  devices: [1, 2]
  batch_size: [64, 128, 256, 512, 1024, 2048]
  lr: [0.0005, 0.001, 0.002, 0.004, 0.008, 0.016]
  seed: [0, 1, 2]
