# All three phases on a tiny model that needs no download: RL that visibly learns, in minutes on a CPU.
seed_everything: 0
trainer:
  max_epochs: 115
  check_val_every_n_epoch: 25
model:
  base_model: builtin-tiny
  quantization: none
  lora_rank: 16
  sft_lr: 4.0e-3
  lr: 2.5e-4
  anneal_lr: true
  critic_lr: 2.0e-3
  critic_layers: 1
  micro_batch_tokens: 16384
data:
  env:
    class_path: envs.Sokoban
    init_args:
      size: 6
      boxes: 1
      max_actions_per_turn: 1
      max_actions: 8
      max_solution: 6
  # The model knows no English, and the board is the whole state.
  system_prompt: ""
  history_turns: 0
  demos: 3000
  sft_minibatch_size: 16
  episodes_per_epoch: 128
  minibatch_size: 32
  parallel_episodes: 128
  val_episodes: 400
  max_turns: 8
  max_reply_tokens: 2
  max_context_tokens: 256
phases:
  sft_epochs: 1
  critic_warmup_epochs: 1
kl:
  coef: 0.01
