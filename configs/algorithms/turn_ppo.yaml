# Turn-PPO as its paper has it: one value, one advantage and one clipped ratio for each turn.
model:
  level: turn
  objective: clip
  loss_divisor: null
  skip_flat_groups: false  # there are no groups
advantages:
  estimator: gae
  gamma: 0.99
  lam: 0.9
  whiten: true
kl:
  placement: reward
data:
  group_size: 1
