# The Guide's budget on TextWorld w2-o3-q4: 1,000 episodes, at 10 for a demonstration.
configs: [configs/textworld.yaml, configs/studies/sizes/textworld.yaml, configs/algorithms/turn_ppo.yaml]
options:
  data.episodes_per_epoch: 20
  data.minibatch_size: 10
budget:
  total: 1000
  demo_price: 10
seeds: [0, 1, 2]
tests:
  test: {}
  harder: {data.env.world_size: 4, data.env.objects: 6, data.env.quest_length: 8, data.max_turns: 24}
store: runs/store
