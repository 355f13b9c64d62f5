# A pretrained model on 2 cores: SFT, then up to two hours of Turn-PPO. Short prompts buy the most episodes.
seed_everything: 0
trainer:
  max_epochs: 95
  check_val_every_n_epoch: 25
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
  lora_rank: 16
  sft_lr: 1.0e-3
  lr: 3.0e-5
  anneal_lr: true
  critic_lr: 5.0e-4
  critic_layers: 4
  micro_batch_tokens: 1024
data:
  env:
    class_path: envs.Sokoban
    init_args:
      size: 6
      boxes: 1
      max_actions_per_turn: 5
      max_solution: 5
  # SFT teaches the rules, and the board is the whole state.
  system_prompt: Sokoban.
  history_turns: 0
  demos: 2000
  sft_minibatch_size: 8
  episodes_per_epoch: 64
  minibatch_size: 16
  parallel_episodes: 64
  val_episodes: 128
  max_turns: 3
  max_reply_tokens: 12
  max_context_tokens: 128
phases:
  sft_epochs: 1
  critic_warmup_epochs: 4
kl:
  coef: 0.01
