# The dense grid that `plan: auto` is compared with, for SGD.
name: lenet-grid
workload: lenet
args: {kaiming: true}
train_samples: 30000
test_samples: 2000
momentum: 0.9
target: 0.78
stop_at_target: true
evals_per_epoch: 20
sweep:
  devices: [1, 2]
  batch_size: [16, 32, 64, 128, 256]
  lr: [0.003, 0.006, 0.012, 0.025, 0.05, 0.1]
  seed: [0, 1, 2]
