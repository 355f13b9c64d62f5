"""The advantages callback against numbers worked by hand."""

from statistics import mean, pstdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Episode, Turn
from modules.algorithm.credit import Credit
from tests.support import plain
from tests.support.models import rescored
from tests.support.runs import small_run

numbers = st.floats(-5, 5, width=32)
# Each turn's reward, and the values of its reply's tokens.
turn_lists = st.lists(st.tuples(numbers, st.lists(numbers, min_size=1, max_size=4)), min_size=1, max_size=6)
levels = st.sampled_from(["turn", "token"])


def episode_of(rewards, values, observation_tokens=1, group=0):
    """`values` has a list for each turn: one value, or one for each reply token."""
    episode, context = Episode("task", group), []
    for reward, turn_values in zip(rewards, values, strict=True):
        context = context + [1] * observation_tokens
        reply = [2] * len(turn_values)
        episode.turns.append(
            rescored(Turn("", "", "", reward, context, reply), values=torch.tensor(turn_values))
        )
    return episode


def credit(episode, field="advantages"):
    return torch.cat([getattr(turn.credit, field) for turn in episode.turns]).tolist()


@pytest.mark.parametrize("observation_tokens", [1, 500])
def test_turns_are_discounted_once_however_long_the_observations(observation_tokens):
    episode = episode_of([0.0, 1.0], [[0.2], [0.6]], observation_tokens)
    episode.turns[0].reply_ids = [2] * 30
    rescored(episode.turns[0], kl_penalties=torch.full((30,), 0.01))
    Credit("gae", gamma=0.5, lam=0.5).assign([episode], "turn")
    # δ = (0 - 0.3 + 0.5 · 0.6 - 0.2, 1 - 0.6) = (-0.2, 0.4)
    assert credit(episode) == pytest.approx([-0.2 + 0.25 * 0.4, 0.4])
    assert credit(episode, "value_targets") == pytest.approx([0.1, 1.0])


@pytest.mark.parametrize("observation_tokens", [1, 500])
def test_tokens_skip_observations_and_a_reward_falls_on_a_turns_last(observation_tokens):
    episode = episode_of([1.0, 2.0], [[0.0, 0.0], [0.0, 0.0]], observation_tokens)
    Credit("gae", gamma=0.5, lam=1.0).assign([episode], "token")
    assert credit(episode) == pytest.approx([0.75, 1.5, 1.0, 2.0])


@pytest.mark.parametrize("whiten", [True, False])
def test_whitening_changes_only_what_the_loss_sees(whiten):
    episodes = [episode_of([reward], [[0.0]]) for reward in (1.0, 2.0, 3.0)]
    Credit("gae", whiten=whiten).assign(episodes, "turn")
    assert [credit(episode)[0] for episode in episodes] == [1.0, 2.0, 3.0]
    expected = [-1.0, 0.0, 1.0] if whiten else [1.0, 2.0, 3.0]
    assert [credit(episode, "loss_advantages")[0] for episode in episodes] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(("max_turns", "bootstrap"), [(2, False), (2, True), (3, True)])
def test_only_a_cut_is_bootstrapped_and_only_when_asked(tiny_model, tmp_path, max_turns, bootstrap):
    options = {
        "trainer.max_epochs": 1,
        "phases.sft_epochs": 0,
        "model.critic_lr": 0,
        "data.max_turns": max_turns,
        "data.save_token_ids": True,
        "advantages.gamma": 0.5,
        "advantages.bootstrap_truncated": bootstrap,
    }
    run = small_run(tiny_model, tmp_path, options)
    chat = run.trainer.datamodule.playground.rules.chat
    for episode in run.episodes("train-0000"):
        assert episode["end"] == ("truncated" if max_turns == 2 else "terminated")
        after = 0.0
        if bootstrap and max_turns == 2:
            turns = [Turn(t["observation"], t["reply"], "", 0, [], t["reply_ids"]) for t in episode["turns"]]
            final = Turn("", "", "", 0, chat.context_ids("choose the door", turns, "corridor"), [2])
            after = plain.values(run.agent, final).item()
            assert abs(after) > 1e-4
        last = episode["turns"][-1]
        assert last["advantage"] == pytest.approx(last["reward"] + 0.5 * after - last["value"], abs=1e-6)


def test_the_first_rollout_sets_the_critics_offset_and_scale_for_good(tiny_model, tmp_path):
    options = {
        "trainer.max_epochs": 2,
        "phases.sft_epochs": 0,
        "phases.critic_warmup_epochs": 2,
        "model.critic_lr": 0,
        "data.env": "tests.support.envs.Forks",
        "data.env.pay": 100.0,
        "data.save_token_ids": True,
        "advantages.estimator": "gae",
        "advantages.gamma": 1.0,
    }
    run = small_run(tiny_model, tmp_path, options)
    episodes = [episode["turns"] for episode in run.episodes("train-0000")]
    to_go = [sum(turn["reward"] for turn in turns[at:]) for turns in episodes for at in range(len(turns))]
    head = run.agent.critic
    assert (head.offset.item(), head.scale.item()) == pytest.approx((mean(to_go), pstdev(to_go)))
    turn = episodes[0][0]
    state = Turn("", "", "", 0, turn["context_ids"], turn["reply_ids"])
    assert turn["value"] == pytest.approx(plain.values(run.agent, state).item(), abs=1e-3)


def advantages_of(turns, level, final_value=0.0, **options):
    rewards, values = zip(*turns, strict=True)
    episode = episode_of(rewards, [each[:1] if level == "turn" else each for each in values])
    episode.final_value = final_value
    Credit(**{"estimator": "gae", **options}).assign([episode], level)
    return credit(episode)


@given(turn_lists, levels, st.floats(0, 1), numbers)
def test_gae_with_lambda_one_is_monte_carlo(turns, level, gamma, final_value):
    expected = advantages_of(turns, level, final_value, estimator="monte_carlo", gamma=gamma)
    assert advantages_of(turns, level, final_value, gamma=gamma, lam=1.0) == pytest.approx(expected, abs=1e-5)


@given(turn_lists, levels)
def test_undiscounted_gae_of_a_final_reward_is_that_reward_less_the_value(turns, level):
    turns = [(0.0, values) for _, values in turns[:-1]] + turns[-1:]
    values = [value for _, each in turns for value in (each[:1] if level == "turn" else each)]
    expected = [turns[-1][0] - value for value in values]
    assert advantages_of(turns, level, gamma=1.0, lam=1.0) == pytest.approx(expected, abs=1e-5)


@given(turn_lists, st.floats(0, 1), st.floats(0, 1))
def test_the_levels_agree_when_each_reply_is_one_token(turns, gamma, lam):
    turns = [(reward, values[:1]) for reward, values in turns]
    by_token = advantages_of(turns, "token", gamma=gamma, lam=lam)
    assert by_token == advantages_of(turns, "turn", gamma=gamma, lam=lam)


@pytest.mark.parametrize(("level", "repeats"), [("turn", 1), ("token", 2)])
def test_an_episode_is_compared_with_its_own_group_after_its_kl_penalty(level, repeats):
    rewards = {0: [[1.0, 2.0], [1.0]], 1: [[10.0], [14.0]], 2: [[7.0]]}  # the last lost its mate to an error
    episodes = [
        episode_of(each, [[0.0, 0.0]] * len(each), group=group)
        for group in rewards
        for each in rewards[group]
    ]
    rescored(episodes[3].turns[0], kl_penalties=torch.tensor([0.5, 0.5]))
    episodes.insert(1, episodes.pop(2))  # groups need not be adjacent
    Credit("rloo").assign(episodes, level)
    expected = [[2.0, 2.0], [-3.0], [-2.0], [3.0], [0.0]]
    assert [credit(episode, "loss_advantages") for episode in episodes] == [
        each * repeats for each in expected
    ]
