# SFT, then Turn-PPO, on WebShop: for one 12 GB card. docs/hardware.md explains the sizes.
# It keeps the Turn-PPO paper's clip and four steps a rollout, with a quarter of its 256 episodes.
seed_everything: 0
trainer:
  max_epochs: 44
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
    class_path: envs.WebShop
    init_args:
      catalogue: small
      layout: official
  chat_template_kwargs: {enable_thinking: false}
  demos: 256
  sft_minibatch_size: 8
  episodes_per_epoch: 64
  minibatch_size: 16
  val_episodes: 128
  parallel_episodes: 32
  max_turns: 10
  max_reply_tokens: 48
  max_context_tokens: 4096
  context_penalty: 0.1
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
