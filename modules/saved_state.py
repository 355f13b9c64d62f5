"""What a checkpoint holds of the agent, beside what Lightning saves of the optimisers and the loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modules.blueprint import Blueprint
from modules.critics import Critic
from modules.memory.sizing import Sizing
from modules.model.backbone import CRITIC, POLICY, REFERENCE, Backbone
from modules.training import checkpoints


@dataclass
class SavedState:
    base_model: str
    blueprint: Blueprint
    backbone: Backbone
    critic: Critic | None
    scaler: torch.amp.GradScaler
    sizing: Sizing
    teacher: str | None

    def weights(self) -> dict[str, Tensor]:
        """The adapters and the value head; never the base."""
        adapters = {"policy": POLICY, "reference": REFERENCE, "critic": CRITIC}
        groups: dict[str, Mapping[str, Tensor]] = {
            role: self.backbone.adapter_parameters(adapter) for role, adapter in adapters.items()
        }
        if self.critic is not None:
            groups["value_head"] = self.critic.state_dict()
        return {f"{role}.{name}": weight.detach() for role in groups for name, weight in groups[role].items()}

    def others(self) -> dict[str, Any]:
        return {
            "format": checkpoints.CHECKPOINT_FORMAT,
            "base_model": self.base_model,
            "base_fingerprint": checkpoints.fingerprint(self.backbone.causal_lm),
            "shape": self._shape(),
            "policy_version": self.backbone.policy_version,
            "grad_scaler": self.scaler.state_dict(),
            "free_gib": self.sizing.free_gib,
            "teacher": self.teacher,
            **checkpoints.random_state(),
        }

    def take_up(self, checkpoint: dict[str, Any], resuming: bool) -> None:
        """Check the checkpoint, bring it to this run's form, and restore all but the weights."""
        checkpoints.check_format(checkpoint)
        checkpoints.check_origin(checkpoint, self.base_model, self._shape(training=False))
        checkpoints.check_base(checkpoint, self.base_model, self.backbone.causal_lm)
        checkpoints.drop_adapters_outside(checkpoint, self.backbone.decoder_name, self.weights())
        checkpoints.change_critic(checkpoint, self._shape(), self.weights())
        checkpoints.change_fit(checkpoint, self.weights())
        self.backbone.policy_version = checkpoint.get("policy_version", 0)
        if checkpoint["grad_scaler"]:
            self.scaler.load_state_dict(checkpoint["grad_scaler"])
        if resuming and checkpoint.get("teacher") == self.teacher:  # or other memory is free
            self.sizing.resume(checkpoint.get("free_gib"))
        checkpoints.restore_random_state(checkpoint)

    def _shape(self, training: bool = True) -> dict[str, Any]:
        return self.blueprint.shape(self.critic is not None, training)
