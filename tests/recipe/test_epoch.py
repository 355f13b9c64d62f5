"""What callbacks and strategies may do to an epoch, and what an epoch does when its rewards teach nothing."""

import statistics
import warnings
from dataclasses import FrozenInstanceError

import pytest
import torch
from lightning.pytorch import Trainer

from datamodules import RolloutCallback, RolloutDataModule, Strategy
from envs import UserError
from modules import Agent
from modules.algorithm.credit import Credit
from recipe.callbacks import KL, Advantages, Phases
from tests.recipe.test_advantages import credit, episode_of
from tests.recipe.test_phases import changed, role
from tests.support.envs import Doors, Forks
from tests.support.models import rescored
from tests.support.runs import overlay, slow, small_run

RL = {"phases.sft_epochs": 0, "phases.critic_warmup_epochs": 0, "trainer.max_epochs": 2}
ON_FORKS = {**RL, "data.env": "tests.support.envs.Forks"}


def with_callback(kind):
    return {"trainer.callbacks+": f"{__name__}.{kind.__name__}"}


class Dropping(RolloutCallback):
    """Drops the first episode of each group of four, in whichever way a subclass says."""

    def __init__(self):
        self.dropped, self.trained_on, self.first_drifts = [], [], []

    def choose(self, rollout):
        self.dropped += rollout.episodes[::4]
        return rollout.episodes[::4]

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.trained_on += batch.episodes
        if batch_idx == 0:
            self.first_drifts.append(agent.metrics.compute()["policy/approx_kl"])


class ByNewList(Dropping):
    def on_rollout_scored(self, trainer, rollout):
        chosen = self.choose(rollout)
        rollout.episodes = [episode for episode in rollout.episodes if episode not in chosen]


class WhenPlayed(Dropping):
    def on_episodes_played(self, trainer, rollout):
        for episode in self.choose(rollout):
            rollout.episodes.remove(episode)


@pytest.mark.parametrize("kind", [ByNewList, WhenPlayed])
def test_dropped_episodes_leave_the_update_and_their_groups_baseline(tiny_model, tmp_path, kind):
    options = {**overlay("rloo"), **ON_FORKS, **with_callback(kind), "data.group_size": 4, "kl.coef": 0}
    run = small_run(tiny_model, tmp_path, options | {"data.val_episodes": 0, "model.dtype": "bfloat16"})
    watch = run.callback(kind)
    assert (len(watch.dropped), len(watch.trained_on)) == (4, 12) and not {*watch.dropped} & {
        *watch.trained_on
    }
    assert watch.first_drifts == [0, 0]
    left = run.episodes("train-0000")
    for episode in left:
        others = [
            other["return"] for other in left if other["group"] == episode["group"] and other is not episode
        ]
        assert len(others) == 2
        assert episode["turns"][0]["advantage"] == pytest.approx(episode["return"] - statistics.mean(others))


class PayingNaN(RolloutCallback):
    def on_episodes_played(self, trainer, rollout):
        rollout.episodes[0].turns[0].reward = float("nan")


def test_an_episode_that_a_callback_pays_no_number_is_a_failure(tiny_model, tmp_path):
    with pytest.warns(UserWarning, match="1 of 8 episodes failed"):
        run = small_run(tiny_model, tmp_path, {**ON_FORKS, **with_callback(PayingNaN)})
    first, *others = run.episodes("train-0000")
    assert first["end"] == "error" and first["return"] <= min(0, *(other["return"] for other in others))


class DropAll(RolloutCallback):
    def on_rollout_scored(self, trainer, rollout):
        rollout.episodes.clear()


def test_an_epoch_whose_episodes_are_all_dropped_takes_no_step(tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, {**ON_FORKS, **with_callback(DropAll)})
    assert run.agent.backbone.policy_version == 0 and not run.agent.critic.calibrated


def pay(rollout):
    for episode in rollout.episodes:
        episode.turns[-1].reward += 5 + len(episode.turns[0].reply) / 100


class Judge(RolloutCallback):
    def on_episodes_played(self, trainer, rollout):
        pay(rollout)


class JudgeInTwoHooks(RolloutCallback):
    def on_rollout_scored(self, trainer, rollout):
        pay(rollout)

    on_rollout_evaluated = on_rollout_scored


@pytest.mark.parametrize("kind", [Judge, JudgeInTwoHooks])
def test_a_judges_reward_is_in_every_figure_and_file(tiny_model, tmp_path, kind):
    run = small_run(tiny_model, tmp_path, {**RL, **with_callback(kind)})
    for split in ("train", "val"):
        returns = [episode["return"] for episode in run.episodes(f"{split}-0001")]
        assert 5 <= run.metric(f"{split}/return")[1] == pytest.approx(statistics.mean(returns))
    assert run.episodes("train-0000")[0]["turns"][-1]["value"] > 4
    returns = {epoch: value for epoch, value in run.metric("val/return").items() if epoch >= 0}
    assert torch.load(run.path / "checkpoints" / "best.ckpt")["epoch"] == max(returns, key=returns.get)


class LateJudge(RolloutCallback):
    def on_rewards_final(self, trainer, rollout):
        pay(rollout)


def test_a_reward_that_comes_after_the_advantages_is_warned_of(tiny_model, tmp_path):
    with pytest.warns(UserWarning, match="changed rewards in on_rewards_final.*Use on_episodes_played"):
        small_run(tiny_model, tmp_path, {**RL, "trainer.max_epochs": 1, **with_callback(LateJudge)})


def group_with_penalties(rewards, penalties):
    episodes = [episode_of([reward], [[0.3 * index]]) for index, reward in enumerate(rewards)]
    for episode, penalty in zip(episodes, penalties, strict=True):
        rescored(episode.turns[0], kl_penalties=torch.tensor([penalty]))
    return episodes


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [1e-3, 0, -1e-3]),
        ("gigpo", [2e-3, 0, -2e-3]),  # once for the episode, and once for the shared observation
        ("rloo", [1.5e-3, 0, -1.5e-3]),
        ("gae", [-1e-3, -2e-3, -3e-3]),
        ("monte_carlo", [-1e-3, -2e-3, -3e-3]),
    ],
)
def test_equal_rewards_teach_nothing_but_the_kl_term_at_its_own_scale(estimator, whiten, expected):
    episodes = group_with_penalties([0.35] * 3, [1e-3, 2e-3, 3e-3])
    Credit(estimator, whiten=whiten).assign(episodes, "turn")
    assert [credit(episode, "loss_advantages")[0] for episode in episodes] == pytest.approx(
        expected, abs=1e-8
    )


def test_rewards_that_differ_are_standardised_with_their_kl():
    episodes = group_with_penalties([0.0, 1.0, 1.0], [0.1, 0.2, 0.0])
    Credit("grpo").assign(episodes, "turn")
    paid = [-0.1, 0.8, 1.0]
    expected = [(one - statistics.mean(paid)) / statistics.stdev(paid) for one in paid]
    assert [credit(episode)[0] for episode in episodes] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "algorithm", ["turn_ppo", "grpo", slow("mc_ppo"), slow("reinforce"), slow("token_ppo")]
)
def test_where_every_reward_is_0_the_policy_stays_put_and_the_run_says_why(
    tiny_model, tmp_path, capsys, algorithm
):
    options = {**overlay(algorithm), **ON_FORKS, "data.env.pay": 0.0, "trainer.max_epochs": 3}
    run = small_run(tiny_model, tmp_path, options)
    weights = run.agent.state_dict()
    assert not changed(role(weights, "policy"), role(weights, "reference"))
    assert set(run.metric("policy/grad_norm").values()) == {0} and not run.metric("critic/explained_variance")
    assert "nothing to learn from in 3 of its 3 epochs" in "\n".join(
        capsys.readouterr().out.splitlines()[-4:]
    )


def by_hand(source, *callbacks, env=Forks):
    agent = Agent(source, quantization="none", lora_rank=4, lr=1e-3)
    data = RolloutDataModule(env, episodes_per_epoch=4, group_size=1, val_episodes=0, max_reply_tokens=2)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **quiet).fit(agent, data)
    return agent


@pytest.mark.parametrize("missing", [Phases, KL, Advantages])
def test_a_trainer_built_by_hand_says_which_callback_it_lacks(tiny_model, monkeypatch, missing):
    monkeypatch.delattr("modules.model.loading.load_base")
    with pytest.raises(UserError, match=rf"lacks the callback {missing.__name__}\(\)"):
        by_hand(tiny_model, *(kind() for kind in (Phases, KL, Advantages) if kind is not missing))


class Tasks(RolloutCallback):
    def __init__(self):
        self.seen = []

    def on_rollout_ready(self, trainer, rollout):
        self.seen += [episode.task for episode in rollout.episodes]


@pytest.mark.guard
def test_a_trainer_built_by_hand_works_with_its_callbacks_in_any_order(tiny_model):
    weights, tasks = [], Tasks()
    for order in (1, -1):
        torch.manual_seed(0)
        weights.append(by_hand(tiny_model, *[Phases(), KL(0.5), Advantages()][::order]).state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    by_hand(tiny_model, Phases(), KL(), Advantages(), tasks, env=Doors)
    assert len(set(tasks.seen)) == 8


class Growing(Strategy):
    """Half of the planned groups in its first epoch, and twice as many in each later one."""

    def __init__(self):
        self.groups = 4

    def play(self, epoch):
        episodes = epoch.play(epoch.new_tasks(self.groups - 1)) + epoch.play(epoch.new_tasks(1))
        self.groups *= 2
        return episodes

    def state_dict(self):
        return {"groups": self.groups}

    def load_state_dict(self, state):
        self.groups = state["groups"]


class Served(RolloutCallback):
    def __init__(self):
        self.sizes = []

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.sizes.append(len(batch.episodes))


@pytest.mark.guard
def test_a_strategy_may_give_fewer_episodes_or_more_and_resumes_exactly(tiny_model, tmp_path):
    options = {
        "phases.critic_warmup_epochs": 0,
        "data.strategy": f"{__name__}.Growing",
        **with_callback(Served),
    }
    whole = small_run(tiny_model, tmp_path, options)
    assert whole.callback(Served).sizes[4:] == [2, 2, 4, 4, 8, 8]
    assert (
        len({episode["task"] for epoch in range(4) for episode in whole.episodes(f"train-000{epoch}")}) == 44
    )
    stopped = small_run(tiny_model, tmp_path, options | {"trainer.max_epochs": 3})
    resumed = small_run(tiny_model, tmp_path, options | {"ckpt_path": stopped.checkpoint})
    assert not changed(whole.agent.state_dict(), resumed.agent.state_dict())


class Leaking(Strategy):
    def play(self, epoch):
        return epoch.play(epoch.tasks_on([0]))


def test_a_strategy_cannot_train_on_held_out_seeds(tiny_model, tmp_path):
    with pytest.raises(UserError, match="Seed 0 is held out"), warnings.catch_warnings(action="ignore"):
        small_run(tiny_model, tmp_path, {**RL, "data.strategy": f"{__name__}.Leaking"})


class BrokenJudge(RolloutCallback):
    def on_rollout_scored(self, trainer, rollout):
        for episode in rollout.episodes:
            episode.turns[0].reward = None


def test_a_judge_that_pays_no_number_stops_the_run(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"8 of 8 episodes failed.*A callback made a reward None"):
        small_run(tiny_model, tmp_path, {**RL, **with_callback(BrokenJudge)})


def test_a_second_callback_for_a_step_is_refused(tiny_model):
    with pytest.raises(UserError, match="a second Advantages"):
        by_hand(tiny_model, Phases(), KL(), Advantages(), Advantages())


@pytest.mark.parametrize(
    ("part", "option"), [("lightning_module", "clip"), ("datamodule", "max_turns"), ("datamodule", "options")]
)
def test_a_callback_that_sets_an_option_is_told_that_it_cannot(tiny_model, part, option):
    class Setting(RolloutCallback):
        def on_fit_start(self, trainer, agent):
            with pytest.raises(FrozenInstanceError):
                setattr(getattr(trainer, part).options, option, 1)
            setattr(getattr(trainer, part), option, 1)

    with pytest.raises(UserError, match=f"{option} cannot be changed in a run"):
        by_hand(tiny_model, Phases(), KL(), Advantages(), Setting())


class OnlyWithAdvantages(RolloutCallback):
    def on_rollout_ready(self, trainer, rollout):
        rollout.episodes = [one for one in rollout.episodes if one.turns[0].loss_advantages.any()]


def test_a_filter_on_advantages_leaves_sft_alone(tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, {"trainer.max_epochs": 1, **with_callback(OnlyWithAdvantages)})
    assert len(run.episodes("train-0000")) == 16 and run.agent.backbone.policy_version == 4


class LateMeddling(RolloutCallback):
    def on_rollout_ready(self, trainer, rollout):
        with pytest.raises(UserError, match="values are in its `scores`"):
            rollout.episodes[0].turns[0].values = torch.ones(1)
        pay(rollout)
        rollout.episodes = rollout.episodes[:3]


@pytest.mark.filterwarnings("ignore:A callback")
def test_what_a_callback_does_after_the_advantages_changes_no_figure(tiny_model, tmp_path):
    options = {**ON_FORKS, "trainer.max_epochs": 1, "data.val_episodes": 0}
    plain, meddled = (
        small_run(tiny_model, tmp_path, options | more) for more in ({}, with_callback(LateMeddling))
    )
    assert meddled.metric("train/episodes_played") == {0: 8}
    assert meddled.metric("train/return") == plain.metric("train/return")


class Nine(Strategy):
    def play(self, epoch):
        return epoch.play(epoch.new_tasks(9))


def test_a_strategys_episodes_are_shared_evenly_among_the_steps(tiny_model, tmp_path):
    options = {**RL, "trainer.max_epochs": 1, "data.minibatch_size": 2, "data.strategy": f"{__name__}.Nine"}
    assert small_run(tiny_model, tmp_path, options | with_callback(Served)).callback(Served).sizes == [
        3,
        2,
        2,
        2,
    ]


class OwnAdvantages(RolloutCallback):
    def on_rewards_final(self, trainer, rollout):
        for episode in rollout.episodes:
            episode.turns[0].loss_advantages = torch.ones(1)


def test_a_run_that_learns_from_a_callbacks_advantages_does_not_say_that_it_had_nothing(
    tiny_model, tmp_path, capsys, recwarn
):
    options = {**ON_FORKS, "data.env.pay": 0.0, "trainer.max_epochs": 3, **with_callback(OwnAdvantages)}
    run = small_run(tiny_model, tmp_path, options)
    assert min(run.metric("policy/grad_norm").values()) > 0
    assert set(run.metric("policy/nothing_to_learn").values()) == {0}
    assert "nothing to learn" not in capsys.readouterr().out + "".join(str(one.message) for one in recwarn)
