# From this folder: python -m recipe fit --config vault.yaml --config extensions.yaml
trainer:
  callbacks:
    - class_path: extensions.PayForProgress
model:
  objective: extensions.clip_by_mean_ratio
advantages:
  estimator: extensions.above_the_median
data:
  group_size: 4
  strategy: extensions.RetryFailures
phases:
  critic_warmup_epochs: 0
