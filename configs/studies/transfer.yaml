# Complexity and transfer on TextWorld: train on w2-o3-q4 or on w4-o6-q8, and test on both.
configs: [configs/textworld.yaml, configs/studies/sizes/textworld.yaml, configs/algorithms/turn_ppo.yaml]
grid:
  trained on:
    easy: &easy {data.env.world_size: 2, data.env.objects: 3, data.env.quest_length: 4, data.max_turns: 12}
    hard: &hard {data.env.world_size: 4, data.env.objects: 6, data.env.quest_length: 8, data.max_turns: 24}
seeds: [0, 1, 2]
tests:
  easy: *easy
  hard: *hard
store: runs/store
