# From this folder: python shop.py && CHAT_URL=… CHAT_MODEL=… python -m recipe fit --config support.yaml
trainer: {max_epochs: 20, check_val_every_n_epoch: 5}
model: {base_model: Qwen/Qwen2.5-1.5B-Instruct}
data:
  env:
    class_path: envs.Tasks
    init_args:
      train: customers.jsonl
      tools: [shop.look_up]
      system_prompt: You work in a shop's support. Be brief.
      user:
        class_path: envs.SimulatedUser
        init_args: {url: "${CHAT_URL}", model: "${CHAT_MODEL}", persona: persona}
  judge:
    class_path: envs.Judge
    init_args:
      url: ${CHAT_URL}
      model: ${CHAT_MODEL}
      rubric: >-
        The agent should ask for the order's number, look it up, and tell the customer: {truth}
        Invented facts are the worst fault, and needless words are one too.
  val_episodes: 16
  max_turns: 6
