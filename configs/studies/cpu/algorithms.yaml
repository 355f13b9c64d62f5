# The papers' seven algorithms on the tiny Sokoban, with equal episodes and the same search for the learning rate.
configs: [configs/sokoban_tiny.yaml, configs/studies/sizes/tiny.yaml]
grid:
  config:
    - configs/algorithms/turn_ppo.yaml
    - configs/algorithms/token_ppo.yaml
    - configs/algorithms/mc_ppo.yaml
    - configs/algorithms/reinforce.yaml
    - configs/algorithms/grpo.yaml
    - configs/algorithms/rloo.yaml
    - configs/algorithms/gigpo.yaml
search:
  model.lr: [1.25e-4, 2.5e-4, 5.0e-4, 1.0e-3]
search_seeds: [0]
seeds: [0, 1, 2]
tests:
  test: {data.val_episodes: 1500}
jobs: 2
store: runs/store
