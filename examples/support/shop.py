"""A shop's orders, as a tool. `python shop.py` writes the customers who ask about them."""

import itertools
import json
from pathlib import Path

ITEMS = ("kettle", "lamp", "tent", "radio", "chair", "clock", "scarf", "drill")
STATES = ("arrives on Monday", "arrives on Friday", "was lost, and is refunded", "waits at the post office")
MOODS = ("polite", "in a hurry", "annoyed", "confused")
CASES = dict(enumerate(itertools.product(ITEMS, STATES, MOODS), start=100))


def look_up(order: int) -> str:
    """Find out where an order is.

    Args:
        order: Its number.
    """
    return "The {} {}.".format(*CASES[order]) if order in CASES else "There is no such order."


if __name__ == "__main__":
    with Path("customers.jsonl").open("w") as file:
        for order, (item, _, mood) in CASES.items():
            persona = f"You are {mood}, and wait for a {item}. If asked, your order number is {order}."
            row = {"prompt": f"Where is my {item}?", "persona": persona, "truth": look_up(order)}
            print(json.dumps(row), file=file)
