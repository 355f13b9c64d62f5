# From this folder: python -m recipe fit --config vault.yaml
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 8
model:
  base_model: builtin-tiny
  quantization: none
  sft_lr: 4.0e-3
  lr: 5.0e-4
  anneal_lr: true
  critic_lr: 2.0e-3
data:
  env:
    class_path: vault.Vault
    init_args:
      length: 4
  env_workers: 0 # the vault is so quick that worker processes would only slow it down
  demos: 224 # few enough to leave RL something to learn
  sft_minibatch_size: 4
  episodes_per_epoch: 64
  minibatch_size: 16
  val_episodes: 160
  val_group_size: 4
  max_reply_tokens: 2
  history_turns: 0
phases:
  sft_epochs: 1
  critic_warmup_epochs: 1
