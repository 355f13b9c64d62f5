"""The verdict on the credit, against its definition and against simulation."""

import itertools

import numpy as np
import pytest

from recipe.analysis import trust
from recipe.analysis.trust import ranking, verdict
from recipe.commands.credit import _summary

EPISODES, TURNS = 16, 4
CLUSTERS = np.repeat(np.arange(EPISODES), TURNS)
COUNT = len(CLUSTERS)
TRUSTED, BETTER, WORSE = "can be trusted", "is better than chance", "worse than chance"

NOISES = {
    "both sides are large on the same turns": lambda draws: (
        draws.normal(size=(2, COUNT)) * abs(draws.standard_cauchy(COUNT))
    ),
    "an episode's turns are alike": lambda draws: (
        draws.standard_t(2, (2, EPISODES))[:, CLUSTERS] + 0.3 * draws.standard_t(2, (2, COUNT))
    ),
    "most turns are 0": lambda draws: draws.standard_cauchy((2, COUNT)) * (draws.random(COUNT) < 0.15),
}


def turns_of(given, forked):
    return [{"advantage": x, "forked_advantage": y} for x, y in zip(given, forked, strict=True)]


def said(given, forked, clusters=CLUSTERS):
    return verdict(turns_of(given, forked), list(clusters))["verdict"]


def test_the_share_is_of_pairs_weighted_by_their_forked_difference():
    draws = np.random.default_rng(0)
    given, forked = draws.integers(4, size=COUNT), draws.integers(-2, 3, size=COUNT)
    pairs = [(a - b, x - y) for (a, x), (b, y) in itertools.combinations(zip(given, forked, strict=True), 2)]
    right = [0.5 if own == 0 else own * truth > 0 for own, truth in pairs]
    expected = np.average(right, weights=[abs(truth) for _, truth in pairs])
    assert ranking(given, forked, CLUSTERS)["share"] == pytest.approx(expected)


def test_many_tasks_take_no_more_rankings_and_keep_their_interval(monkeypatch):
    draws, calls, gini = np.random.default_rng(0), [], trust._gini
    forked = draws.normal(size=400)
    given = forked + draws.normal(size=400)
    monkeypatch.setattr(trust, "_gini", lambda *sides: calls.append(1) or gini(*sides))
    merged = ranking(given, forked, range(400))["interval"]
    assert len(calls) < 400
    monkeypatch.setattr(trust, "MOST_CLUSTERS", 400)
    assert merged == pytest.approx(ranking(given, forked, range(400))["interval"], abs=0.005)


@pytest.mark.guard
@pytest.mark.parametrize("noise", NOISES)
def test_noise_with_heavy_tails_is_rarely_taken_for_credit(noise):
    draws = np.random.default_rng(0)
    verdicts = [said(*NOISES[noise](draws)) for _ in range(400)]
    rates = {words: np.mean([words in one for one in verdicts]) for words in (TRUSTED, BETTER, WORSE)}
    assert rates[TRUSTED] <= 0.01 and sum(rates.values()) <= 0.08


@pytest.mark.guard
def test_good_credit_is_trusted_and_one_turn_never_earns_that_trust():
    draws, unproven = np.random.default_rng(0), 0
    for signal, noise in itertools.product(np.linspace(0, 1, 60), NOISES.values()):
        given, forked = noise(draws)
        given += signal * forked
        if said(given, forked).startswith(("There is not enough evidence", "Too few")):
            unproven += 1
            assert TRUSTED not in said([*given, 1e3], [*forked, 1e3], [*CLUSTERS, EPISODES])
    truths = draws.normal(size=(20, COUNT))
    assert unproven > 40
    assert np.mean([TRUSTED in said(own + draws.normal(size=COUNT), own) for own in truths]) > 0.8
    assert WORSE in said(-truths[0], truths[0])


def test_a_few_turns_that_stand_out_give_no_verdict_and_the_summary_tells_of_an_outlier():
    few = np.isin(np.arange(COUNT), [0, 9, 22]).astype(float)
    assert said(few, few).startswith("Too few tasks")
    given, forked = np.random.default_rng(0).normal(size=(2, COUNT))
    rest = np.corrcoef(given[1:], forked[1:])[0, 1]
    given[0] = forked[0] = 14
    turns = turns_of(given, forked)
    figures = {
        "correlations": float(np.corrcoef(given, forked)[0, 1]),
        "intervals": (0.1, 0.9),
        "ceilings": 0.9,
    }
    found = {"turns": turns, "estimator": "gae", "gamma": 1, "gamma_per": "turn", **verdict(turns, CLUSTERS)}
    first, second = _summary(found | {name: {"advantage": own} for name, own in figures.items()}).splitlines()
    assert "not enough evidence" in first and f"but {rest:.2f} without one turn of the 64" in second
