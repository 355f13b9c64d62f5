# From this folder, with GSM8K's files:
#   python make_demos.py TRAIN.jsonl
#   python -m recipe fit --config gsm8k.yaml --data.env.train=TRAIN.jsonl --data.env.val=HELD_OUT.jsonl
trainer:
  max_epochs: 41
  check_val_every_n_epoch: 10
model:
  base_model: Qwen/Qwen2.5-1.5B-Instruct
  sft_lr: 2.0e-4
  lr: 2.0e-5
  critic_layers: 2
data:
  env:
    class_path: envs.Tasks
    init_args:
      prompt: question
      tools: [calculator.calculate]
      reward: calculator.score
      system_prompt: Use the calculator for each step, then reply with the number alone.
  demos: demos.jsonl
  sft_minibatch_size: 4
  episodes_per_epoch: 64
  group_size: 8
  minibatch_size: 16
  val_episodes: 100
  max_turns: 9
  max_reply_tokens: 64
  max_context_tokens: 1536
  val_temperature: 0
phases:
  sft_epochs: 1
