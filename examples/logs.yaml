# SFT alone, on a file of conversations: python -m recipe fit --config logs.yaml --data.demos=FILE
trainer:
  max_epochs: 2 # keep it equal to phases.sft_epochs
model:
  base_model: Qwen/Qwen2.5-1.5B-Instruct
  activation_checkpointing: auto
  micro_batch_tokens: auto
phases:
  sft_epochs: 2
