# ResNet-50's throughput on synthetic ImageNet-shaped data: weak scaling on eight GPUs of 16 GB or more.
name: resnet50
workload: resnet50
data: synthetic
batch_per_device: 64
lr: 0.01
momentum: 0.9
max_steps: 110
sweep:
  devices: [1, 2, 4, 8]
  precision: [stock, bf16]
