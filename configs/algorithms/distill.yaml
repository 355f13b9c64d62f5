# On-policy distillation: each sampled token's advantage is log π_teacher − log π. Set model.teacher.
# Rewards are only logged. To learn from them too, give model.teacher to any other algorithm.
model:
  level: token
  objective: clip
  loss_divisor: 32
  skip_flat_groups: false
advantages:
  estimator: none
kl:
  coef: 0
  track: false
data:
  group_size: 1
phases:
  critic_warmup_epochs: 0
