# REINFORCE with the critic as its baseline: Monte Carlo PPO without ratio or clip.
model:
  level: turn
  objective: reinforce
  loss_divisor: 32  # a constant, because dividing by length would bias the gradient
  skip_flat_groups: false  # there are no groups
advantages:
  estimator: monte_carlo
  gamma: 1.0
  whiten: false
kl:
  placement: reward
data:
  group_size: 1
