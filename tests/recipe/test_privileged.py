"""`info["privileged"]` reaches the critic and nothing else, and `info["state"]` names a state."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from datamodules import RolloutCallback
from datamodules.episode import turns_of
from envs.checking import checked_reset
from modules.model.backbone import CRITIC
from tests.support import plain
from tests.support.envs import SECRET, Doors
from tests.support.models import make_agent, random_episodes
from tests.support.runs import small_run


class Keep(RolloutCallback):
    def on_rollout_ready(self, trainer, rollout):
        self.episodes = rollout.episodes


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.guard)])
def test_the_policy_plays_token_for_token_as_without_it(tiny_model, tmp_path, workers):
    options = {"trainer.max_epochs": 2, "data.save_token_ids": True, "trainer.callbacks+": f"{__name__}.Keep"}
    without = small_run(
        tiny_model, tmp_path / "without", options | {"data.env": "tests.support.envs.Tipping"}
    )
    told = small_run(
        tiny_model,
        tmp_path / "told",
        options | {"data.env": "tests.support.envs.Whispering", "data.env_workers": workers},
    )

    def column(run, *names):
        episodes = [*run.episodes("train-0001"), *run.episodes("val-0001")]
        return [[turn.get(name) for name in names] for episode in episodes for turn in episode["turns"]]

    seen = "observation", "context_ids", "reply_ids", "logprob"
    assert column(told, *seen) == column(without, *seen)
    assert column(told, "value") != column(without, "value")
    assert not [
        file
        for file in told.path.rglob("*.*")
        if file.suffix in (".jsonl", ".html") and " zq 0" in file.read_text()
    ]
    tokenizer = told.agent.tokenizer
    for episode in told.callback(Keep).episodes:
        assert [tokenizer.decode(turn.privileged_ids) for turn in episode.turns] == [
            f"{SECRET} {n}" for n in range(3)
        ]
        assert tokenizer.eos_token_id not in episode.turns[0].privileged_ids
        assert episode.turns[0].state != episode.turns[1].state == episode.turns[2].state


@pytest.mark.parametrize("level", ["turn", "token"])
def test_the_critic_adapter_reads_it_after_the_prompt(tiny_model, level):
    agent, turns = make_agent(tiny_model), turns_of(random_episodes())
    for number, turn in enumerate(turns):
        turn.privileged_ids = [9, 8, 7][: number % 4]
    for packed, values in agent.critic.values(agent.learner.scorer, turns, level):
        expected = []
        for turn in packed:
            ids = turn.context_ids + turn.privileged_ids + turn.reply_ids[:-1] * (level == "token")
            states = plain.forward(agent, CRITIC, ids, output_hidden_states=True).hidden_states[-1][0]
            expected.append(agent.critic(states[len(turn.context_ids + turn.privileged_ids) - 1 :]))
        assert torch.allclose(values, torch.cat(expected), atol=1e-4)


@dataclass
class Place:
    x: int


def state_of(value):
    return checked_reset(("", {"state": value}))[1].get("state")


def test_any_data_names_a_state_and_no_two_states_get_one_name():
    large = np.zeros(5000)
    changed = np.where(np.arange(5000) == 2500, 1.0, 0.0)  # its text leaves the middle out
    names = list(
        map(state_of, [0, "", b"\xff", "a", (1, 2), {(1, 2): [3]}, {4}, Place(1), Place(2), large, changed])
    )
    assert None not in names and len(set(names)) == len(names)
    assert state_of(large.copy()) == state_of(large) and state_of(state_of(large)) == state_of(large)
    assert state_of(None) is state_of(object()) is state_of([Doors()]) is None
