# A first answer within three minutes on two CPU cores: LeNet on a quarter of Fashion-MNIST's training images.
# Many short trials, in turns on one device and on two, tell the efficiency better than a few long ones.
name: lenet-quick
workload: lenet
args: {kaiming: true}
train_samples: 15000
test_samples: 5000
precision: stock
batch_size: 64
optimizer: adam
schedule: linear
warmup_ratio: 0.1
sweep:
  devices: [1, 2]
  lr: [0.001, 0.01, 0.1]
  seed: [0, 1, 2]
