"""Faults in training: losses that are not finite, memory that runs out, and signs of collapse."""

import math
import warnings

import pytest
import torch

from datamodules.sampling import Prompt, SamplingSettings
from envs.errors import UserError
from modules import LocalSampler
from modules.model.backbone import CRITIC, POLICY
from recipe.callbacks import Health
from recipe.cli import main
from tests.modules.test_learner import scored_rollout
from tests.support.models import assert_same_gradient, make_agent, random_episodes, take_gradients
from tests.support.runs import small_run, small_run_args


def limit_memory(agent, tokens, after=0):
    """A pass over more than `tokens` fails, once `after` passes have gone through."""
    passes = []

    def allocate(_, inputs):
        passes.append(inputs[0].numel())
        if passes[-1] > tokens and len(passes) > after:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    agent.backbone.causal_lm.get_input_embeddings().register_forward_pre_hook(allocate)


@pytest.mark.parametrize(
    ("step", "adapter"), [("imitate", POLICY), ("improve_policy", POLICY), ("fit_critic", CRITIC)]
)
def test_out_of_memory_in_mid_minibatch_gives_the_same_gradient_and_metrics(tiny_model, step, adapter):
    results = []
    for limited in (False, True):
        torch.manual_seed(0)
        agent = make_agent(tiny_model, micro_batch_tokens=100)
        rollout = scored_rollout(agent, drift=0.2, episodes=random_episodes(16))
        if limited:
            limit_memory(agent, 50, after=1)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            getattr(agent.learner, step)(rollout.episodes, *[rollout] * (step == "improve_policy"))
        assert any("Going on with model.micro_batch_tokens=" in str(w.message) for w in warned) == limited
        results.append((take_gradients(agent, adapter), agent.metrics.compute()))
    assert_same_gradient(results[1][0], results[0][0])
    assert results[1][1] == pytest.approx(results[0][1], abs=1e-5)


@pytest.mark.slow
def test_a_turn_that_cannot_fit_names_the_options_that_help(tiny_model):
    agent = make_agent(tiny_model)
    limit_memory(agent, 5)
    with (
        pytest.warns(UserWarning),
        pytest.raises(UserError, match=r"even one turn.*activation_checkpointing"),
    ):
        agent.learner.imitate(random_episodes())
    with pytest.warns(UserWarning), pytest.raises(UserError, match=r"even one turn.*data.max_context_tokens"):
        agent.sampler.sample([Prompt([50] * 20, 0)], SamplingSettings(1.0, 4, frozenset()))


def test_out_of_memory_in_a_rollout_gives_the_same_replies(tiny_model):
    agent, settings = (
        make_agent(tiny_model, sampler=LocalSampler(1000)),
        SamplingSettings(1.0, 4, frozenset()),
    )
    prompts = [Prompt([50 + seed] * 40, seed) for seed in range(10)]
    with agent.sampler.session():
        expected = [sample.token_ids for sample in agent.sampler.sample(prompts, settings)]
    limit_memory(agent, 130)
    with pytest.warns(UserWarning, match="ran out of memory in a rollout"):
        assert [sample.token_ids for sample in agent.sampler.sample(prompts, settings)] == expected


def test_memory_that_runs_out_elsewhere_is_one_message(tiny_model, tmp_path, monkeypatch, capsys):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("modules.model.loading.load_base", exhaust)
    with pytest.raises(SystemExit, match="2"):
        main(small_run_args(tiny_model, tmp_path))
    assert "ran out of memory. Set model.activation_checkpointing" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_is_skipped_and_too_many_stop_the_run(tiny_model, tmp_path, monkeypatch):
    # The gradient stays finite, so only the loss can tell.
    monkeypatch.setattr("modules.training.learner.value_losses", lambda values, targets: values + math.inf)
    options = {"model.max_skipped_steps": 3}
    with (
        pytest.warns(UserWarning, match="critic loss"),
        pytest.raises(UserError, match=r"3 steps in a row.*critic_lr"),
    ):
        small_run(tiny_model, tmp_path, options)
    [last] = tmp_path.glob("*/checkpoints/last.ckpt")
    saved = torch.load(last)
    assert saved["epoch"] == 1 and not saved["optimizer_states"][1]["state"]


HEALTHY = {
    "policy/clip_fraction": 0.1,
    "policy/approx_kl": 0.02,
    "policy/entropy": 0.5,
    "train/success": 0.5,
    "train/return_std": 0.4,
    "train/episodes_played": 8,
    "train/flat_groups": 0.2,
    "train/malformed": 0.0,
}


def warnings_for(*changes):
    health = Health()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for epoch, change in enumerate(changes):
            health.on_metrics(None, {"epoch": epoch, **HEALTHY, **change})
    return [str(warning.message) for warning in warned]


@pytest.mark.parametrize(
    ("metric", "value", "advice"),
    [
        ("policy/clip_fraction", 0.8, "model.lr"),
        ("policy/approx_kl", 3.0, "model.stop_kl"),
        ("policy/entropy", 0.001, "data.temperature"),
        ("train/return_std", 0.0, "denser rewards"),
        ("train/flat_groups", 1.0, "data.group_size"),
        ("train/malformed", 0.9, "data.max_reply_tokens"),
    ],
)
def test_a_sign_of_collapse_warns_once_each_time_it_appears(metric, value, advice):
    spell = [{metric: value}] * 5
    first, second = warnings_for({}, *spell, {}, *spell)
    assert first.startswith(f"{metric} is {value:.3g} in epoch") and advice in first and first != second


def test_a_healthy_run_or_a_sure_winner_gets_no_warning():
    assert not warnings_for(*[{}] * 5, *[{"policy/entropy": 0.001, "train/success": 0.99}] * 5)


@pytest.mark.guard
def test_a_real_run_that_never_acts_is_told_so(tiny_model, tmp_path):
    with pytest.warns(UserWarning) as warned:
        small_run(tiny_model, tmp_path, {"data.reply_format": "tagged", "phases.sft_epochs": 0})
    messages = " ".join(str(warning.message) for warning in warned)
    assert "most replies hold no action" in messages and "every episode earns the same" in messages
