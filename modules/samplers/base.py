"""The class that `model.sampler` takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from datamodules.ranks import Ranks
from datamodules.sampling import Prompt, Sample, SamplingSettings
from modules.model.backbone import Backbone
from modules.model.loading import Quantization


@dataclass(frozen=True)
class SamplerSetup:
    """What a sampler with weights of its own must know of the run."""

    base_model: str
    quantization: Quantization
    lora_rank: int
    context_tokens: int | None
    trust_remote_code: bool
    gap_warning: float
    ranks: Ranks
    parallel_episodes: int | None = None


class PolicySampler(ABC):
    """Samples from the policy adapter of the backbone that it is attached to."""

    def prepare(self, setup: SamplerSetup) -> None:
        """Called before the weights load, so that a mistake shows early."""
        self.setup = setup

    def attach(self, backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> None:
        self.backbone, self.tokenizer = backbone, tokenizer

    def fit_into(self, free_bytes: int | None) -> None:  # noqa: B027 - only a cache has use for it
        """Called after `attach`, with the device's memory that a rollout may use, where that is known."""

    def close(self) -> None:  # noqa: B027 - only an engine has use for it
        """Release processes and connections. A later session may need them again."""

    @property
    def policy_version(self) -> int:
        """The version of the weights that this session samples from."""
        return self.backbone.policy_version

    @property
    def matches_trainer(self) -> bool:
        """Whether its log-probs can stand in for the trainer's own, which saves a forward pass."""
        return False

    @property
    def shares_weights(self) -> bool:
        """Whether only rounding parts its log-probs from the trainer's own."""
        return False

    def session(self) -> AbstractContextManager[None]:
        """Spans one rollout. The weights stay fixed inside it."""
        return nullcontext()

    def keep(self, sequences: Sequence[list[int]]) -> None:  # noqa: B027 - only a cache has use for it
        """These sit out the next `sample`, and will be continued after it."""

    @abstractmethod
    def sample(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Sample]:
        """One reply per prompt, in order."""
