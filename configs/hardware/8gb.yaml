# For a card of 8 GB, after a task's config. Sized by estimate: docs/hardware.md has the figures.
model:
  base_model: Qwen/Qwen2.5-1.5B-Instruct
  quantization: nf4
  activation_checkpointing: auto
  micro_batch_tokens: auto
  sampler:
    class_path: modules.LocalSampler
