# An example of sweeping your own training script, which is train.py. Sized for two CPU cores.
command: train.py --batch-size {batch_per_device} --lr {lr} --seed {seed} --out {output_dir}
metric: val loss
sweep:
  devices: [1, 2]
  batch_size: [256, 1024]
  lr: [1e-3, 1e-2]
