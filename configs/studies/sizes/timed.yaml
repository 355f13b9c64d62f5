# The league's size, over a tiny task's config: 40 seconds, SFT and its validation included.
trainer:
  max_time: "00:00:00:40"
  max_epochs: 1000
  check_val_every_n_epoch: 1000
  num_sanity_val_steps: 0
model:
  anneal_lr: false
phases:
  critic_warmup_epochs: 0
