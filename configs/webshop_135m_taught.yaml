# SmolLM2-135M on WebShop, on a CPU: SFT on many demonstrations, then RL. docs/results.md has the figures,
# and says why it has no DAgger.
seed_everything: 0
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 5
  num_sanity_val_steps: 0
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  sft_lr: 1.0e-3
  lr: 1.0e-4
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
  episodes_per_epoch: 96
  minibatch_size: 16
  val_episodes: 96
  parallel_episodes: 96
  max_turns: 10
  max_reply_tokens: 48
  max_context_tokens: 1536
  val_temperature: 0
phases:
  sft_epochs: 1
kl:
  coef: 0
  track: false
