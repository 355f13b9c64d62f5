"""Turns GSM8K's worked answers into demonstrations: python make_demos.py TRAIN.jsonl [COUNT]"""

import json
import re
import sys
from pathlib import Path

from calculator import calculate


def demonstration(task: dict) -> dict:
    """An answer marks each of its sums as <<3*4=12>>."""
    messages = [{"role": "user", "content": task["question"]}]
    for expression in re.findall(r"<<([^=>]+)=", task["answer"]):
        function = {"name": "calculate", "arguments": {"expression": expression}}
        messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": function}]})
        messages.append({"role": "tool", "content": calculate(expression)})
    answer = task["answer"].rpartition("####")[2].strip()
    return {"messages": [*messages, {"role": "assistant", "content": answer}]}


def main(source: str, count: str = "200") -> None:
    lines = Path(source).read_text(encoding="utf-8-sig").split("\n")
    tasks = [json.loads(line) for line in lines if "<<" in line][: int(count)]
    Path("demos.jsonl").write_text("".join(f"{json.dumps(demonstration(task))}\n" for task in tasks))
    print(f"demos.jsonl: {len(tasks)} rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
