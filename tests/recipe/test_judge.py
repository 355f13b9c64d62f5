"""Runs with a judge and a simulated user. Each figure is worked out again from the episode files."""

import asyncio
import itertools
import json
import math
from collections import Counter, defaultdict
from statistics import fmean

import numpy as np
import pytest
import torch

import envs
import recipe
from datamodules import Episode, RolloutCallback, Turn
from datamodules.episode import Rollout
from datamodules.judging.figures import judge_figures
from datamodules.judging.judging import Judging
from datamodules.judging.panel import Case, Panel
from datamodules.options import DataOptions
from datamodules.ranks import ALONE
from envs.errors import UserError
from recipe.analysis.results import best_row
from recipe.cli import main
from recipe.commands.compare import _wins_of_b
from tests.support import judges
from tests.support.judges import ChatServer, merit, write_tasks
from tests.support.runs import SMALL_RUN, Run, configured, flags, read_rows, small_run, small_run_args

HERE = "tests.support.judges"
JUDGED = {
    "trainer.max_epochs": 2,
    "model.check_gradient": False,
    "model.lr": 3e-2,
    "phases.sft_epochs": 0,
    "data.group_size": 4,
    "data.val_episodes": 8,
    "data.max_reply_tokens": 2,
    "data.env_workers": 0,
    "data.judge": f"{HERE}.by_merit",
}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Tasks with a user, and no reward."""
    folder = tmp_path_factory.mktemp("judged")
    arguments = {"train": write_tasks(folder / "tasks.jsonl", 100), "user": f"{HERE}.asks_twice"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield JUDGED | {"data.env": {"class_path": "envs.Tasks", "init_args": arguments}}


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory, options):
    judges.calls.clear()
    run = small_run(tiny_model, tmp_path_factory.mktemp("unbroken"), options)
    run.calls = list(judges.calls)
    return run


def merit_of(row):
    return merit([{"role": "assistant", "content": turn["action"]} for turn in row["turns"]])


def win_rate(own, others):
    return fmean((1 + np.sign(merit_of(a) - merit_of(b))) / 2 for a, b in zip(own, others, strict=True))


def groups_in(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["group"]].append(row)
    return list(groups.values())


def test_scores_are_the_last_rewards_and_the_users_words_are_observations(unbroken):
    rows = unbroken.episodes("train-0000")
    for row in rows:
        assert [turn["reward"] for turn in row["turns"]] == [0, merit_of(row)]
        assert row["turns"][1]["observation"] == f"more {row['row']['number']}"
        assert row["judge"] == {"score": merit_of(row), "reasons": [f"<b>merit</b> {merit_of(row)}"]}
    for group in groups_in(rows):
        scores = np.array(list(map(merit_of, group)))
        expected = (scores - scores.mean()) / (scores.std(ddof=1) or 1)
        assert [row["turns"][0]["advantage"] for row in group] == pytest.approx(expected, abs=1e-4)
    task, conversations = unbroken.calls[0]
    assert task == rows[0]["row"] and len(conversations) == 4
    assert [one["role"] for one in conversations[0]] == ["user", "assistant"] * 2
    assert "\\u003cb>merit" in (unbroken.path / "report.html").read_text()


def test_the_win_rate_is_against_the_start_in_both_orders_and_chooses_the_best(unbroken):
    start = unbroken.episodes("val-start")
    expected = {epoch: win_rate(unbroken.episodes(f"val-{epoch:04d}"), start) for epoch in range(2)}
    assert unbroken.metric("val/win_rate") == pytest.approx({-1: 0.5, **expected}) and expected[1] != 0.5
    assert {
        *unbroken.metric("val/return").values(),
        *unbroken.metric("val/judge_order_disagreement").values(),
    } == {0}
    pairs = [pair for _, pair in unbroken.calls if len(pair) == 2]
    assert pairs and all(pair[::-1] in pairs for pair in pairs)
    best = torch.load(unbroken.path / "checkpoints/best.ckpt", weights_only=True)
    assert best["epoch"] == max(expected, key=expected.get)


@pytest.mark.parametrize(("judge_only", "best"), [((1, 1, 1, 1), 2), ((1, 1, 0, 0), 3), ((1, 1), 1)])
def test_the_win_rate_chooses_only_where_there_is_no_reward(judge_only, best):
    rows = [
        {"sft/loss": 1},
        {"sft/loss": 1, "val/win_rate": 0.5},
        {"val/win_rate": 0.9},
        {"val/win_rate": 0.6},
    ]
    rows = [
        row | {"epoch": epoch, "val/judge_only": flag, "val/return": epoch * (not flag) - 0.1 * (epoch == 2)}
        for epoch, (row, flag) in enumerate(zip(rows, judge_only, strict=False))
    ]
    assert best_row(rows)["epoch"] == best


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("grpo", 8, 0)),
        ({"advantages.estimator": "graph_gae", "data.group_size": 2}, ("graph_gae", 2, 1)),
        ({"data.judge": None}, ("graph_gae", 4, 1)),
    ],
)
def test_a_judge_brings_an_estimator_for_relative_scores_unless_one_is_chosen(given, expected):
    usual = {
        "model.base_model": "builtin-tiny",
        "data.judge": JUDGED["data.judge"],
        "phases.critic_warmup_epochs": 1,
    }
    config = configured(["fit", *flags(usual | given)])
    assert (
        config.advantages.estimator,
        config.data.episodes_a_task,
        config.phases.critic_warmup_epochs,
    ) == expected


def test_a_rubric_on_the_command_line_stays_as_it_was_typed():
    given = {"": "envs.Judge", ".url": "http://127.0.0.1/v1", ".model": "m", ".rubric": "Say: {truth}"}
    args = flags({f"data.judge{name}": value for name, value in given.items()})
    assert configured(["fit", "--model.base_model=builtin-tiny", *args]).data.judge.rubric == "Say: {truth}"


def played(*ends):
    """One group, whose messages are their numbers."""
    turns = ([Turn("", "", "", 0.0, [0], [0])] for _ in ends)
    return [
        Episode("t", 0, own, end, messages=[n]) for n, (own, end) in enumerate(zip(turns, ends, strict=True))
    ]


def test_the_order_is_drawn_from_the_seed_and_a_failure_is_unseen_and_earns_the_least():
    def paid(seed):
        judging = Judging(DataOptions(judge=judges.prefers_the_first))
        judging.pay(episodes := played(*["terminated"] * 3, "error"), seed, False, ALONE, lambda *_: None)
        return tuple(episode.total_reward for episode in episodes)

    orders = [paid(str(seed)) for seed in range(40)]
    assert set(orders) == {(*order, -2) for order in itertools.permutations([0, -1, -2])}
    assert orders[:5] == [paid(str(seed)) for seed in range(5)]


def test_an_opponents_mishap_is_no_win_and_a_favourite_place_is_a_tie():
    judging = Judging(DataOptions(judge=judges.prefers_the_first))
    start, now = played("error", "error", "terminated", "terminated"), played(*["terminated"] * 3, "error")
    start[0].spoilt, now[2].messages = True, ["other"]
    judging.match(now, lambda: start, ALONE, lambda *_: None)
    assert [one.verdict.win for one in now] == [None, 1, 0.5, 0] and now[2].verdict.orders == (1, 0)


def test_what_is_not_the_policys_fault_loses_no_match():
    """Or an unchanged policy would fall below 50%, and `best.ckpt` would go to the epoch with no outage."""

    def judge(task, conversations):
        return [math.nan if ["unreadable"] in conversations else 0] * 2

    judging = Judging(DataOptions(judge=judge, max_failure_rate=1))
    start, now = played(*["terminated"] * 3, "error"), played("error", *["terminated"] * 2, "error")
    now[0].spoilt = now[1].spoilt = now[3].spoilt = True  # its user failed, or answered a replay otherwise
    now[2].messages = ["unreadable"]
    with pytest.warns(UserWarning, match="no verdict"):
        judging.match(now, lambda: start, ALONE, lambda *_: None)
    figures = judge_figures(now)
    assert [one.verdict.win for one in now] == [0.5] * 4
    assert (figures["win_rate"], figures["judge_failures"]) == (0.5, 1)
    assert _wins_of_b(judging, Rollout(now[:2]), Rollout(start[:2])) == ([0.5, 0.5], 2)


def test_a_cut_episode_is_not_paid_its_score_again_by_the_critic():
    episodes = played("truncated", "terminated")
    episodes[0].final_context_ids = [0]
    Judging(DataOptions(judge=judges.prefers_the_first)).pay(episodes, "", True, ALONE, lambda *_: None)
    assert episodes[0].verdict.score is not None and episodes[0].final_context_ids is None


def test_cases_are_put_side_by_side_and_again_and_none_twice():
    asked, together = Counter(), asyncio.Barrier(4)

    async def judge(task, conversations):
        asked[number := task["number"]] += 1
        if asked[number] == 1:
            await asyncio.wait_for(together.wait(), 60)
        if number == 1 and asked[1] < 3:
            raise envs.Outage("away")
        return {2: [1, 2] if asked[2] == 3 else None, 3: [1, math.inf]}.get(number, [number, 0])

    panel, cases = Panel(judge, 0.5, 60), [Case({"number": number}, [[], []]) for number in range(4)]
    with pytest.warns(UserWarning, match="no verdict in 1 of 4"):
        *rankings, fault = panel.rank(cases)
    assert [one.scores for one in rankings] == [[0, 0], [1, 0], [1, 2]] and "2 finite numbers" in fault
    assert panel.rank(cases[:3]) == rankings and asked == {0: 1, 1: 3, 2: 3, 3: 3}


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_judge_that_always_fails_stops_the_run_with_the_cause(count):
    with pytest.raises(UserError, match=r"no verdict.*ZeroDivisionError"):
        Panel(lambda task, conversations: 1 / 0, 0.5, 0).rank([Case({"n": n}, [[]]) for n in range(count)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data.group_size": 1}, "data.judge compares episodes of one task"),
        ({"data.judge": "envs.Judge"}, "rubric"),
        ({"data.judge": None, "advantages.estimator": "gae"}, "has no `reward`"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run(tiny_model, tmp_path, options, given, message):
    with pytest.raises(UserError, match=message):
        small_run(tiny_model, tmp_path, options | given)
    assert not list(tmp_path.iterdir())


class Crash(RolloutCallback):
    armed = False

    def on_validation_final(self, trainer, rollout):
        if Crash.armed and trainer.current_epoch == 1:
            Crash.armed = False
            raise UserError("the power went")


def untimed(run):
    return [{name: row[name] for name in row if not name.startswith("time/")} for row in read_rows(run.path)]


def hosted(server, options, secret=""):
    where = {"url": server.url.replace("//", f"//{secret}"), "model": "m"}
    return options | {
        "data.judge": {"class_path": "envs.Judge", "init_args": where | {"rubric": "Please {persona}."}},
        "data.env.user": {"class_path": "envs.SimulatedUser", "init_args": where},
    }


def to_the_judge(server):
    return [json.dumps(request) for request in server.requests if "response_format" in request]


@pytest.mark.guard
def test_a_resume_is_exact_pays_for_no_verdict_twice_and_counts_every_token(tiny_model, tmp_path, options):
    with ChatServer() as server:
        options = hosted(server, options) | {"trainer.callbacks": [{"class_path": f"{__name__}.Crash"}]}
        whole = small_run(tiny_model, tmp_path / "whole", options)
        verdicts, answers = to_the_judge(server), len(server.requests) - len(to_the_judge(server))
        assert sum(whole.metric("hosted/judge_prompt_tokens").values()) == 7 * len(verdicts)
        assert sum(whole.metric("hosted/user_completion_tokens").values()) == 2 * answers
        assert all(row["return"] == (merit_of(row) + 2) / 10 for row in whole.episodes("train-0001"))
        server.requests.clear()
        Crash.armed = True
        with pytest.raises(UserError, match="the power went"):
            small_run(tiny_model, tmp_path / "broken", options)
        resumed = Run(["fit", f"--ckpt_path={next((tmp_path / 'broken').iterdir())}"])
        assert sorted(to_the_judge(server)) == sorted(set(verdicts)) and untimed(resumed) == untimed(whole)
        other = Run(
            ["fit", f"--ckpt_path={whole.path}/checkpoints/previous.ckpt", "--data.judge.rubric=New."]
        )
        assert other.metric("val/changed_after") == {0: 1} and "New." in to_the_judge(server)[-1]
        # The start of RL has played again, and the policy is as it was.
        assert other.episodes("val-0001") == whole.episodes("val-0001")
        weights = (torch.load(run.checkpoint, weights_only=True)["state_dict"] for run in (other, whole))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.guard
def test_check_calls_each_hosted_model_once_and_no_file_holds_a_key(tiny_model, tmp_path, options, capsys):
    with ChatServer() as server:
        options = hosted(server, options, "me:pass4word7x@") | {"data.env_workers": 2}
        teacher = {"class_path": "envs.Hosted", "init_args": {"url": server.url, "model": "teacher"}}
        options |= {
            "data.teacher": teacher,
            "phases.dagger_epochs": 1,
            "data.episodes_per_epoch": 4,
            "data.val_episodes": 1,
            "data.max_reply_tokens": 16,
        }
        main(small_run_args(tiny_model, tmp_path, options, "check"))
        assert len(server.requests) == 3 and "No faults found" in capsys.readouterr().out
        server.requests.clear()
        run = small_run(tiny_model, tmp_path, options | {"data.env_workers": 0})
        labels = sum(request["model"] == "teacher" for request in server.requests)
        assert run.metric("hosted/teacher_prompt_tokens") == {0: 7 * labels}
        assert list(run.metric("val/win_rate")) == [0, 1]
        assert not any(b"pass4word7x" in file.read_bytes() for file in tmp_path.rglob("*.*"))
        server.reply = lambda request: 401
        with pytest.raises(SystemExit):
            main(small_run_args(tiny_model, tmp_path, options | {"data.env_workers": 0}, "check"))
        assert capsys.readouterr().out.count("OPENAI_API_KEY") == 3


@pytest.mark.guard
def test_test_and_compare_give_the_win_rate_on_test_tasks(unbroken, tiny_model, tmp_path, options):
    with pytest.warns(UserWarning, match="has had no RL"):
        before = small_run(tiny_model, tmp_path, options, "test").episodes("test")
    tested = Run(["test", f"--ckpt_path={unbroken.path}"])
    assert tested.metric("test/win_rate") == pytest.approx({-1: win_rate(tested.episodes("test"), before)})
    a, b = (f"{unbroken.path}/checkpoints/{name}.ckpt" for name in ("previous", "last"))
    main(["compare", a, b, "--episodes=8", "--temperature=1", "--split=val", f"--out={tmp_path}/f.json"])
    expected = win_rate(unbroken.episodes("val-0001"), unbroken.episodes("val-0000"))
    figures = json.loads((tmp_path / "f.json").read_text())["win_rate"]
    assert figures["b"] == expected != 0.5 and figures["low"] < 2 * expected - 1 < figures["high"]


@pytest.mark.guard
def test_a_failure_of_the_judge_or_the_user_teaches_nothing(tiny_model, tmp_path, options):
    options = options | {"trainer.max_epochs": 1, "data.max_failure_rate": 1, "data.episodes_per_epoch": 24}
    run = small_run(tiny_model, tmp_path, options | {"data.judge": f"{HERE}.fails_on_odd_tasks"})
    odd = [row for row in run.episodes("train-0000") if row["row"]["number"] % 2]
    assert all(
        "fault" in row["judge"] and row["return"] == round(row["turns"][0]["advantage"], 6) == 0
        for row in odd
    )
    assert run.metric("train/judge_failures") == {0: len(odd) / 4} and 0 < len(odd) < 24
    broken = {
        "data.env.user": f"{HERE}.breaks_on_odd_tasks",
        "data.env_workers": 1,
        "data.parallel_episodes": 2,
    }
    for row in small_run(tiny_model, tmp_path, options | broken).episodes("train-0000"):
        is_odd = bool(row["row"]["number"] % 2)
        assert ("KeyError" in row.get("error", "")) == is_odd == ("advantage" not in row["turns"][0])


def pays_for_long_replies(task, messages):
    return len(messages[-1]["content"]) % 3


@pytest.mark.guard
def test_the_signs_of_gaming_beside_a_real_reward(tiny_model, tmp_path, options):
    options = SMALL_RUN | options | {"data.env.reward": f"{__name__}.pays_for_long_replies"}
    options |= {"data.judge": lambda task, conversations: np.array(list(map(merit, conversations)))}
    options |= {
        "data.max_reply_tokens": 6,
        "data.stop_strings": list("aeiou"),
        "data.save_token_ids": True,
        "data.episodes_per_epoch": 16,
    }
    options |= {"model.base_model": tiny_model, "trainer.default_root_dir": tmp_path, "trainer.max_epochs": 1}
    run = recipe.fit(**options)
    rows = list(map(json.loads, (run.folder / "episodes/train-0000.jsonl").read_text().splitlines()))
    scores = np.array(list(map(merit_of, rows))).reshape(4, 4)
    rewards = np.array([len(row["turns"][-1]["action"]) % 3 for row in rows]).reshape(4, 4)
    lengths = np.array([sum(len(turn["reply_ids"]) for turn in row["turns"]) for row in rows]).reshape(4, 4)
    assert [row["return"] for row in rows] == list((scores + rewards).flat)
    by_score, by_reward = (np.sign(one[:, :, None] - one[:, None]) for one in (scores, rewards))
    centred = ((one - one.mean(1, keepdims=True)).flat for one in (scores, lengths))
    row = run.metrics[-1]
    assert row["train/judge_agreement"] == pytest.approx(
        ((1 + by_score * by_reward) / 2)[by_reward != 0].mean()
    )
    assert row["train/judge_length_correlation"] == pytest.approx(np.corrcoef(*centred)[0, 1], abs=1e-6)
    assert not row["val/judge_only"]
    with pytest.raises(UserError, match=r"given data\.judge as a Python object"):
        recipe.test(ckpt_path=run.folder)
