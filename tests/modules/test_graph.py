"""Credit from a group's graph, against numbers worked by hand, plain iteration and an MDP solved exactly."""

import random
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Episode, Turn
from datamodules.episode import turns_of
from modules.algorithm.credit import Credit
from modules.algorithm.graph import Graph
from tests.support.models import rescored

rewards = st.integers(-8, 8).map(lambda quarters: quarters / 4)
steps = st.tuples(st.sampled_from("abcd"), st.sampled_from("xy"), rewards)
groups = st.lists(st.lists(steps, min_size=1, max_size=7), min_size=2, max_size=5)


def played(*steps, end="terminated", values=None, history=False):
    """Each step is a state, an action and a reward. The prompt is the state, or all that came before too."""
    episode, context = Episode("task", 0, end=end), []
    for state, action, reward in steps:
        context = context * history + list(state.encode())
        turn = Turn(state, action, action, reward, context, [1])
        episode.turns.append(rescored(turn, values=torch.tensor([(values or {}).get(state, 0.0)])))
        context = context + list(action.encode())
    return episode


def credited(episodes, estimator, field="advantages", **options):
    Credit(estimator, **options).assign(episodes, "turn")
    return np.array([getattr(turn.credit, field).item() for turn in turns_of(episodes)])


def within_states(episodes, gamma=0.98):
    return (credited(episodes, "graph", gamma=gamma) - credited(episodes, "grpo")) / 5


def test_by_hand_a_failed_episodes_good_move_is_credited_through_another_episode():
    group = [
        played(("s", "right", 0), ("t", "open", 1)),
        played(("s", "right", 0), ("t", "jump", 0)),
        played(("s", "left", 0), ("u", "wait", 0), end="truncated"),
    ]
    # V(t) = 1/2. In s, Q is 0.49, 0.49 and 0: the gaps are 1/3, 1/3 and -2/3 of 0.49, whose spread is √2/3.
    by_state = np.array([0.5**0.5, 1, 0.5**0.5, -1, -(2**0.5), 0])
    by_episode = np.repeat([2, -1, -1], 2) / 3**0.5
    assert credited(group, "graph", gamma=0.98) == pytest.approx(by_episode + 5 * by_state, abs=1e-4)


@given(groups, st.sampled_from([0.5, 0.98, 1.0]))
def test_values_are_the_fixed_point_of_each_states_mean_backup(group, gamma):
    graph = Graph(*([[step[part] for step in episode] for episode in group] for part in (0, 1)))
    every = [step for episode in group for step in episode]
    solved = graph.values(np.array([step[2] for step in every]), gamma)
    values = {step[0]: value for step, value in zip(every, solved, strict=True)}
    for state, value in values.items():
        backups = [
            reward + gamma * (values[episode[place + 1][0]] if episode[place + 1 :] else 0)
            for episode in group
            for place, (own, _, reward) in enumerate(episode)
            if own == state
        ]
        assert value == pytest.approx(mean(backups), abs=1e-9)


@given(groups, st.sampled_from([1e-3, 1e4]), st.sampled_from(["terminated", "truncated"]))
def test_the_rewards_scale_changes_nothing_and_each_states_credit_sums_to_zero(group, scale, end):
    plain = [played(*episode, end=end) for episode in group]
    scaled = [played(*((s, a, r * scale) for s, a, r in episode), end=end) for episode in group]
    assert within_states(scaled) == pytest.approx(credit := within_states(plain), abs=1e-2)
    states = np.array([turn.observation for turn in turns_of(plain)])
    assert [credit[states == state].sum() for state in "abcd"] == pytest.approx([0] * 4, abs=1e-4)


@pytest.mark.parametrize(("cost", "prize"), [(0, 1), (-0.1, 10), (-1, -1)])
def test_a_loop_is_blamed_and_a_cut_is_no_way_out_of_the_costs(cost, prize):
    group = [
        played(("s", "go", cost), ("t", "bump", cost), ("t", "open", prize)),
        played(("s", "go", cost), ("t", "bump", cost), ("t", "stare", cost), end="truncated"),
    ]
    _, bump, opening, _, _, stare = within_states(group)
    assert opening > 0 > stare and opening > bump > stare


def test_the_costs_after_a_cut_never_make_quitting_or_crashing_look_better():
    work = [("s", "work", -0.05), ("t", "work", -0.05), ("u", "work", 0.5), ("v", "work", -0.05)]
    assert within_states([played(*work, end="truncated"), played(("s", "quit", 0))])[0] > 0
    stalling = played(("s", "work", -0.05), ("t", "work", -0.05), end="truncated")
    assert within_states([stalling, played(("s", "crash", -0.1), end="error")])[0] > 0


def test_replies_with_one_action_each_pay_their_own_kl():
    group = [played(("s", "x", 0)), played(("s", "x", 0))]
    rescored(group[0].turns[0], kl_penalties=torch.tensor([0.5]))
    paying, free = credited(group, "graph_gae", lam=0)
    assert free - paying == pytest.approx(0.5)


def test_by_default_a_loop_is_blamed_where_prompts_decide_what_follows():
    group = [played(("s", "bump", 0), ("s", "open", 1)), played(("s", "jump", 0))]
    bump, opening, jump = credited(group, "graph_gae")
    assert opening > bump + 0.1 > jump


def test_episodes_that_all_pay_the_same_until_they_are_cut_teach_nothing():
    group = [
        played(*((s, a, -0.1) for s, a in way), end="truncated") for way in (("sx", "ty", "sy"), ("sy",) * 3)
    ]
    assert not credited(group, "graph").any()


def test_the_environments_name_for_a_state_replaces_the_observation():
    group = [played(("a", "x", 0), ("same", "x", 1)), played(("b", "y", 0), ("same", "y", 0))]
    for turn, state in zip(turns_of(group), ("start", "armed", "start", "idle"), strict=True):
        turn.state = state
    assert within_states(group) == pytest.approx([1, 0, -1, 0], abs=1e-5)


# From each of three states, `on` advances (or slips back, 3 times in 10), and `off` ends with a small prize.
def slippery(draws):
    state = 0
    while True:
        if draws.random() < 0.2:
            yield str(state), "off", 0.3 * state
            return
        following = max(0, state - 1) if draws.random() < 0.3 else state + 1
        yield str(state), "on", 2.0 if following == 3 else -0.1
        if (state := following) == 3:
            return


def solved(gamma):
    values = np.zeros(4)
    for _ in range(500):
        onward = np.array([-0.1, -0.1, 2.0]) + gamma * values[1:]
        worth = {"on": 0.7 * onward + 0.3 * (gamma * values[[0, 0, 1]] - 0.1), "off": 0.3 * np.arange(3)}
        values[:3] = 0.8 * worth["on"] + 0.2 * worth["off"]
    return values, worth


def test_many_visits_overrule_a_wrong_critic_and_give_the_true_values_and_advantages():
    draws, (values, worth) = random.Random(0), solved(0.9)
    group = [played(*slippery(draws), values={"0": 5.0, "1": -3.0}) for _ in range(800)]
    states = [int(turn.observation) for turn in turns_of(group)]
    for turn in turns_of(group):
        turn.state = turn.observation
    true = np.array([worth[t.action][s] - values[s] for t, s in zip(turns_of(group), states, strict=True)])
    assert credited(group, "graph_gae", "value_targets", gamma=0.9) == pytest.approx(values[states], abs=0.06)
    assert np.array_equal(np.sign(within_states(group, 0.9)), np.sign(true))


@given(groups, st.floats(0, 1), st.floats(0, 1), st.integers(0, 9))
def test_where_nothing_merges_the_critics_part_is_gae(group, gamma, lam, seed):
    draws, episodes = random.Random(seed), []
    for number, own in enumerate(group):
        apart = [(f"{number}.{place}", action, reward) for place, (_, action, reward) in enumerate(own)]
        episodes.append(played(*apart, values={step[0]: draws.gauss() for step in apart}))
    options = {"gamma": gamma, "lam": lam}
    gae, targets = (credited(episodes, "gae", field, **options) for field in ("advantages", "value_targets"))
    expected = gae + 0.4 * (np.sqrt(np.mean(gae**2)) or 1) * credited(episodes, "grpo")
    assert credited(episodes, "graph_gae", **options) == pytest.approx(expected, abs=1e-4)
    assert credited(episodes, "graph_gae", "value_targets", **options) == pytest.approx(targets, abs=1e-5)


def test_by_hand_the_critic_is_the_prior_of_a_merged_state():
    values = {"t": 0.2}
    group = [
        played(("a", "x", 0), ("t", "x", 1), values=values),
        played(("b", "x", 0), ("t", "y", 0), values=values),
    ]
    # At λ = 1/2 the critic counts as one visit, so t is worth (0.2 + 1 + 0) / 3.
    targets = credited(group, "graph_gae", "value_targets", gamma=1, lam=0.5)
    assert targets == pytest.approx([0.4, 0.5, 0.4, 0.5])


@pytest.mark.parametrize("history", [True, False])
def test_by_default_progress_that_an_observation_hides_is_not_taken_for_a_loop(history):
    def pressing(times):
        return played(*[("ok", "press", 0)] * times, ("ok", "stop", float(times == 3)), history=history)

    group = [pressing(3), pressing(3), pressing(3), pressing(2)]
    actions = np.array([turn.action for turn in turns_of(group)])
    assert (within_states(group)[actions == "press"] < 0).all()  # as the paper's graph has it
    credit = credited(group, "graph_gae")
    assert credit[2] > 0 > credit[-1]  # the third press, and stopping in its place


def test_by_default_a_step_saved_in_a_group_that_all_succeeds_counts_only_its_discount():
    values = {"s": 0.99, "t": 1.0}
    group = [
        played(("s", "answer", 1), values=values),
        played(("s", "check", 0), ("t", "answer", 1), values=values),
    ]
    assert abs(credited(group, "graph_gae", gamma=0.98)).max() < 0.02


def test_a_group_of_64_episodes_of_200_turns_needs_no_dense_matrix():
    """Its 12,800 states would take 1.3 GB."""
    chains = [[(number, place) for place in range(200)] for number in range(64)]
    values = Graph(chains, chains).values(np.tile(np.eye(200)[-1], 64), 0.98)
    assert values == pytest.approx(np.tile(0.98 ** np.arange(199, -1, -1), 64))
