# Searches for the settings that train LeNet to 70% accuracy on Fashion-MNIST fastest. Sized for two CPU cores.
name: lenet-search
workload: lenet
epochs: 2
evals_per_epoch: 4
test_samples: 2000
momentum: 0.9
target_accuracy: 0.7
stop_at_target: true
search: {trials: 12, objective: time_to_target, prune: true}
sweep:
  devices: [1, 2]
  batch_size: [64, 128, 256]
  lr: {low: 0.01, high: 1, log: true}
