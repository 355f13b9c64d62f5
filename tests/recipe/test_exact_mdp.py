"""Real runs on an MDP whose values, gradients and KL are found by enumerating every reply."""

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import Turn
from modules.model.backbone import POLICY, REFERENCE
from tests.support import plain
from tests.support.envs import Forks
from tests.support.models import take_gradients
from tests.support.runs import overlay, slow, small_run

pytestmark = pytest.mark.guard

TEMPERATURE = 0.4
STATES = list(Forks().branches)
# One-token replies and no history make each state's distribution over replies a single softmax.
ON_FORKS = {
    "data.env": "tests.support.envs.Forks",
    "data.max_reply_tokens": 1,
    "data.history_turns": 0,
    "data.temperature": TEMPERATURE,
    "data.val_episodes": 0,
    "data.parallel_episodes": 512,
    "phases.sft_epochs": 0,
    "trainer.enable_checkpointing": False,
}


def turn_in(trainer, state):
    return Turn("", "", "", 0.0, trainer.datamodule.playground.rules.chat.context_ids("", [], state), [0])


def replies(trainer, state, adapter=POLICY):
    return plain.distributions(trainer.lightning_module, adapter, turn_in(trainer, state), TEMPERATURE)


def true_value(trainer, state, gamma=1.0):
    if state is None:
        return 0.0
    chances, chat = replies(trainer, state).probs[0], trainer.datamodule.playground.rules.chat
    branches = torch.tensor([Forks.branch(chat.reply_text([token]).strip()) for token in range(len(chances))])
    return sum(
        chances[branches == branch].sum() * (reward + gamma * true_value(trainer, after, gamma))
        for branch, (reward, after) in enumerate(Forks().branches[state])
    )


@pytest.mark.parametrize(
    ("algorithm", "gamma"), [("turn_ppo", 0.5), slow("token_ppo", 1.0), slow("mc_ppo", 1.0)]
)
def test_the_critic_converges_to_the_true_values(tiny_model, tmp_path, algorithm, gamma):
    options = {
        **overlay(algorithm),
        **ON_FORKS,
        "advantages.gamma": gamma,
        "model.critic_lr": 2e-3,
        "trainer.max_epochs": 15,
        "phases.critic_warmup_epochs": 15,
        "data.episodes_per_epoch": 512,
        "data.minibatch_size": 128,
    }
    run = small_run(tiny_model, tmp_path, options)
    learnt = [plain.values(run.agent, turn_in(run.trainer, state)).item() for state in STATES]
    true = [true_value(run.trainer, state, gamma).item() for state in STATES]
    assert max(true) - min(true) > 2
    assert learnt == pytest.approx(true, abs=0.15)


class KeepGradient(Callback):
    def on_before_optimizer_step(self, trainer, agent, optimizer):
        if optimizer is trainer.optimizers[0]:
            self.gradient = take_gradients(agent, POLICY)


@pytest.mark.parametrize("algorithm", ["mc_ppo", slow("reinforce"), slow("rloo")])
def test_the_mean_gradient_is_the_true_one(tiny_model, tmp_path, algorithm):
    options = {
        **overlay(algorithm),
        **ON_FORKS,
        "advantages.whiten": False,
        "model.loss_divisor": 1,
        "model.max_grad_norm": None,
        "trainer.max_epochs": 1,
        "trainer.callbacks+": f"{__name__}.KeepGradient",
        "phases.critic_warmup_epochs": 0,
        "data.group_size": 2,  # where a baseline that included the episode itself would halve the gradient
        "data.episodes_per_epoch": 8192,
        "data.minibatch_size": 8192,
    }
    run = small_run(tiny_model, tmp_path, options)

    def true_gradient(gamma):
        (-true_value(run.trainer, Forks.START, gamma)).backward()
        return take_gradients(run.agent, POLICY)

    sampled, true, myopic = run.callback(KeepGradient).gradient, true_gradient(1.0), true_gradient(0.0)
    assert torch.cosine_similarity(sampled, true, 0) > 0.97
    assert sampled.norm() / true.norm() == pytest.approx(1, abs=0.1)
    assert torch.cosine_similarity(myopic, true, 0) < 0.5  # so delayed credit is what was tested


class StartAwayFromTheReference(Callback):
    def on_train_start(self, trainer, agent):
        for weight in agent.backbone.adapter_parameters(POLICY).values():
            weight.data.add_(0.02 * torch.randn_like(weight))
        self.kl = true_kl(trainer)


@torch.no_grad()
def true_kl(trainer):
    pairs = ((replies(trainer, state), replies(trainer, state, REFERENCE)) for state in STATES)
    return sum(torch.distributions.kl_divergence(*pair).item() for pair in pairs)


@pytest.mark.parametrize("algorithm", ["turn_ppo", "rloo", "grpo"])
def test_without_reward_the_policy_returns_to_the_reference(tiny_model, tmp_path, algorithm):
    options = {
        **overlay(algorithm),
        **ON_FORKS,
        "data.env.pay": 0.0,
        "kl.coef": 1.0,
        "trainer.max_epochs": 6,
        "trainer.callbacks+": f"{__name__}.StartAwayFromTheReference",
        "data.episodes_per_epoch": 256,
        "data.minibatch_size": 128,
    }
    run = small_run(tiny_model, tmp_path, options)
    assert true_kl(run.trainer) < run.callback(StartAwayFromTheReference).kl / 2
