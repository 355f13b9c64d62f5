# Applied after ../gsm8k.yaml where there is no GPU. It shows that the example runs: this model is too small.
trainer:
  max_epochs: 3
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: none
  sft_lr: 1.0e-3
  lr: 1.0e-4
  micro_batch_tokens: 1024
data:
  episodes_per_epoch: 32
  max_reply_tokens: 48
