# SFT, then Turn-PPO, on SWE-Gym's moto tasks in their Docker images: for one 12 GB card.
# docs/tasks/swegym.md has the tools, the grading and how to run without Docker.
seed_everything: 0
trainer:
  max_epochs: 33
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
    class_path: envs.SWEGym
    init_args:
      tasks: SWE-Gym/SWE-Gym
      sandbox: docker
      # Every task has an image of its own to download.
      only: ["getmoto__*"]
      reward: pass_ratio
      max_steps: 25
      max_output_bytes: 1500
  # A reset may pull an image, and the last step runs the tests.
  env_timeout: 1800
  chat_template_kwargs: {enable_thinking: false}
  demos: 64
  sft_minibatch_size: 4
  episodes_per_epoch: 32
  minibatch_size: 8
  parallel_episodes: 8
  val_episodes: 24
  max_turns: 25
  max_reply_tokens: 512
  max_context_tokens: 8192
  temperature: 0.7
  val_temperature: 0.4
phases:
  sft_epochs: 1
  critic_warmup_epochs: 2
kl:
  coef: 0.01
