# The studies' size for a CPU, over configs/sokoban_tiny.yaml: SFT, then 48 epochs of 128 episodes.
trainer:
  max_epochs: 49
  check_val_every_n_epoch: 10
model:
  lr: 5.0e-4
  critic_layers: null
phases:
  critic_warmup_epochs: 3
data:
  val_episodes: 600
