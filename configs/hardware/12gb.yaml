# For a card of 12 GB, after a task's config. Sized by estimate: docs/hardware.md has the figures.
model:
  base_model: Qwen/Qwen2.5-3B-Instruct
  quantization: nf4
  activation_checkpointing: auto
  micro_batch_tokens: auto
  sampler:
    class_path: modules.LocalSampler
