# GRPO, plus a comparison of the actions that a group tried in each state, valued on its graph. No critic.
model:
  level: token
  objective: clip
  loss_divisor: 32  # a constant, so that every turn counts alike
advantages:
  estimator: graph
  gamma: 0.98
  whiten: false
kl:
  placement: loss
data:
  group_size: 8
phases:
  critic_warmup_epochs: 0
