"""Losses and gradients against the method's formulas, written out one turn at a time."""

import itertools
from dataclasses import replace

import pytest
import torch

from datamodules import Rollout
from datamodules.episode import TurnCredit, turns_of
from modules.model.backbone import CRITIC, POLICY, REFERENCE
from tests.support import plain
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    random_episodes,
    rescored,
    save_tiny_model,
    take_gradients,
)

TEMPERATURE = 0.7
# One row a pack, a few, and the whole minibatch.
BUDGETS = pytest.mark.parametrize("budget", [1, 50, 1000])
LEVELS = pytest.mark.parametrize("level", ["turn", "token"])


def scored_rollout(agent, drift=0.0, episodes=None):
    """`drift` moves the old log-probs, as earlier steps would have."""
    rollout = Rollout(episodes or random_episodes(), temperature=TEMPERATURE)
    for turn in turns_of(rollout.episodes):
        turn.sampled_logprobs = torch.zeros(len(turn.reply_ids))
    agent.learner.score(rollout.episodes, rollout, trust_sampler=False)
    for turn in turns_of(rollout.episodes):
        logprobs = turn.scores.logprobs + drift * torch.randn(len(turn.reply_ids))
        rescored(turn, logprobs=logprobs, importance_weights=torch.empty(0))
        turn.credit = TurnCredit(torch.empty(0), *torch.randn(2, len(turn.scores.values)))
    return rollout


def policy_loss(agent, episodes, level):
    total, divisor = 0, agent.options.loss_divisor
    for episode in episodes:
        for turn in episode.turns:
            change = plain.logprobs(agent, POLICY, turn, TEMPERATURE) - turn.scores.logprobs
            ratio = (change.sum() if level == "turn" else change).exp()
            gain = torch.min(ratio * turn.loss_advantages, ratio.clamp(0.8, 1.2) * turn.loss_advantages)
            total -= gain.sum() / (divisor or sum(len(turn.reply_ids) for turn in episode.turns))
    return total / len(episodes)


def critic_loss(agent, episodes, level):
    def errors(episode):
        return torch.cat(
            [plain.values(agent, turn, level) - turn.credit.value_targets for turn in episode.turns]
        )

    return torch.stack([(errors(episode) ** 2 / 2).mean() for episode in episodes]).mean()


def assert_step_matches(agent, adapter, metric, plain_loss):
    actual, loss = take_gradients(agent, adapter), plain_loss()
    loss.backward()
    assert agent.metrics.compute()[metric] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradient(actual, take_gradients(agent, adapter))


@BUDGETS
def test_sft_gradient(tiny_model, budget):
    agent, episodes = make_agent(tiny_model, micro_batch_tokens=budget), random_episodes()
    agent.learner.imitate(episodes)

    def cross_entropy():
        return -torch.cat([plain.logprobs(agent, POLICY, turn) for turn in turns_of(episodes)]).mean()

    assert_step_matches(agent, POLICY, "sft/loss", cross_entropy)


@BUDGETS
@LEVELS
@pytest.mark.parametrize("divisor", [None, 7.0])
def test_policy_gradient(tiny_model, budget, level, divisor):
    agent = make_agent(tiny_model, micro_batch_tokens=budget, level=level, loss_divisor=divisor)
    rollout = scored_rollout(agent, drift=0.2)
    agent.learner.improve_policy(rollout.episodes, rollout)
    assert 0 < agent.metrics.compute()["policy/clip_fraction"] < 1
    assert_step_matches(agent, POLICY, "policy/loss", lambda: policy_loss(agent, rollout.episodes, level))


def test_a_turns_advantage_under_a_token_clip(tiny_model):
    agent = make_agent(tiny_model, micro_batch_tokens=50, level="turn", clip_level="token")
    rollout = scored_rollout(agent, drift=0.2)
    assert {len(turn.loss_advantages) for turn in turns_of(rollout.episodes)} == {1}
    agent.learner.improve_policy(rollout.episodes, rollout)
    assert 0 < agent.metrics.compute()["policy/clip_fraction"] < 1
    assert_step_matches(agent, POLICY, "policy/loss", lambda: policy_loss(agent, rollout.episodes, "token"))


def test_equal_token_advantages_under_a_turn_clip_give_the_gradient_of_the_turn_level(tiny_model):
    agent = make_agent(tiny_model, micro_batch_tokens=50, level="token", clip_level="turn")
    rollout = scored_rollout(agent, drift=0.2)
    for turn in turns_of(rollout.episodes):
        turn.loss_advantages = turn.loss_advantages[0]
    agent.learner.improve_policy(rollout.episodes, rollout)
    actual = take_gradients(agent, POLICY)
    for turn in turns_of(rollout.episodes):
        turn.credit = replace(turn.credit, loss_advantages=turn.loss_advantages[:1])
    policy_loss(agent, rollout.episodes, "turn").backward()
    assert_same_gradient(actual, take_gradients(agent, POLICY))


@BUDGETS
@LEVELS
def test_critic_gradient(tiny_model, budget, level):
    agent = make_agent(tiny_model, micro_batch_tokens=budget, level=level)
    episodes = scored_rollout(agent).episodes
    agent.learner.fit_critic(episodes)
    assert_step_matches(agent, CRITIC, "critic/loss", lambda: critic_loss(agent, episodes, level))


@LEVELS
@pytest.mark.parametrize("cap", [1.2, None])
def test_each_units_loss_is_weighted_by_the_truncated_ratio_to_the_sampler(tiny_model, level, cap):
    agent = make_agent(tiny_model, level=level, importance_cap=cap, micro_batch_tokens=50)
    rollout, ratios = Rollout(random_episodes(), temperature=TEMPERATURE), {}
    for turn in turns_of(rollout.episodes):
        gaps = 0.3 * torch.randn(len(turn.reply_ids))
        turn.sampled_logprobs = plain.logprobs(agent, POLICY, turn, TEMPERATURE).detach() - gaps
        ratios[turn] = gaps.exp().prod()[None] if level == "turn" else gaps.exp()
        turn.credit = TurnCredit(*torch.randn(3, len(ratios[turn])))
    agent.learner.score(rollout.episodes, rollout, trust_sampler=False)
    agent.learner.improve_policy(rollout.episodes, rollout)
    metrics = agent.metrics.compute()
    assert metrics["policy/clip_fraction"] == 0  # the ratio is to the trainer's own log-probs
    if cap:
        capped = (torch.cat(list(ratios.values())) > cap).float().mean()
        assert 0 < metrics["policy/importance_capped"] == pytest.approx(capped) and capped < 1
        for turn, ratio in ratios.items():
            turn.loss_advantages *= ratio.clamp(max=cap)
    assert_step_matches(agent, POLICY, "policy/loss", lambda: policy_loss(agent, rollout.episodes, level))


def test_policy_loss_by_hand(tiny_model):
    agent, episodes = make_agent(tiny_model, loss_divisor=None), random_episodes(2)
    turns = turns_of(episodes)
    for turn, length in zip(turns, (2, 1, 3), strict=True):
        turn.reply_ids = [5] * length
    rollout = scored_rollout(agent, episodes=episodes)
    for turn, ratio, advantage in zip(turns, (1.5, 1.1, 0.5), (1.0, -2.0, 4.0), strict=True):
        turn.scores.logprobs[0] -= torch.tensor(ratio).log()
        turn.loss_advantages = torch.tensor([advantage])
    agent.learner.improve_policy(episodes, rollout)
    metrics = agent.metrics.compute()
    # The first episode gains 1.2·1 over 2 tokens; the second 1.1·-2 + 0.5·4 over 4.
    assert metrics["policy/loss"] == pytest.approx(-(0.6 - 0.05) / 2, abs=1e-5)
    assert metrics["policy/clip_fraction"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_neither_adapter_loses_its_gradient_to_the_other(tiny_model, quantization, checkpointing):
    options = {"quantization": quantization, "micro_batch_tokens": 50}
    agent = make_agent(tiny_model, activation_checkpointing=checkpointing, critic_layers=None, **options)
    simple = make_agent(tiny_model, **options)
    rollout = scored_rollout(agent, drift=0.1)
    block_runs = []
    agent.backbone.causal_lm.model.layers[0].mlp.register_forward_pre_hook(
        lambda *_: block_runs.append(torch._C._current_graph_task_id() != -1)
    )
    for adapter, loss in ((POLICY, policy_loss), (CRITIC, critic_loss)):
        agent.learner.improve_policy(rollout.episodes, rollout)
        agent.learner.fit_critic(rollout.episodes)
        assert all(weight.grad is None for weight in agent.backbone.adapter_parameters(REFERENCE).values())
        loss(simple, rollout.episodes, "turn").backward()
        assert_same_gradient(take_gradients(agent, adapter), take_gradients(simple, adapter))
    assert any(block_runs) == checkpointing  # whether a block ran again during a backward pass


@LEVELS
@pytest.mark.parametrize("objective", ["clip", "reinforce"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_observation_positions_reach_no_loss_or_metric(tiny_model, level, objective, poison):
    def step(spoil):
        torch.manual_seed(0)
        agent = make_agent(tiny_model, level=level, objective=objective, entropy_coef=0.1)
        episodes = random_episodes(3)[2:]
        turns = episodes[0].turns
        for earlier, later in itertools.pairwise(turns):
            later.context_ids = [*earlier.context_ids, *earlier.reply_ids, 3, 4, 5]
        read = {len(turn.context_ids) - 1 + index for turn in turns for index in range(len(turn.reply_ids))}

        def spoil_unread_states(_, __, states):
            unread = torch.tensor([position not in read for position in range(states.shape[1])])
            return states.masked_fill(unread[None, :, None], poison)

        if spoil:
            agent.backbone.causal_lm.model.norm.register_forward_hook(spoil_unread_states)
        rollout = scored_rollout(agent, 0.1, episodes)
        agent.learner.improve_policy(episodes, rollout, kl_coef=0.1)
        policy = take_gradients(agent, POLICY)
        agent.learner.fit_critic(episodes)
        return agent.metrics.compute(), torch.cat([policy, take_gradients(agent, CRITIC)])

    (metrics, gradient), (spoilt_metrics, spoilt_gradient) = step(False), step(True)
    assert spoilt_metrics == metrics
    assert_same_gradient(spoilt_gradient, gradient, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_an_unchanged_policy_has_ratio_one_despite_dropout(tmp_path, dtype, model_type):
    base = save_tiny_model(tmp_path / "base", model_type, attention_dropout=0.5, attn_pdrop=0.5)
    first = make_agent(base)
    first.backbone.model.peft_config[POLICY].lora_dropout = 0.5
    first.save_adapter(tmp_path / "adapter")
    agent = make_agent(
        base,
        adapter=str(tmp_path / "adapter"),
        dtype=dtype,
        quantization="nf4",
        micro_batch_tokens=200,
        clip=1e-5,
    )
    rollout = scored_rollout(agent, episodes=random_episodes(8, longest_reply=40))
    agent.learner.improve_policy(rollout.episodes, rollout)
    assert agent.metrics.compute()["policy/clip_fraction"] == 0


def policy_step(base_model, episodes, **options):
    """The gradient of the first step after a rollout."""
    torch.manual_seed(0)
    agent = make_agent(base_model, **options)
    rollout = scored_rollout(agent, episodes=episodes)
    agent.learner.improve_policy(rollout.episodes, rollout)
    return take_gradients(agent, POLICY)


@LEVELS
@pytest.mark.parametrize("divisor", [None, 7.0])
def test_ppos_first_gradient_is_reinforces(tiny_model, level, divisor):
    ppo, reinforce = (
        policy_step(tiny_model, random_episodes(), level=level, loss_divisor=divisor, objective=objective)
        for objective in ("clip", "reinforce")
    )
    assert_same_gradient(ppo, reinforce)


def test_the_levels_make_the_same_steps_when_each_reply_is_one_token(tiny_model):
    def steps(level):
        torch.manual_seed(0)
        agent = make_agent(tiny_model, level=level)
        rollout = scored_rollout(agent, 0.3, random_episodes(longest_reply=1))
        agent.learner.improve_policy(rollout.episodes, rollout)
        policy = take_gradients(agent, POLICY)
        agent.learner.fit_critic(rollout.episodes)
        return policy, take_gradients(agent, CRITIC)

    for by_turn, by_token in zip(steps("turn"), steps("token"), strict=True):
        assert_same_gradient(by_turn, by_token)


@LEVELS
def test_kl_in_the_loss_and_the_entropy_bonus(tiny_model, level):
    agent = make_agent(tiny_model, level=level, entropy_coef=0.3, loss_divisor=None, micro_batch_tokens=50)
    rollout = scored_rollout(agent, drift=0.1)
    agent.learner.improve_policy(rollout.episodes, rollout, kl_coef=0.2)

    def extras(turn):
        ratio = (turn.scores.reference_logprobs - plain.logprobs(agent, POLICY, turn, TEMPERATURE)).exp()
        entropy = plain.distributions(agent, POLICY, turn, TEMPERATURE).entropy()
        return 0.2 * (ratio - ratio.log() - 1) - 0.3 * entropy

    def loss():
        means = [torch.cat([extras(turn) for turn in episode.turns]).mean() for episode in rollout.episodes]
        return policy_loss(agent, rollout.episodes, level) + torch.stack(means).mean()

    assert_step_matches(agent, POLICY, "policy/loss", loss)


@pytest.mark.parametrize(("moved", "learns"), [(0.1, True), (0.5, False)])
def test_a_value_that_has_moved_past_the_clip_stops(tiny_model, moved, learns):
    agent = make_agent(tiny_model, value_clip=0.2)
    episodes = scored_rollout(agent).episodes
    for turn in turns_of(episodes):
        turn.credit = replace(turn.credit, value_targets=turn.scores.values + 1)
        rescored(turn, values=turn.scores.values - moved)
    agent.learner.fit_critic(episodes)
    assert take_gradients(agent, CRITIC).any() == learns


@pytest.mark.parametrize("drift", [0.5, -0.5])
@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_a_400_token_reply_gives_a_finite_ratio_loss_and_gradient(tiny_model, drift, advantage):
    agent, episodes = make_agent(tiny_model), random_episodes(1)
    [turn] = episodes[0].turns
    turn.reply_ids = torch.randint(2, 256, (400,)).tolist()
    rollout = scored_rollout(agent, episodes=episodes)
    rescored(turn, logprobs=turn.scores.logprobs + drift).loss_advantages = advantage
    assert torch.tensor(400 * abs(drift)).exp().isinf()
    agent.learner.improve_policy(episodes, rollout)
    assert torch.tensor(list(agent.metrics.compute().values())).isfinite().all()
    assert take_gradients(agent, POLICY).isfinite().all()
