# SmolLM2-135M on WebShop, on a CPU. docs/results.md has the command and the figures.
seed_everything: 0
trainer:
  max_epochs: 28
  max_time: "00:01:55:00"
  check_val_every_n_epoch: 28
  num_sanity_val_steps: 0
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  sft_lr: 1.0e-3
  lr: 1.0e-4
  anneal_lr: true
  critic_layers: 12
  critic_memory: 4096
data:
  env:
    class_path: envs.WebShop
    init_args:
      catalogue: small
      layout: compact
  demos: 96
  sft_minibatch_size: 2
  episodes_per_epoch: 64
  group_size: 2
  minibatch_size: 16
  val_episodes: 192
  parallel_episodes: 96
  max_turns: 10
  max_reply_tokens: 48
  max_context_tokens: 1536
  temperature: 0.8
  val_temperature: 0
phases:
  sft_epochs: 4
kl:
  coef: 0
  track: false
