# SFT, then Turn-PPO, on RAGEN's Sokoban: for one 12 GB card. docs/tasks/sokoban.md has the rules.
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
    class_path: envs.Sokoban
    init_args:
      size: 6
      boxes: 1
      max_actions_per_turn: 5
  reply_format: tagged
  action_tag: answer
  format_penalty: 0.0  # the environment already charges RAGEN's 0.1 for a turn with no move
  chat_template_kwargs: {enable_thinking: false}
  demos: 512
  sft_minibatch_size: 8
  episodes_per_epoch: 128
  minibatch_size: 32
  val_episodes: 256
  max_turns: 5
  # The expert does not reason, so neither does its pupil. Without SFT, allow 400.
  max_reply_tokens: 32
  max_context_tokens: 3072
  val_temperature: 0.5
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
