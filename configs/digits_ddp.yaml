# pergrad fit --config configs/digits_ddp.yaml
# Two processes with two micro-batches of 16 each: every step's statistics cover 64 examples.
seed_everything: 0
model:
  class_path: lightning_pergrad.demo.Classifier
data:
  class_path: lightning_pergrad.demo.Digits
  init_args:
    batch_size: 16
    wrong_labels: 40
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  accumulate_grad_batches: 2
  max_epochs: 5
  log_every_n_steps: 10
