# Applied after ../sql.yaml where there is no GPU.
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: none
  sft_lr: 1.0e-3
  lr: 1.0e-4
  micro_batch_tokens: 1024
