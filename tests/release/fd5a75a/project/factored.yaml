workload: model.py:build
batch_size: 16
epochs: 3
momentum: 0.9
plan: factored
lr: 0.1
sweep: {devices: [1, 2]}
