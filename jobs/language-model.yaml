# An example of sweeping your own workload, which is defined in language_model.py. Sized for two CPU cores.
name: language-model
workload: language_model.py:build
args: {width: 64}
epochs: 2
batch_size: 32
optimizer: adamw
grad_clip: 1.0
warmup_epochs: 0.1
schedule: cosine
sweep:
  devices: [1, 2]
  lr: [3e-3, 1e-2]
