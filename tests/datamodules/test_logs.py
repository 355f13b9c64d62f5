"""Logs and task files as other tools leave them. Each must read as its plain original does."""

import gzip
import json
import os
import re
from dataclasses import replace
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamodules.demos.files import read_conversations
from datamodules.demos.from_file import read_demos
from datamodules.tasks.marked_prompts import name_marked_prompts
from envs import Tasks, UserError
from envs.base import traits_of
from envs.messages import calls_of, tidy_messages
from envs.tasks.questions import opening_of
from envs.tasks.rows import rows_of
from tests.support.play import make_rules

TEXT, MAYBE = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
SCHEMAS = {
    "price": {
        "fruit": TEXT | {"enum": ["pear"]},
        "count": {"type": "integer"},
        "unit": TEXT | {"default": "g"},
    },
    "weigh": {"count": {"type": "number"}, "unit": TEXT, "note": MAYBE | {"default": None}},
    "clear": {"note": MAYBE | {"default": None}, "fruit": TEXT},
}
ARGUMENTS = {
    "price": {"fruit": "pear", "count": 2},
    "weigh": {"count": 2.5, "unit": "g"},
    "clear": {"note": None},
}


def log(name, arguments=None):
    arguments = ARGUMENTS[name] if arguments is None else arguments
    schema = {"type": "object", "properties": SCHEMAS[name], "required": list(ARGUMENTS[name])[:1]}
    return {
        "messages": [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
            {"role": "tool", "content": "4"},
            {"role": "assistant", "content": "Done"},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


LOGS = list(map(log, SCHEMAS))


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, tools=()):
    """Without the order of keys, which a table loses."""

    def plain(message):
        return message | {"tool_calls": json.dumps(calls_of(message), sort_keys=True)}

    rows = read_conversations(path, 10**6, tools)
    return [replace(one, place="", where="", messages=list(map(plain, one.messages))) for one in rows]


def test_a_tables_padding_is_taken_back_in_any_format(tmp_path):
    table, expected = pa.Table.from_pylist(LOGS), read(written(tmp_path / "plain.jsonl", LOGS))
    assert [one.tools for one in expected] == [row["tools"] for row in LOGS]
    pq.write_table(table, tmp_path / "table.parquet")
    padded = table.to_pylist()
    assert padded[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["unit"] is None
    assert read(tmp_path / "table.parquet") == read(written(tmp_path / "table.jsonl", padded)) == expected
    assert calls_of(opening_of(padded[1]["messages"][:3])[1])[0]["arguments"] == ARGUMENTS["weigh"]
    for row in padded:  # made text after the padding, where only the schemas give it away
        function = row["messages"][1]["tool_calls"][0]["function"]
        function["arguments"], row["tools"] = json.dumps(function["arguments"]), json.dumps(row["tools"])
    assert read(written(tmp_path / "text.jsonl", padded)) == expected


def test_a_null_that_was_meant_stays(tmp_path):
    meant = {"count": 1.0, "note": None}
    rows = [log("weigh", meant), *pa.Table.from_pylist([log("weigh", json.dumps(meant))]).to_pylist()]
    rows[0]["tools"][0]["function"]["parameters"] = {
        "properties": dict.fromkeys(meant, TEXT | {"default": None})
    }
    plain, tabled = read_conversations(written(tmp_path / "d.jsonl", rows), 100)
    assert plain.tools == rows[0]["tools"]
    assert all(calls_of(one.messages[1])[0]["arguments"] == meant for one in (plain, tabled))


def test_real_logs_read_the_same_after_a_table(tmp_path):
    if not (folder := os.environ.get("RECIPE_TEST_DATA")):
        pytest.skip("RECIPE_TEST_DATA names no folder of real logs")
    file = Path(folder) / "conversations" / "sharegpt_tools.json"
    rows = json.loads(file.read_bytes())
    table = pa.Table.from_pylist([row | {"tools": json.loads(row["tools"])} for row in rows])
    assert read(written(tmp_path / "d.jsonl", table.to_pylist())) == read(file)


def replying(tmp_path, **reply):
    row = {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "a"} | reply]}
    return read_conversations(written(tmp_path / "d.jsonl", [row]), 100)[0].messages[-1]


def test_each_trainers_mark_takes_a_reply_out_of_the_loss(tmp_path):
    for name in ("loss_weight", "loss_scale", "training", "step_loss_mask"):
        assert replying(tmp_path, **{name: 0.0})["weight"] == 0
        assert all("weight" not in replying(tmp_path, **{name: kept}) for kept in (1, None))
    part = {"type": "text", "value": "a"}
    assert replying(tmp_path, masked=True) == replying(tmp_path, content=[part | {"weight": 0}])
    assert replying(tmp_path, masked=True)["weight"] == 0
    with pytest.raises(UserError, match="line 1: message 2 has the loss_scale 2"):
        replying(tmp_path, loss_scale=2)
    with pytest.raises(UserError, match="parts with and without weight"):
        replying(tmp_path, content=[part | {"weight": 0}, part])


def test_parts_become_text_reasoning_and_calls():
    def parts(**values):
        return [{"type": kind, "value": value} for kind, value in values.items()]

    call, hits = {"name": "f", "arguments": {"x": 1}}, [{"text": "a", "score": 1}]
    listed = [("user", parts(text="Go")), ("tool", parts(text="4")), ("tool", hits)]
    listed.insert(1, ("assistant", parts(reasoning="hm", text="Wait", tool_call=json.dumps(call))))
    messages = tidy_messages({"role": role, "content": content} for role, content in listed)
    assert [one["content"] for one in messages] == ["Go", "Wait", "4", json.dumps(hits)]
    assert (messages[1]["reasoning_content"], calls_of(messages[1])) == ("hm", [call])
    with pytest.raises(ValueError, match="part of the type 'image_url'"):
        tidy_messages([{"role": "user", "content": parts(text="a", image_url="b.png")}])


ROWS = [{"prompt": "a", "code": "0042", "day": "2024-01-02", "n": 1}, {"prompt": "b", "n": 2.5}]


def tasks(source, split="train"):
    return [row for _, row in rows_of(str(source), split)]


@pytest.fixture
def datasets(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


@pytest.mark.guard
def test_a_folders_files_keep_their_cells(tmp_path, datasets):
    json_, packed, csv, parquet = folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    text = written(json_ / "train.jsonl", ROWS).read_bytes()
    (packed / "train.jsonl.gz").write_bytes(gzip.compress(text))
    assert json.dumps(tasks(json_)) == json.dumps(tasks(packed)) == json.dumps(ROWS)
    (csv / "train.csv").write_text("prompt,code\na,0042\nb,1e3\n")
    assert tasks(f"{csv}@train[:1]") == [{"prompt": "a", "code": "0042"}]
    with pytest.raises(UserError, match=r"validation split.*it has only train.*FOLDER@SPLIT"):
        tasks(csv, "val")
    typed = [{"prompt": "a", "code": "0042", "n": 42, "day": date(2024, 1, 2), "list": [1.5]}]
    pq.write_table(pa.Table.from_pylist(typed), parquet / "train.parquet")
    assert tasks(parquet) == tasks(parquet / "train.parquet") == typed


@pytest.mark.guard
def test_a_folders_extensions_may_be_in_upper_case(tmp_path, datasets):
    (folder := tmp_path / "data").mkdir()
    (folder / "train-1.CSV").write_text("prompt,code\na,0042\n")
    assert tasks(tmp_path) == tasks(folder / "train-1.CSV") == [{"prompt": "a", "code": "0042"}]
    (folder / "train-2.csv").write_text("prompt,code\nb,1\n")
    (folder / "train-3.Csv.GZ").write_bytes(gzip.compress(b"prompt,code\nc,2\n"))
    assert [row["prompt"] for row in tasks(folder)] == ["a", "b", "c"]
    (folder / "train-1.CSV").write_text("prompt,code\na,1,2\n")
    with pytest.raises(UserError, match=re.escape(str(folder / "train-1.CSV"))):
        tasks(folder)


@pytest.mark.guard
def test_no_file_of_a_folder_is_left_out_for_its_format(tmp_path, datasets):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"prompt\n{name}\n")
    written(tmp_path / "c.jsonl", [{"prompt": "c"}])
    with pytest.raises(UserError, match=r"mixes formats.*c\.jsonl"):
        tasks(tmp_path)
    for files, prompts in (("'*.csv'", "ab"), ("[a.csv, c.jsonl]", "ac")):  # a card says which are meant
        card = f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\n"
        (tmp_path / "README.md").write_text(card)
        assert [row["prompt"] for row in tasks(tmp_path)] == list(prompts)


@pytest.mark.guard
def test_what_datasets_saves_is_read(tmp_path, datasets):
    first, second = (datasets.Dataset.from_list([row]) for row in ROWS)
    first.with_format("numpy").save_to_disk(tmp_path / "one")
    assert tasks(tmp_path / "one") == tasks(tmp_path / "one", "val") == ROWS[:1]
    assert type(tasks(tmp_path / "one")[0]["n"]) is int
    datasets.DatasetDict(train=first, val=second).save_to_disk(tmp_path / "two")
    assert (
        tasks(tmp_path / "two") + tasks(tmp_path / "two", "val") == tasks(tmp_path / "two@train+val") == ROWS
    )
    expected = read(file := written(tmp_path / "plain.jsonl", LOGS))
    datasets.Dataset.from_list(LOGS).save_to_disk(tmp_path / "logs")
    assert read(tmp_path / "logs") == expected
    # Its JSON reader keeps objects whose keys vary as Arrow's JSON type.
    datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "c")).to_parquet(tmp_path / "d.parquet")
    assert [row["messages"] for row in tasks(tmp_path / "d.parquet")] == [row["messages"] for row in LOGS]


@pytest.mark.usefixtures("task_cache")
def test_a_prompt_that_a_template_has_wrapped_is_refused_and_a_mention_is_named(tmp_path):
    rules = make_rules()

    def as_task(prompt):
        file = written(tmp_path / f"{len(str(prompt))}.jsonl", [{"prompt": "Hi"}, {"prompt": prompt}])
        held_out = written(tmp_path / "val.jsonl", [{"prompt": "Other"}])
        env = Tasks(str(file), lambda task, messages: 0, val=str(held_out))
        name_marked_prompts(traits_of(env), "train", rules.chat)

    def as_demo(prompt):
        row = {"messages": [*opening_of(prompt), {"role": "assistant", "content": "4"}]}
        read_demos(written(tmp_path / "d.jsonl", [row]), "", rules)

    asked = [{"role": "user", "content": "2+2?"}]
    own = rules.chat.tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    for check in (as_task, as_demo):
        for wrapped in (own, [{"role": "user", "content": own}], "<s>[INST] 2+2? [/INST]"):
            with pytest.raises(UserError, match=r"line \d: .*prompt has been through a chat template"):
                check(wrapped)
        with pytest.warns(UserWarning, match="hold a chat template's marker"):
            check("Do <|im_start|> and <|im_end|> pair up?")
