"""One iteration of ours."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything

from benchmarks.speed.meter import Cost, Meter
from benchmarks.training import train
from benchmarks.workloads import FixedLengthSampler, Workload
from datamodules.episode import Rollout
from datamodules.hooks import RolloutCallback
from modules import Agent
from modules.model.backbone import POLICY, REFERENCE


@dataclass(frozen=True)
class Setup:
    """What both trainers are given."""

    model: str
    dtype: torch.dtype
    workload: Workload
    iterations: int
    micro_batch_tokens: int
    adapters: Path  # ours saves its policy and reference here, for TRL
    dequantized_gib: float | None = None
    kl_coef: float = 0.01


class _Watch(RolloutCallback):
    def on_fit_start(self, trainer: Trainer, agent: Any) -> None:
        backbone = agent.backbone
        # New adapters are no-ops, which would leave KL and half of the gradient at 0.
        generator = torch.Generator().manual_seed(0)
        for adapter in (POLICY, REFERENCE):
            for weight in backbone.adapter_parameters(adapter).values():
                weight.data.copy_(0.01 * torch.randn(weight.shape, generator=generator))
        self.meter = Meter(backbone.causal_lm.get_input_embeddings(), lambda: backbone.model.active_adapter)

    def on_train_epoch_start(self, trainer: Trainer, agent: Any) -> None:
        self.meter.enter("rollout")

    def on_progress(self, trainer: Trainer, activity: str, done: float, total: int) -> None:
        if activity == "scoring":
            self.meter.enter("score")

    def on_rollout_ready(self, trainer: Trainer, rollout: Rollout) -> None:
        self.meter.cost.episodes = rollout.episodes
        self.meter.enter("update")

    def on_before_optimizer_step(self, trainer: Trainer, agent: Any, optimizer: Any) -> None:
        if optimizer is trainer.optimizers[0]:
            self.meter.keep_gradient(agent.backbone.adapter_parameters(POLICY))

    def on_train_epoch_end(self, trainer: Trainer, agent: Any) -> None:
        self.meter.enter("")


def run(setup: Setup, critic_layers: int) -> Cost:
    """The default algorithm, or GRPO for no critic. At a rate of 0, every iteration has one policy."""
    seed_everything(0, verbose=False)
    agent = Agent(
        setup.model,
        dtype=str(setup.dtype).removeprefix("torch."),
        level="turn" if critic_layers else "token",
        critic_layers=critic_layers or None,
        lr=0.0,
        loss_divisor=None,  # as TRL's GRPO divides
        max_grad_norm=None,
        importance_cap=None,  # TRL weights only the samples of vLLM
        micro_batch_tokens=setup.micro_batch_tokens,
        dequantized_gib=setup.dequantized_gib,
        sampler=FixedLengthSampler(),
    )
    watch = _Watch()
    train(
        agent,
        setup.workload.data(agent.tokenizer),
        not critic_layers,
        setup.iterations,
        [watch],
        setup.kl_coef,
    )
    if not critic_layers:
        agent.backbone.model.save_pretrained(setup.adapters, save_embedding_layers=False)
    return replace(watch.meter.cost, episodes=list(map(_ids_and_rewards, watch.meter.cost.episodes)))


def _ids_and_rewards(episode: Any) -> Any:
    """Tensors would cross to the parent as open files."""
    for turn in episode.turns:
        turn.sampled_logprobs = None
        del turn.scores, turn.credit
    return episode
