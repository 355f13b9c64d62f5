"""Every choice that depends on memory, made from one number, which is stored with the run."""

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.ranks import Ranks
from modules.model import free_memory
from modules.model.backbone import CRITIC, POLICY, Backbone
from modules.options import AgentOptions
from modules.samplers import LocalSampler, PolicySampler
from modules.scoring.activations import SMALLEST_BUDGET, measure_room
from modules.scoring.scorer import Scorer


class Sizing:
    def __init__(
        self, options: AgentOptions, backbone: Backbone, sampler: PolicySampler, ranks: Ranks
    ) -> None:
        self._options, self._sampler = options, sampler
        self.scorer = Scorer(backbone, SMALLEST_BUDGET)
        trained = sum(
            w.nbytes for role in (POLICY, CRITIC) for w in backbone.adapter_parameters(role).values()
        )
        # Gradients and two moments are still to come, and a rollout's 16-bit copy of the policy.
        found = free_memory.free_gib_on(backbone.device, trained * 7 // 2)
        free_memory.forbid_spilling(backbone.device)
        self._found = found and min(ranks.exchange(found))
        self._fit_into(options.free_gib or self._found)

    def resume(self, stored_gib: float | None) -> None:
        if not stored_gib or not self._found or self._options.free_gib:
            return
        if self._found < stored_gib:
            rank_zero_warn(
                f"This run was sized for {stored_gib:g} GiB of free memory, and the card now has "
                f"{self._found:g}. It keeps its sizes, so as to go on exactly. "
                f"model.free_gib={self._found:g} chooses them anew."
            )
        self._fit_into(stored_gib)

    def describe(self) -> str:
        if self.free_gib is None:
            return ""
        text = f"In {self.free_gib:g} GiB of free memory: {self.scorer.micro_batch_tokens} tokens a pass"
        if isinstance(self._sampler, LocalSampler):
            text += f", and a cache of {self._sampler.capacity} tokens"
            if copied := len(self._sampler.copied_layers):
                text += f" beside 16-bit copies of {copied} layers' weights"
        return f"{text}."

    def _fit_into(self, free_gib: float | None) -> None:
        self.free_gib, scorer, backbone = free_gib, self.scorer, self.scorer.backbone
        budget, checkpointing = self._options.micro_batch_tokens, self._options.activation_checkpointing
        free_bytes = None if free_gib is None else int(free_gib * free_memory.GIB)
        self._sampler.fit_into(free_bytes)
        if budget != "auto":
            scorer.micro_batch_tokens = budget
        if "auto" in (budget, checkpointing):
            room = measure_room(backbone, free_bytes)
            scorer.room = room if checkpointing == "auto" else None
            if budget == "auto":
                depth = backbone.config.num_hidden_layers
                scorer.micro_batch_tokens = room.token_budget(depth, backbone.checkpointed_blocks)
