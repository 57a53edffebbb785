# pergrad fit --config configs/digits.yaml
seed_everything: 0
model:
  class_path: lightning_pergrad.demo.Classifier
  init_args:
    lr: 0.003
data:
  class_path: lightning_pergrad.demo.Digits
  init_args:
    batch_size: 64
    wrong_labels: 40
    unscaled: 1
    noisy: 12
    duplicates: 10
    stamped: 15
    unlabelled: 3
trainer:
  max_epochs: 30
  log_every_n_steps: 10
  devices: 1
# The arguments of PerGradCallback.
pergrad:
  every_n_steps: 1
