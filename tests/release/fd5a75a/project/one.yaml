workload: model.py:build
batch_size: 16
epochs: 3
momentum: 0.9
lr: 0.1
