"""What every environment must do. Subclass `Conformance` as `TestX`, with a `make_env` fixture."""

import math
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

AWKWARD_ACTIONS = (
    "",
    " \n\t",
    "\x00",
    "look\x00around",
    "\\x",
    "\\",
    "\ud800",
    "\x1b[2J\x07",
    "a. b then c, d; e\nf",
    "quit",
    "restart",
    "'\"`$(",
    "{0} %s <|im_end|>",
    "日本語 🙂",
    "word " * 20_000,
)


def run(env, seed, policy, max_turns, split="train"):
    """One episode: its opening, each step's result, and the last `info`."""
    observation, info = env.reset(seed=seed, options={"split": split})
    opening, steps = (observation, info["task"]), []
    for turn in range(max_turns):
        *step, info = env.step(policy(turn))
        steps.append(tuple(step))
        if step[2] or step[3]:
            break
    return opening, steps, info


@contextmanager
def closing(env):
    try:
        yield env
    finally:
        getattr(env, "close", lambda: None)()


def total(steps):
    return sum(step[1] for step in steps)


class Conformance:
    seeds = range(3)  # whole episodes are played on these
    split_seeds = range(20)  # only resets
    max_turns = 30
    random_actions = 30
    idle_scripts = (("",), ("no such action",))  # each is played in a loop; add the environment's own loops

    @pytest.fixture(scope="class")
    @classmethod
    def env(cls, make_env):
        with closing(make_env()) as env:
            yield env

    def expert(self, env):
        return env.expert()

    def solve(self, env, seed):
        return run(env, seed, lambda turn: self.expert(env), self.max_turns)

    def test_a_seed_gives_one_episode_whatever_was_played_before(self, env, make_env):
        forwards = [self.solve(env, seed) for seed in self.seeds]
        with closing(make_env()) as other:
            backwards = [self.solve(other, seed) for seed in reversed(self.seeds)]
        assert [episode[:2] for episode in forwards] == [episode[:2] for episode in reversed(backwards)]

    def test_splits_share_no_task(self, env):
        train, val, test = (
            {env.reset(seed=seed, options={"split": split})[1]["task"] for seed in self.split_seeds}
            for split in ("train", "val", "test")
        )
        assert len(train) > 1
        assert not (train & val or train & test or val & test)

    def test_the_expert_wins(self, env):
        for seed in self.seeds:
            _, steps, info = self.solve(env, seed)
            assert steps[-1][2] and info["success"], f"seed {seed}"

    @pytest.mark.guard
    def test_asking_the_expert_changes_nothing(self, env):
        """As DAgger does: it asks before every step, and plays the policy's reply."""
        moves = []

        def stray(turn):
            advice = self.expert(env)
            moves.append(advice if turn % 2 and advice else "no such action")
            return moves[-1]

        asked = run(env, self.seeds[0], stray, 4)
        assert asked[:2] == run(env, self.seeds[0], moves.__getitem__, 4)[:2]

    def test_idle_invalid_and_looping_play_earns_less_than_the_expert(self, env):
        """P28."""
        seed = self.seeds[0]
        solved = total(self.solve(env, seed)[1])
        for script in self.idle_scripts:
            _, steps, info = run(env, seed, lambda turn, s=script: s[turn % len(s)], self.max_turns)
            assert total(steps) < solved and not info.get("success"), script

    def test_any_string_is_a_safe_action(self, env):
        over = True

        def check(action):
            nonlocal over
            if over:
                env.reset(seed=self.seeds[0], options={"split": "train"})
            observation, reward, terminated, truncated, info = env.step(action)
            assert isinstance(observation, str) and math.isfinite(reward) and isinstance(info, dict)
            over = terminated or truncated

        for action in AWKWARD_ACTIONS:
            check(action)
        shared = settings(max_examples=self.random_actions, suppress_health_check=list(HealthCheck))
        shared(given(st.text())(check))()
