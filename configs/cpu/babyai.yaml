# Applied after ../babyai.yaml where there is no GPU: all three phases on a short level, far too brief to learn it.
trainer:
  max_epochs: 3
model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  sft_lr: 1.0e-3
  lr: 2.0e-5
  critic_lr: 2.0e-4
  critic_layers: 4
  activation_checkpointing: false
  micro_batch_tokens: 1024
data:
  env:
    class_path: envs.BabyAI
    init_args:
      level: GoToObjS6
  chat_template_kwargs: null
  demos: 48
  sft_minibatch_size: 2
  episodes_per_epoch: 8
  minibatch_size: 4
  parallel_episodes: 8
  val_episodes: 6
  max_turns: 10
  max_context_tokens: 1536
  temperature: 0.7
phases:
  critic_warmup_epochs: 1
