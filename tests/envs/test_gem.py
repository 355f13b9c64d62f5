import math
import random
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from envs import GEM, UserError
from tests.support.conformance import Conformance, run
from tests.support.runs import ROOT, small_run

# Not importorskip: importing gem outside the adapter would reconfigure logging for every test.
pytestmark = pytest.mark.skipif(not find_spec("gem"), reason="needs the gem extra")

GUESS = "game:GuessTheNumber-v0-easy"
GAMES = "tests.envs.gem_games"


class TestGuessTheNumber(Conformance):
    idle_scripts = (*Conformance.idle_scripts, ("\\boxed{11}",))

    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls):
        return lambda: GEM(GUESS)

    def expert(self, env):
        return f"It must be \\boxed{{{env.env.game_number}}}."


class TestRegisteredByTheUser(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls):
        return lambda: GEM("test:Dice", module=GAMES)


@pytest.mark.guard
def test_it_trains_through_fit(tiny_model, tmp_path):
    options = {"data.env": "envs.GEM", "data.env.id": GUESS, "phases.sft_epochs": 0, "trainer.max_epochs": 2}
    fit = small_run(tiny_model, tmp_path, {**options, "data.episodes_per_epoch": 4, "data.val_episodes": 2})
    played = fit.episodes("train-0001")
    assert [(episode["end"], episode["return"]) for episode in played] == [("terminated", -0.1)] * 4
    assert played[0]["turns"][0]["observation"].endswith("start the game.\nEnter your next guess.")
    assert math.isfinite(fit.metric("policy/loss")[1])


@pytest.mark.parametrize(
    ("id", "actions"),
    [
        ("game:Game2048-v0-easy", ["\\boxed{left}", "\\boxed{up}", "\\boxed{right}", "\\boxed{down}"]),
        ("game:Minesweeper-v0-easy", ["\\boxed{reveal 2 2}", "\\boxed{flag 0 0}"]),
        ("test:Dice", ["", "", ""]),
    ],
)
def test_interleaved_instances_play_the_episodes_that_they_would_alone(id, actions):
    """These games draw from the global generators in their steps."""
    seeds = (0, 1, 0)
    envs = [GEM(id, module=GAMES) for _ in seeds]
    alone = [run(envs[0], seed, actions.__getitem__, len(actions))[1] for seed in seeds]
    for env, seed in zip(envs, seeds, strict=True):
        env.reset(seed=seed)
    turns = [[env.step(action)[:4] for env in envs] for action in actions]
    assert [list(steps) for steps in zip(*turns, strict=True)] == alone
    assert alone[0] == alone[2] != alone[1]


def test_the_callers_random_state_is_left_alone():
    GEM(GUESS)  # whatever the import draws
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    run(GEM(GUESS), 5, lambda turn: "\\boxed{1}", 2)
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


def test_the_prefix_and_the_suffix_surround_each_observation():
    env = GEM("test:Dice", module=GAMES)
    assert env.reset(seed=0)[0] == f"dice\nrules\n{env.expert()}"
    assert env.step("")[0] == f"dice\nnext\n{env.expert()}"


def test_an_expert_that_draws_leaves_the_games_draws_alone():
    env = GEM("test:Musing", module=GAMES)
    assert run(env, 0, lambda turn: env.expert(), 3) == run(env, 0, lambda turn: "", 3)


def test_partial_credit_at_the_turn_limit_is_no_success():
    env = GEM(GUESS, env_args={"max_turns": 1})
    env.reset(seed=0)
    near = env.env.game_number - 1 or 2
    assert env.step(f"\\boxed{{{near}}}")[1:] == (pytest.approx(8 / 9), True, True, {"success": False})


def test_a_generated_question_keeps_its_seed_over_many_resets():
    env = GEM("rg:chain_sum", env_args={"size": 3})
    assert len({env.reset(seed=0)[0] for _ in range(8)}) == 1
    assert env.step(f"So \\boxed{{{env.env.data['answer']}}}")[1:] == (1.0, True, True, {"success": True})


def test_there_is_an_expert_only_where_the_environment_has_one():
    assert not hasattr(GEM(GUESS), "expert")


def test_an_environment_that_runs_replies_with_no_sandbox_needs_consent():
    with pytest.raises(UserError, match=r"no sandbox.*allow_unsandboxed"):
        GEM("rg:countdown")
    assert "target" in GEM("rg:countdown", allow_unsandboxed=True).reset(seed=0)[0].lower()


def test_code_tasks_need_gems_sandbox():
    rows = pytest.importorskip("datasets").Dataset.from_list([{"problem": "Print 1.", "tests": "{}"}])
    with pytest.raises(UserError, match="sandbox_type: bwrap"):
        GEM("code:Taco8k", env_args={"dataset": rows})
    with closing(GEM("code:Taco8k", env_args={"dataset": rows, "sandbox_type": "bwrap"})) as env:
        assert env.reset(seed=0)[0] == "Print 1."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "game:GuessTheNumber-v0"}, f"not found in registry. Similar ids: .*{GUESS}"),
        ({"id": GUESS, "module": "no_such_module"}, "No module named 'no_such_module'"),
        ({"id": "test:Dice", "module": GAMES, "env_args": {"sides": 1}}, "unexpected keyword argument"),
    ],
)
def test_mistakes_are_named_by_the_constructor(arguments, message):
    with pytest.raises(UserError, match=message):
        GEM(**arguments)


def test_an_observation_that_is_not_text_stops_the_run():
    with pytest.raises(UserError, match="not a text environment: its observation is a dict"):
        GEM("test:Picture", module=GAMES).reset(seed=0)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gem", None)
    with pytest.raises(UserError, match="EXTRAS=gem"):
        GEM(GUESS)


@pytest.mark.guard
def test_loading_gem_does_not_turn_on_every_librarys_logging():
    script = f"import envs, logging; envs.GEM({GUESS!r}); print(logging.root.handlers, logging.root.level)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[] 30\n"
