"""What a config describes, for the commands that use it without a Trainer."""

from dataclasses import dataclass
from functools import cached_property

import torch

from datamodules import RolloutDataModule
from datamodules.playing.game import Rules
from datamodules.schedule import Schedule
from modules import Agent


@dataclass
class Setup:
    agent: Agent
    data: RolloutDataModule
    schedule: Schedule
    checkpoint: str | None
    device: torch.device

    @cached_property
    def rules(self) -> Rules:
        return self.data.rules_for(self.agent.tokenizer)

    def load_weights(self) -> None:
        self.agent.context_tokens = self.data.options.max_context_tokens
        self.agent.parallel_episodes = self.data.episodes_in_play
        self.agent.load_weights(self.device)
        if self.checkpoint:
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            self.agent.on_load_checkpoint(saved)
            self.agent.load_state_dict(saved["state_dict"])
            self.rules.chat.has_met_tools |= saved.get(type(self.data).__qualname__, {}).get(
                "has_met_tools", False
            )

    def close(self) -> None:
        self.data.teardown("command")
        self.agent.teardown("command")
