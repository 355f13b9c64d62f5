# Turn-PPO whose advantage is the return-to-go less the value: the critic is only a baseline.
model:
  level: turn
  objective: clip
  loss_divisor: null
  skip_flat_groups: false  # there are no groups
advantages:
  estimator: monte_carlo
  gamma: 1.0
  whiten: true
kl:
  placement: reward
data:
  group_size: 1
