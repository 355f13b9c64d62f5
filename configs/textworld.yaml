# SFT, then Turn-PPO, on TextWorld's w2-o3-q4: for one 12 GB card. docs/tasks/textworld.md has the other levels.
seed_everything: 0
trainer:
  max_epochs: 43
  check_val_every_n_epoch: 10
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
    # The sizes default to w2-o3-q4. They are left out so that `rewards` or `games` can be given instead.
    class_path: envs.TextWorld
    init_args:
      train_games: 5000
      held_out_games: 100
  # A game's first reset compiles it, which is slow while other workers do the same.
  env_timeout: 600
  chat_template_kwargs: {enable_thinking: false}
  demos: 60
  sft_minibatch_size: 4
  episodes_per_epoch: 128
  minibatch_size: 32
  val_episodes: 100
  parallel_episodes: 32
  max_turns: 12
  max_reply_tokens: 32
  max_context_tokens: 3072
  temperature: 0.7
  val_temperature: 0.4
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
