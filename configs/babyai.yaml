# SFT, then Turn-PPO, on a long BabyAI level in words: for one 12 GB card. docs/tasks/babyai.md has the rules.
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
    class_path: envs.BabyAI
    init_args:
      level: UnlockPickup
      layout: words
  chat_template_kwargs: {enable_thinking: false}
  demos: 300
  sft_minibatch_size: 8
  episodes_per_epoch: 64
  minibatch_size: 16
  parallel_episodes: 32
  val_episodes: 128
  max_turns: 40
  max_reply_tokens: 8
  max_context_tokens: 4096
  val_temperature: 0.5
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
