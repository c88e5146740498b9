workload: model.py:build
batch_size: 16
epochs: 3
momentum: 0.9
devices: 2
search: {trials: 5}
sweep: {lr: {low: 1e-3, high: 1}}
