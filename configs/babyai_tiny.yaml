# A long task that pays for success alone, on a tiny model that needs no download: two minutes on a CPU.
seed_everything: 0
trainer:
  max_epochs: 50
  check_val_every_n_epoch: 25
  num_sanity_val_steps: 0 # a random model solves nothing
model:
  base_model: builtin-tiny
  quantization: none
  lora_rank: 16
  sft_lr: 4.0e-3
  lr: 5.0e-4
  anneal_lr: true
  critic_lr: 2.0e-3
  critic_layers: 1
  micro_batch_tokens: 16384
data:
  env:
    class_path: envs.BabyAI
    init_args:
      level: UnlockPickup
      layout: compact
      max_steps: 48
  # The model knows no English, and each observation is the whole state.
  system_prompt: ""
  history_turns: 0
  demos: 9
  sft_minibatch_size: 1
  episodes_per_epoch: 32
  minibatch_size: 8
  parallel_episodes: 160
  val_episodes: 160
  max_turns: 48
  max_reply_tokens: 2
  max_context_tokens: 256
phases:
  sft_epochs: 10
kl:
  coef: 0.01
