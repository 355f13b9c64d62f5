"""The default critic's linear fit, against LSTD written out plainly and a random walk solved exactly."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from datamodules import Episode, Turn
from datamodules.episode import turns_of
from modules.algorithm.credit import Credit
from modules.critics.features import features_of
from modules.critics.fitted import TRACE, FittedCritic, lstd
from tests.support.models import rescored

PLACES = 6  # of a walk that loses at 0 and wins here, so that a place is worth its share of that


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from([0.0, 0.9, 1.0]), st.integers(0, 99)
)
def test_the_fit_is_lstd_with_a_prior(lengths, gamma, seed):
    draws = np.random.default_rng(seed)
    prior, firmness = draws.normal(size=5), draws.uniform(0.5, 2, 5)
    matrix, vector, rows, returns = np.diag(firmness), firmness * prior, [], []
    for length in lengths:
        features = np.vstack([draws.normal(size=(length, 5)) * [1, 1, 0, 1, 1], np.zeros(5)])
        rewards, trace = draws.normal(size=length), np.zeros(5)
        for step, reward in enumerate(rewards):
            trace = gamma * TRACE * trace + features[step]
            matrix += np.outer(trace, features[step] - gamma * features[step + 1])
            vector += trace * reward
            returns.append(rewards[step:] @ gamma ** np.arange(length - step))
        rows += list(features[:-1])
    weights, _ = lstd(csr_array(np.array(rows)), np.array(returns), np.array(lengths), gamma, prior, firmness)
    assert weights == pytest.approx(np.linalg.solve(matrix, vector), abs=5e-3)


def walks(draws, adapter, shown="prompt"):
    """Each prompt has noise that makes it new."""
    episodes = [Episode("task", 0) for _ in range(32)]
    for episode in episodes:
        place = draws.randrange(1, PLACES)
        while 0 < place < PLACES:
            turn = Turn("", "", "", 0.0, [draws.randrange(50), 7, 100 + place * (shown == "prompt"), 9], [1])
            turn.privileged_ids, turn.state = [place] * (shown == "privileged"), place
            episode.turns.append(rescored(turn, values=torch.tensor([adapter(place)])))
            place += draws.choice([-1, 1])
        turn.reward = float(place == PLACES)
    return episodes


def observed(critic, episodes):
    return critic.observe(episodes, Credit(gamma=1).returns_to_go(episodes, "turn")).numpy()


def new_critic():
    (critic := FittedCritic(gamma=1.0)).build(4)
    return critic


def error_after_some_epochs(adapter, shown):
    """The largest, of any place's mean value."""
    draws, critic, found = random.Random(0), new_critic(), []
    for _ in range(12):
        values = observed(critic, episodes := walks(draws, adapter, shown))
        found.append(np.array([values, [turn.state for turn in turns_of(episodes)]]))
    values, places = np.hstack(found[6:])
    return max(abs(values[places == place].mean() - place / PLACES) for place in range(1, PLACES))


@pytest.mark.parametrize("shown", ["prompt", "privileged"])
def test_it_finds_the_true_values_whatever_noise_the_adapter_gives(shown):
    draws = random.Random(1)
    assert error_after_some_epochs(lambda place: draws.gauss(0, 3), shown) < 0.08


def test_it_follows_an_adapter_that_knows_what_the_words_do_not_show():
    assert error_after_some_epochs(lambda place: place / PLACES, None) < 0.08
    assert error_after_some_epochs(lambda place: 0.0, None) > 0.3


def test_no_episodes_outcome_moves_its_own_values():
    def values(reward):
        draws, critic = random.Random(0), new_critic()
        observed(critic, walks(draws, float))
        episodes = walks(draws, float)
        episodes[3].turns[-1].reward = reward
        return np.split(observed(critic, episodes), np.cumsum([len(one.turns) for one in episodes]))

    lost, won = values(0.0), values(50.0)
    assert np.array_equal(lost[3], won[3]) and not np.allclose(lost[4], won[4])


def test_the_slots_are_those_that_stored_checkpoints_have_weights_for():
    turn = Turn("", "", "", 0.0, [5, 6], [1], privileged_ids=[5])
    slots = features_of([Episode("task", 0, [turn])], np.ones(1)).indices
    assert sorted(slots) == [0, 2, 140, 503, 5806, 7289, 11565, 19167, 21834, 23808, 24804]
