# Trains the model in streamed_language_model.py on a stream, and judges it by perplexity. Sized for two CPU cores.
name: streamed-language-model
workload: streamed_language_model.py:build
metric: perplexity
target: 16
steps: 300
eval_steps: 30
batch_size: 32
optimizer: adamw
betas: [0.9, 0.95]
grad_clip: 1.0
schedule: cosine
warmup_steps: 20
min_lr_ratio: 0.1
sweep:
  devices: [1, 2]
  lr: [3e-3, 1e-2]
