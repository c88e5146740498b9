# ResNet-18 on all of Fashion-MNIST. Sized for a machine with four GPUs.
name: resnet18
workload: resnet18
args: {augment: true}
epochs: 10
precision: bf16
momentum: 0.9
nesterov: true
weight_decay: 5e-4
lr_scaling: linear
base_batch_size: 256
warmup_epochs: 1
schedule: cosine
micro_batch: 128  # BatchNorm then sees the same micro-batches on any number of devices
sweep:
  devices: [1, 2, 4]
  batch_size: [512, 1024]
  lr: [0.05, 0.1]
