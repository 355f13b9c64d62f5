# SFT, then Turn-PPO, on ALFWorld's official games: for one 12 GB card. docs/tasks/alfworld.md has the rules.
seed_everything: 0
trainer:
  max_epochs: 103
  check_val_every_n_epoch: 20
model:
  base_model: Qwen/Qwen3-1.7B
  quantization: nf4
  lora_rank: 16
  sft_lr: 2.0e-4
  lr: 3.0e-5
  critic_lr: 1.0e-4
  critic_layers: 9 # a third of the blocks
  activation_checkpointing: auto
  micro_batch_tokens: auto
data:
  env:
    class_path: envs.ALFWorld
    init_args:
      games: null # the official download
      validate_on: unseen
  chat_template_kwargs: {enable_thinking: false}
  demos: 300
  sft_minibatch_size: 8
  episodes_per_epoch: 64
  minibatch_size: 16
  parallel_episodes: 32
  val_episodes: 134 # each unseen game once
  max_turns: 24
  max_reply_tokens: 24
  max_context_tokens: 3072
  val_temperature: 0.5
  env_timeout: 600 # the planner searches blindly
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
