workload: model.py:build
batch_size: 16
epochs: 3
momentum: 0.9
schedule: cosine
sweep: {lr: [0.1, 0.2, 0.3]}
