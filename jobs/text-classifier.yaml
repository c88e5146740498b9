# Fine-tunes the Hugging Face model in text_classifier.py, and judges it by macro F1. Sized for two CPU cores.
name: text-classifier
workload: text_classifier.py:build
metric: f1
target: 0.7
epochs: 2
evals_per_epoch: 3
batch_size: 32
optimizer: adamw
weight_decay: 0.01
no_decay: true
grad_clip: 1.0
schedule: linear
warmup_ratio: 0.1
sweep:
  devices: [1, 2]
  lr: [5e-5, 2e-4]
