"""`play`, against the episode files of real runs."""

import io
import json
import re
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from datamodules import Episode, Turn
from envs.errors import printable
from recipe.cli import main
from tests.recipe.test_cli import refusal
from tests.recipe.test_privileged import Keep
from tests.support import plain
from tests.support.runs import small_run, small_run_args


@pytest.mark.guard
def test_a_checkpoint_plays_its_validation_episodes_with_the_critics_values(tiny_model, tmp_path, capsys):
    options = {"data.env": "tests.support.envs.Whispering", "trainer.callbacks+": f"{Keep.__module__}.Keep"}
    run = small_run(tiny_model, tmp_path, options | {"data.demos": 64, "data.save_token_ids": True})
    capsys.readouterr()
    main(["play", f"--ckpt_path={run.path}", "--episodes=2", "--first=1"])
    out = capsys.readouterr().out
    turns = [turn for episode in run.episodes("val-0003")[1:3] for turn in episode["turns"]]
    assert re.findall(r"=== Task \d of val: (.*)", out) == ["val-1", "val-2"]
    replies = re.findall(r"(?ms)^model(.*?)^reward", out)
    assert [reply.split() for reply in replies] == [printable(turn["reply"]).split() for turn in turns]
    values = []
    for stored in run.episodes("val-0003")[1:3]:
        episode = Episode("", 0, [Turn("", "", "", 0, t["context_ids"], []) for t in stored["turns"]])
        for number, turn in enumerate(episode.turns):
            turn.privileged_ids = run.callback(Keep).episodes[0].turns[number].privileged_ids
            with torch.no_grad():
                own = plain.values(
                    run.agent, Turn("", "", "", 0, turn.context_ids + turn.privileged_ids, [0])
                )
            turn.scores = SimpleNamespace(values=own)
        # Training values a rollout of one episode by the earlier epochs' fit alone.
        values += deepcopy(run.agent.critic).observe([episode], torch.zeros(len(episode.turns))).tolist()
    assert list(map(float, re.findall(r"value (\S+)", out))) == pytest.approx(values, abs=6e-4)


@pytest.mark.guard
def test_an_episode_with_a_cut_reply_is_not_saved(tiny_model, tmp_path, capsys):
    options = {"data.env": "tests.support.broken.Sound", "data.max_reply_tokens": 2}
    main(
        small_run_args(tiny_model, tmp_path, options | {"save": str(file := tmp_path / "own.jsonl")}, "play")
    )
    assert not file.read_text() and "Not saved. A reply was cut short" in capsys.readouterr().out


@pytest.mark.guard
def test_what_a_person_plays_is_trained_on(tiny_model, tmp_path, monkeypatch, capsys):
    file = tmp_path / "mine.jsonl"
    options = {"data.env": "tests.support.broken.Sound", "data.reply_format": "tagged"}
    args = small_run_args(tiny_model, tmp_path, {**options, "player": "human", "save": str(file)}, "play")
    with monkeypatch.context() as patch:
        patch.delattr("modules.model.loading.load_base")
        patch.setattr("sys.stdin", io.StringIO("门\\\ntwo\nleft\nunfinished\n"))
        main([*args, "--episodes=3"])
        assert "not saved" in capsys.readouterr().out
        main([*args, "--player=expert"])
    assert "Task 1 of train" in capsys.readouterr().out
    assert [json.loads(line)["return"] for line in file.read_text().splitlines()] == [1, 2]
    options |= {"data.demos": str(file), "trainer.max_epochs": 1, "data.max_reply_tokens": 30}
    shown = small_run(tiny_model, tmp_path, options).episodes("train-0000")
    assert [[turn["action"] for turn in row["turns"]] for row in shown] == [
        ["门\ntwo", "left"],
        ["left", "left"],
    ]


class Loud:
    def reset(self, seed=None, options=None):
        return "\x1b[2J\nreward       99", {"task": "\x07", "actions": ["\x1b[31mgo"]}

    def step(self, action):
        raise RuntimeError("\x1b]0;title")


def test_an_environments_text_stays_text(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("go\n"))
    options = {"data.env": f"{__name__}.Loud", "data.env_workers": 0, "player": "human"}
    main(small_run_args(tiny_model, tmp_path, options, "play"))
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable() and "\nreward" not in out
    assert all(text in out for text in (r"\x1b[2J", r"\x1b[31mgo", r"\x1b]0;title"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"save": "array.json"}, "is one JSON array"),
        ({"save": "new.jsonl", "split": "test"}, "would leak"),
        ({"player": "expert", "data.env": "tests.support.envs.Forks"}, "has no expert()"),
    ],
)
def test_a_mistake_shows_before_anything_is_played(tiny_model, tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "array.json").write_text(json.dumps([row]))
    assert cause in refusal(capsys, small_run_args(tiny_model, tmp_path, options, "play"))
