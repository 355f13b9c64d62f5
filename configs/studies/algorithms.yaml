# The papers' seven algorithms on WebShop, with equal episodes and the same search for the learning rate.
configs: [configs/webshop.yaml, configs/studies/sizes/webshop.yaml]
grid:
  algorithm:
    turn_ppo: {config: configs/algorithms/turn_ppo.yaml}
    token_ppo: {config: configs/algorithms/token_ppo.yaml}
    mc_ppo: {config: configs/algorithms/mc_ppo.yaml}
    reinforce: {config: configs/algorithms/reinforce.yaml}
    grpo: {config: configs/algorithms/grpo.yaml, data.group_size: 16}
    rloo: {config: configs/algorithms/rloo.yaml, data.group_size: 16}
    gigpo: {config: configs/algorithms/gigpo.yaml, data.group_size: 16}
search:
  model.lr: [3.0e-6, 1.0e-5, 3.0e-5]
search_seeds: [0]
seeds: [0, 1, 2]
tests:
  test: {data.val_episodes: 500}
store: runs/store
