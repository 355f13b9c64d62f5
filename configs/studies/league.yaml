# Which method makes the best agent in equal time? It needs the babyai extra, and a core to itself for each job.
grid:
  task:
    BabyAI: {config: [configs/babyai_tiny.yaml, configs/studies/sizes/timed.yaml]}
    Repair: {config: [configs/repair_tiny.yaml, configs/studies/sizes/timed.yaml]}
    Sokoban: {config: [configs/sokoban_tiny.yaml, configs/studies/sizes/timed.yaml], data.val_episodes: 800}
  method:
    default: {}
    GRPO: {config: configs/algorithms/grpo.yaml}
    GiGPO: {config: configs/algorithms/gigpo.yaml}
    graph: {config: configs/algorithms/graph.yaml}
    token-PPO: {config: configs/algorithms/token_ppo.yaml}
    Turn-PPO: {config: configs/algorithms/turn_ppo.yaml}
    more SFT: {trainer.max_time: null}
# SFT lowers its rate over a known number of passes, so these are the most that fit that time on our CPU.
rows:
  BabyAI, more SFT: {phases.sft_epochs: 140, trainer.max_epochs: 140}
  Repair, more SFT: {phases.sft_epochs: 100, trainer.max_epochs: 100}
  Sokoban, more SFT: {phases.sft_epochs: 2, trainer.max_epochs: 2}
search:
  model.lr: [2.5e-4, 5.0e-4, 1.0e-3]
search_seeds: [0]
seeds: [0, 1, 2, 3, 4]
tests:
  test: {}
jobs: 2
store: runs/store
