# PPO as most trainers have it: a value, an advantage and a clipped ratio for each reply token.
model:
  level: token
  critic_memory: null
  objective: clip
  loss_divisor: null
  skip_flat_groups: false  # there are no groups
advantages:
  estimator: gae
  gamma: 1.0
  lam: 1.0
  whiten: true
kl:
  placement: reward
data:
  group_size: 1
