# The fastest way to 80% accuracy that raydp can find in three minutes. It chooses the devices, the batch and the lr.
name: lenet-auto
workload: lenet
args: {kaiming: true}
test_samples: 2000
momentum: 0.9
plan: auto
target: 0.8
budget: {minutes: 3}
