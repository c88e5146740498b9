# ResNet-18 on the first 4,096 training and 1,000 test images of Fashion-MNIST. Sized for two CPU cores.
name: resnet18-quick
workload: resnet18
train_samples: 4096
test_samples: 1000
devices: 2
batch_size: 64
lr: 0.02
momentum: 0.9
nesterov: true
warmup_epochs: 0.1
schedule: cosine
