# Sweeps device count, batch size and learning rate for LeNet on Fashion-MNIST. Sized for two CPU cores.
name: lenet
workload: lenet
epochs: 3
sweep:
  devices: [1, 2]
  batch_size: [128, 256]
  lr: [0.1, 0.2]
