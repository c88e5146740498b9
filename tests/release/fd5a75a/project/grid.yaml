workload: model.py:build
batch_size: 16
epochs: 3
momentum: 0.9
target_accuracy: 0.8
price_per_device_hour: 2
sweep: {devices: [1, 2], lr: [0.1, 1e30]}
