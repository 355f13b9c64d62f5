"""Each algorithm learns a choice that is paid for two turns later."""

import statistics

import pytest

import recipe
from datamodules.episode import turns_of
from datamodules.hooks import RolloutCallback
from modules.model.backbone import CRITIC
from tests.support.runs import ALGORITHMS, ROOT, SMALL_RUN, Run, overlay, slow, small_run

ON_DOORS = {
    "data.env": "tests.support.envs.Doors",
    "data.env.repeats": 12,  # a random model barely notices a single word
    "data.temperature": 0.5,  # at 1, its small frozen head could never be sure of a reply
    "trainer.enable_checkpointing": False,
}


class FlipAdvantages(RolloutCallback):
    def on_rollout_ready(self, trainer, rollout):
        for turn in turns_of(rollout.episodes):
            turn.loss_advantages = -turn.loss_advantages


@pytest.fixture(scope="module")
def guesser(tiny_model, tmp_path_factory):
    """An adapter that names a door and then waits, but picks the door by chance."""
    options = {
        **ON_DOORS,
        "trainer.max_epochs": 1,
        "data.demos": 640,
        "data.minibatch_size": 8,
        "data.val_episodes": 200,
    }
    run = small_run(tiny_model, tmp_path_factory.mktemp("sft"), options)
    assert 0.3 < run.metric("val/success")[0] < 0.6
    return str(run.path / "adapter")


def train(tiny_model, guesser, folder, algorithm, **more):
    options = {
        **overlay(algorithm),
        **ON_DOORS,
        "model.adapter": guesser,
        "model.lr": 5e-4,  # at twice this, REINFORCE overshoots on some seeds
        "model.critic_lr": 1e-3,
        "phases.sft_epochs": 0,
        "trainer.max_epochs": 28,
        "data.episodes_per_epoch": 64,
        "data.minibatch_size": 16,
        "data.val_episodes": 0,
        **more,
    }
    return small_run(tiny_model, folder, options)


def final_success(run):
    return statistics.mean(list(run.metric("train/success").values())[-4:])


def from_scratch(tiny_model, folder, seed, **more):
    """The share of the last three epochs' episodes that succeed, after demonstrations that guess."""
    options = {
        **SMALL_RUN,
        **ON_DOORS,
        "model.base_model": tiny_model,
        "trainer.default_root_dir": str(folder),
        "trainer.max_epochs": 12,
        "data.demos": 320,
        "data.sft_minibatch_size": 8,
        "data.group_size": None,
        "data.episodes_per_epoch": 64,
        "data.minibatch_size": 16,
        "data.val_episodes": 0,
        "data.max_reply_tokens": 2,
    }
    run = recipe.fit(seed_everything=seed, **options | more)
    return statistics.mean(row["train/success"] for row in run.metrics[-3:])


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_the_default_algorithm_learns(tiny_model, tmp_path, seed):
    assert from_scratch(tiny_model, tmp_path, seed) > 0.75  # chance is at most 0.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_default_algorithm_unlearns_when_the_advantages_are_flipped(tiny_model, tmp_path, seed):
    assert from_scratch(tiny_model, tmp_path, seed, **{"trainer.callbacks": [FlipAdvantages()]}) < 0.3


@pytest.mark.guard
@pytest.mark.parametrize(
    "algorithm",
    [slow(name) if name in ("turn_ppo", "mc_ppo", "reinforce", "token_ppo") else name for name in ALGORITHMS],
)
def test_it_learns(tiny_model, guesser, tmp_path, algorithm):
    run = train(tiny_model, guesser, tmp_path, algorithm)
    assert final_success(run) > 0.7  # chance is at most 0.5
    has_critic = algorithm not in ("grpo", "rloo", "gigpo", "graph")
    assert bool(run.agent.backbone.adapter_parameters(CRITIC)) == has_critic
    assert len(run.trainer.optimizers) == 1 + has_critic
    assert (run.episodes("train-0005")[0]["turns"][0]["value"] is not None) == has_critic


@pytest.mark.guard
@pytest.mark.parametrize(
    "algorithm", [name if name in ("turn_ppo", "grpo") else slow(name) for name in ALGORITHMS]
)
def test_it_unlearns_when_the_advantages_are_flipped(tiny_model, guesser, tmp_path, algorithm):
    flipped = {"trainer.callbacks+": f"{__name__}.FlipAdvantages", "trainer.max_epochs": 14}
    run = train(tiny_model, guesser, tmp_path, algorithm, **flipped)
    assert final_success(run) < 0.3


@pytest.mark.slow
def test_turn_ppo_improves_on_sft_in_sokoban(tmp_path):
    run = Run(["fit", f"--config={ROOT}/configs/sokoban_tiny.yaml", f"--trainer.default_root_dir={tmp_path}"])
    _, after_sft, *_, end = run.metric("val/success").values()
    assert end >= max(0.8, after_sft + 0.06)
    assert statistics.mean(list(run.metric("critic/explained_variance").values())[-10:]) > 0.3
