# Trains agent.py in place of the tool and the reward:
#   python -m recipe fit --config sql.yaml --config program.yaml
data:
  env:
    class_path: envs.Program
    init_args:
      run: agent.solve
      train: train.jsonl
      val: val.jsonl
      test: test.jsonl
      split_by: question
