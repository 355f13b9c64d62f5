"""`credit` against values that are found by enumeration, and intervals and ceilings against simulation."""

import json
import random
import statistics

import numpy as np
import pytest
import torch

from datamodules import Episode, Turn
from envs import WebShop
from modules.samplers import LocalSampler
from modules.training.metrics import EpochMetrics
from recipe.analysis.agreement import correlation, correlation_interval
from recipe.analysis.audit import Forked, ceilings
from recipe.analysis.intervals import interval_of
from recipe.analysis.pairing import paired
from recipe.cli import main
from tests.recipe.test_cli import refusal
from tests.recipe.test_exact_mdp import ON_FORKS, true_value
from tests.support.envs import Forks
from tests.support.pages import browser, visit  # noqa: F401
from tests.support.runs import overlay, slow, small_run

GAMMA = 0.5
COLD = ["--phases.critic_warmup_epochs=0"]


class NamedForks(Forks):
    def reset(self, seed=None, options=None):
        return super().reset()[0], {"task": seed}


@pytest.mark.guard
@pytest.mark.parametrize("algorithm", ["turn_ppo", slow("token_ppo")])
def test_forked_values_and_advantages_are_the_true_ones(tiny_model, tmp_path, algorithm):
    options = {
        **overlay(algorithm),
        **ON_FORKS,
        "data.env": f"{__name__}.NamedForks",
        "trainer.max_epochs": 2,
    }
    options |= {"advantages.gamma": GAMMA, "advantages.lam": 0, "trainer.enable_checkpointing": True}
    run = small_run(tiny_model, tmp_path, options)
    main(["credit", str(run.path), "--episodes=3", "--forks=400", f"--out={tmp_path / 'f.json'}"])
    turns, state = json.loads((tmp_path / "f.json").read_text())["turns"], None
    with torch.no_grad():
        values = {name: float(true_value(run.trainer, name, GAMMA)) for name in (*Forks().branches, None)}
    for turn, following in zip(turns, [*turns[1:], {"turn": 1}], strict=True):
        state = Forks.START if turn["turn"] == 1 else state
        assert turn["forked_value"] == pytest.approx(values[state], abs=0.16)
        # With λ = 0, the critic's advantage gives the turn's reward away, and so the branch that it took.
        paid = turn["advantage"] + turn["value"] - GAMMA * following.get("value", 0) * (following["turn"] > 1)
        [(reward, after)] = [branch for branch in Forks().branches[state] if abs(branch[0] - paid) < 1e-4]
        assert turn["forked_advantage"] == pytest.approx(
            reward + GAMMA * values[after] - values[state], abs=0.2
        )
        state = after
    assert len(turns) >= 6 and 'id="credit"' in (run.path / "report.html").read_text()


def audited(run, *options):
    main(["credit", str(run.path), *options])
    return json.loads((run.path / "credit.json").read_text())


def group_size_and_values(rewards, values):
    return [len(rewards) + own for own in values]


def no_credit(rewards):
    return [0.0] * len(rewards)


@pytest.fixture(scope="module")
def on_forks(tiny_model, tmp_path_factory):
    options = {**overlay("turn_ppo"), **ON_FORKS, "data.env": f"{__name__}.NamedForks"}
    options |= {"trainer.max_epochs": 1, "advantages.gamma": GAMMA, "trainer.enable_checkpointing": True}
    return small_run(tiny_model, tmp_path_factory.mktemp("runs"), options)


@pytest.mark.guard
@pytest.mark.parametrize(("algorithm", "gamma"), [("grpo", 1), slow("gigpo", GAMMA), slow("rloo", 1)])
def test_an_estimator_with_no_critic_is_audited_against_its_own_return(on_forks, capsys, algorithm, gamma):
    options = ["--config", overlay(algorithm)["config"], f"--advantages.gamma={GAMMA}"]
    found = audited(on_forks, "--episodes=6", "--forks=80", *options)
    firsts = [turn for turn in found["turns"] if turn["turn"] == 1]
    with torch.no_grad():
        values = {one: float(true_value(on_forks.trainer, Forks.START, one)) for one in (1, GAMMA)}
    assert len({turn["task"] for turn in firsts}) == len(firsts) == 6
    mean = statistics.fmean(turn["forked_value"] for turn in firsts)
    assert mean == pytest.approx(values[gamma], abs=0.15)
    # After `left` and `right` the rewards are far apart, and the first turn sees them through the discount.
    seconds = [turn for turn in found["turns"] if turn["turn"] == 2]
    for first, second in zip(firsts, seconds, strict=True):
        reward = float(second["forked_value"] < 0)
        worth = reward + gamma * second["forked_value"]
        assert first["forked_advantage"] == pytest.approx(worth - first["forked_value"])
    assert {turn["value"] for turn in found["turns"]} == {None} == {found["correlations"]["value"]}
    (low, high), ceiling = found["intervals"]["advantage"], found["ceilings"]["advantage"]
    assert low < found["correlations"]["advantage"] < high and 0.9 < ceiling < 1
    assert (found["estimator"], found["gamma"]) == (algorithm, gamma)
    assert f"(95% interval {low:.2f} to {high:.2f})" in found["summary"] in capsys.readouterr().out


@pytest.mark.guard
def test_a_run_with_no_critic_is_audited_from_its_adapter_too(tiny_model, tmp_path, capsys):
    options = {**overlay("gigpo"), **ON_FORKS, "data.env": f"{__name__}.NamedForks", "trainer.max_epochs": 1}
    run = small_run(tiny_model, tmp_path, options)
    found = audited(run, "--episodes=2", "--forks=2")
    assert (found["gamma"], found["gamma_per"], found["intervals"]["advantage"]) == (0.95, "turn", None)
    assert "5 independent tasks" in found["summary"] and found["ranking"]["interval"] is None
    with_critic = ["credit", str(run.path), "--config", overlay("turn_ppo")["config"]]
    assert "critic" in refusal(capsys, with_critic)


@pytest.mark.guard
def test_a_critics_estimator_gets_whole_groups_and_a_replay_takes_no_model_pass(on_forks, monkeypatch):
    prompts, sample = [], LocalSampler.sample
    monkeypatch.setattr(LocalSampler, "sample", lambda *args: prompts.append(len(args[1])) or sample(*args))
    options = [f"--advantages.estimator={__name__}.group_size_and_values", "--data.group_size=4"]
    options += ["--data.env=tests.support.envs.Doors", "--data.env.delay=4"]
    found = audited(on_forks, "--episodes=3", "--forks=1", *options)
    assert [turn["advantage"] - turn["value"] for turn in found["turns"]] == pytest.approx([4] * 3 * 5)
    assert prompts[-10:] == [3 * 4] * 5 + [3 * left for left in (5, 4, 3, 2, 1)]
    assert "no turn better or worse" in found["summary"] and found["correlations"]["advantage"] is None


@pytest.mark.guard
def test_the_report_shows_what_is_known_and_opens_an_older_audit(on_forks, visit):  # noqa: F811
    def shown():
        page = visit(on_forks.path / "report.html").locator("#credit")
        return page.locator("figcaption").all_text_contents(), page.inner_text()

    found = audited(
        on_forks, "--episodes=5", "--forks=3", f"--advantages.estimator={__name__}.no_credit", *COLD
    )
    [caption], text = shown()
    assert caption.endswith(f"correlation –, ceiling {found['ceilings']['advantage']:.2f}")
    assert "every turn the same credit" in found["verdict"] in text
    found = audited(on_forks, "--episodes=5", "--forks=1")
    assert "({:.2f} to {:.2f})".format(*found["intervals"]["advantage"]) in shown()[0][1]
    assert "--forks=2" in found["summary"] and found["ceilings"] == {"value": None, "advantage": None}
    older = {key: found[key] for key in ("format", "policy", "forks", "turns", "correlations")}
    (on_forks.path / "credit.json").write_text(json.dumps(older))
    main(["report", str(on_forks.path)])
    assert shown()[0][1].endswith(f"correlation {found['correlations']['advantage']:.2f}")


def fair_walks(draws, count, forks, turns=12, top=6):
    """Each pays 1 at the top and 0 at the bottom, so a place's value is its share of the way up.

    Returns them with their forks, and each one's true values and advantages.
    """
    forked, truths = [], []
    for group in range(count):
        places = [draws.integers(1, top)]
        while 0 < places[-1] < top and len(places) <= turns:
            places.append(places[-1] + 2 * draws.integers(2) - 1)
        values, won = np.array(places[:-1]) / top, float(draws.random() < places[-1] / top)
        earned = [(draws.random(forks) < value).astype(float) for value in values]
        forked.append(Forked(Episode("", group), np.full(len(values), won), np.ones(len(values)), earned))
        truths.append({"value": values, "advantage": np.diff([*values, won])})
    return forked, truths


@pytest.mark.parametrize("forks", [3, slow(2), slow(8)])
def test_the_ceiling_is_what_the_truth_scores_against_the_forks(forks):
    forked, truths = fair_walks(np.random.default_rng(0), 250, forks)
    for kind, ceiling in ceilings(forked).items():
        measured = np.concatenate([one.figures(one.earned)[kind] for one in forked])
        scored = correlation(np.concatenate([truth[kind] for truth in truths]), measured)
        assert ceiling == pytest.approx(scored, abs=0.05) and scored < 0.9


@pytest.mark.guard
def test_a_correlations_interval_covers_the_truth_though_an_episodes_turns_are_dependent():
    draws, episodes = np.random.default_rng(0), []
    for one, truth in zip(*fair_walks(draws, 3200, 8), strict=True):
        measured, noise = one.figures(one.earned), draws.normal(0, 0.2, len(one.earned))
        value = truth["value"] + noise[0], measured["value"]  # a critic that misjudges whole tasks
        episodes.append(np.array([value, (truth["advantage"] + noise, measured["advantage"])]))
    truths, covered = [correlation(*pair) for pair in np.concatenate(episodes, -1)], []
    for first in range(0, len(episodes), 16):
        own = episodes[first : first + 16]
        clusters = [number for number, one in enumerate(own) for _ in range(one.shape[-1])]
        intervals = [correlation_interval(*pair, clusters) for pair in np.concatenate(own, -1)]
        covered.append([low <= truth <= high for truth, (low, high) in zip(truths, intervals, strict=True)])
    assert all(0.9 < rate < 0.99 for rate in np.mean(covered, 0))


def test_no_figure_is_made_of_rounding_or_of_too_few_tasks():
    rising = [0.0, 2.0, 1.0, 4.0, 3.0]
    assert correlation(rising, [0.3, 0.1 + 0.2, 0.3, 0.3, 0.3]) is None
    assert correlation_interval(rising, rising, "abcde") == pytest.approx((1, 1))
    assert correlation_interval(rising, rising, "abcdd") is None
    assert correlation_interval(rising, [0, 0, 0, 1, 0], "abcde") is None


@pytest.mark.guard
def test_what_cannot_be_audited_is_refused_and_a_run_ends_with_its_gain(tiny_model, tmp_path, capsys):
    run = small_run(tiny_model, tmp_path, {"data.env": "tests.support.stopping.Restless"})
    gain = run.metric("val/return")[3] - run.metric("val/return")[0]
    assert f"paired on 4 validation tasks, with 95% intervals: return {gain:+.3f}" in capsys.readouterr().out
    assert run.metric("critic/explained_return").keys() == {1, 2, 3}
    assert "Restless does not replay" in refusal(capsys, ["credit", str(run.path), "--episodes=2"])
    assert "has not been trained" in refusal(capsys, ["credit", str(run.path / "checkpoints" / "sft.ckpt")])


@pytest.mark.guard
def test_intervals_over_clusters_cover_the_truth_where_those_over_tasks_do_not():
    draws, covered = random.Random(0), {True: [], False: []}
    for _ in range(150):
        chances = [draws.choice([0.1, 0.9]) for _ in range(20)]
        won = [
            (str(n), draws.random() < chance) for n, chance in enumerate(chances) for _ in range(4 + n % 9)
        ]
        for named in covered:
            episodes = [
                Episode(
                    "", n, [Turn("", "", "", float(w), [], [])], success=w, cluster=name if named else None
                )
                for n, (name, w) in enumerate(won)
            ]
            (metrics := EpochMetrics()).episodes("val", episodes)
            rows = [
                [
                    {"task": "", "group": e.group, "end": "", "return": side * e.success, "success": 0}
                    | ({"cluster": e.cluster} if named else {})
                    for e in episodes
                ]
                for side in (0, 1)
            ]
            gain, row = paired(*rows)["return"], metrics.compute()
            intervals = (
                interval_of(row, "val/return"),
                interval_of(row, "val/success"),
                (gain["low"], gain["high"]),
            )
            covered[named].append([low <= 0.5 <= high for low, high in intervals])
    rates = {named: list(map(statistics.fmean, zip(*each, strict=True))) for named, each in covered.items()}
    assert all(0.89 < rate < 0.995 for rate in rates[True]) and max(rates[False]) < 0.75


def test_a_webshop_goals_cluster_is_its_product():
    shop, clusters = WebShop(catalogue="builtin"), {}
    for split in ("train", "val"):
        infos = [shop.reset(seed=seed, options={"split": split})[1] for seed in range(20)]
        clusters[split] = {info["cluster"] for info in infos}
        assert clusters[split] == {info["task"].partition("-")[0] for info in infos}
    assert not clusters["train"] & clusters["val"]
