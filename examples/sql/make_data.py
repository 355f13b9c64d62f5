"""Writes a made-up database, questions about it in three splits, and a few demonstrations."""

import itertools
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

from agent import SYSTEM, TOOLS
from staff import DATABASE, query

FIRST = ("Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Hugo", "Iris", "Jack", "Kate", "Leo")
LAST = ("Adams", "Brown", "Clark", "Davis", "Evans", "Fox", "Gray", "Hall", "King", "Lee", "Moore", "Reed")
CITIES = ("Paris", "Rome", "Oslo", "Tokyo", "Lima", "Cairo", "Delhi", "Berlin", "Madrid", "Boston")
TEAMS = ("Sales", "Design", "Legal", "Support", "Finance", "Research")
DEMONSTRATIONS_AN_ASK, HELD_OUT = 2, {"val": 200, "test": 400}

# What can be asked of a group, by the query that answers it; and the ways to name a group.
ASKS = {
    "SELECT COUNT(*) FROM staff WHERE {}": ("How many people {}?", "Count the staff who {}."),
    "SELECT MAX(salary) FROM staff WHERE {}": ("What is the top salary of those who {}?",),
    "SELECT MIN(salary) FROM staff WHERE {}": ("What is the lowest pay of those who {}?",),
    "SELECT SUM(salary) FROM staff WHERE {}": ("What do the people who {} earn in total?",),
    "SELECT MAX(age) FROM staff WHERE {}": ("How old is the oldest of those who {}?",),
    "SELECT MIN(age) FROM staff WHERE {}": ("How old is the youngest of those who {}?",),
    "SELECT name FROM staff WHERE {} ORDER BY salary DESC LIMIT 1": ("Who earns most of those who {}?",),
    "SELECT name FROM staff WHERE {} ORDER BY salary ASC LIMIT 1": ("Who earns least of those who {}?",),
}
GROUPS = {
    "city": [(f"city = '{city}'", (f"live in {city}", f"are based in {city}")) for city in CITIES],
    "team": [(f"team = '{team}'", (f"work in {team}", f"belong to {team}")) for team in TEAMS],
    "age": [
        (f"age {sign} {age}", (f"are {one} {age}", f"are {other} {age}"))
        for age in range(30, 56, 2)
        for sign, one, other in ((">", "over", "older than"), ("<", "under", "younger than"))
    ],
}


def write_database(draws: random.Random) -> None:
    names = [f"{first} {last}" for first in FIRST for last in LAST]
    rows = [
        (name, draws.choice(CITIES), draws.choice(TEAMS), draws.randint(20, 65), salary)
        for name, salary in zip(names, draws.sample(range(200, 1000), len(names)), strict=True)
    ]
    DATABASE.unlink(missing_ok=True)
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE staff (name TEXT, city TEXT, team TEXT, age INTEGER, salary INTEGER)")
        database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", rows)


def tasks(draws: random.Random) -> list[dict]:
    """Each query is asked once, so no split has another's question in other words."""
    kinds = [*itertools.combinations(GROUPS, 1), *itertools.combinations(GROUPS, 2)]
    made = []
    for kind, (ask, (select, wordings)) in itertools.product(kinds, enumerate(ASKS.items())):
        for group in itertools.product(*(GROUPS[column] for column in kind)):
            conditions = draws.sample(group, len(group))
            sql = select.format(" AND ".join(condition for condition, _ in conditions))
            who = " and ".join(draws.choice(words) for _, words in conditions)
            if (answer := query(sql)) not in ("0", "None", "No rows."):
                question = draws.choice(wordings).format(who)
                made.append({"question": question, "answer": answer, "sql": sql, "ask": ask})
    return draws.sample(made, len(made))


def demonstration(task: dict) -> dict:
    function = {"name": "query", "arguments": json.dumps({"sql": task["sql"]})}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": task["answer"]},
        {"role": "assistant", "content": task["answer"]},
    ]
    return {"messages": messages, "tools": TOOLS}


def main() -> None:
    draws = random.Random(0)
    write_database(draws)
    left = iter(tasks(draws))
    files = {split: list(itertools.islice(left, count)) for split, count in HELD_OUT.items()}
    files["train"] = list(left)
    by_ask = ([task for task in files["train"] if task["ask"] == ask] for ask in range(len(ASKS)))
    files["demos"] = [demonstration(task) for own in by_ask for task in own[:DEMONSTRATIONS_AN_ASK]]
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        print(f"{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
