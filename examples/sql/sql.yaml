# From this folder: python make_data.py && python -m recipe fit --config sql.yaml
trainer:
  max_epochs: 18
  check_val_every_n_epoch: 6
model:
  base_model: Qwen/Qwen2.5-1.5B-Instruct
  sft_lr: 2.0e-4
  lr: 2.0e-5
  critic_layers: 2
  anneal_lr: true
data:
  env:
    class_path: envs.Tasks
    init_args:
      train: train.jsonl
      val: val.jsonl
      test: test.jsonl
      prompt: question
      tools: [staff.query]
      reward: staff.score
      system_prompt: Look it up, then reply with the answer alone.
  demos: demos.jsonl
  sft_minibatch_size: 2
  episodes_per_epoch: 64
  minibatch_size: 16
  val_episodes: 200
  max_turns: 3
  max_reply_tokens: 72
  max_context_tokens: 1024
  val_temperature: 0
phases:
  sft_epochs: 3
kl:
  coef: 0
  track: false
