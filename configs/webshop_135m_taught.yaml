# SmolLM2-135M on WebShop, on a CPU: SFT, DAgger with the shop's expert, then RL. docs/results.md has the figures.
seed_everything: 0
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 8
  num_sanity_val_steps: 0
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  sft_lr: 1.0e-3
  dagger_lr: 2.0e-4
  lr: 5.0e-5
  anneal_lr: true
  critic_layers: 2
  skip_flat_groups: true
data:
  env:
    class_path: envs.WebShop
    init_args:
      catalogue: small
      layout: compact
  demos: 1500
  sft_minibatch_size: 4
  episodes_per_epoch: 64
  dagger_replays: 0 # the expert is free and the arithmetic is not
  minibatch_size: 16
  val_episodes: 96
  parallel_episodes: 96
  max_turns: 10
  max_reply_tokens: 48
  max_context_tokens: 1536
  val_temperature: 0
phases:
  sft_epochs: 1
  dagger_epochs: 4
kl:
  coef: 0
  track: false
