"""What the policy, as a player, needs from whatever generates replies."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from datamodules.grammar.masks import Mask
from datamodules.grammar.matching import Constraint, Unenforceable


@dataclass(frozen=True)
class SamplingSettings:
    """All that shapes a reply. There is no top-k or top-p: the loss could not account for them."""

    temperature: float  # 0 is greedy
    max_tokens: int
    stop_token_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prompt:
    context_ids: list[int]
    seed: int
    constraint: Constraint | None = None


@dataclass(frozen=True)
class Sample:
    """A reply, including the token that stopped it, with log-probs at the sampling temperature."""

    token_ids: list[int]
    logprobs: list[float]
    masks: list[Mask] = field(default_factory=list)  # one for each token, under a constraint

    def require_masks(self) -> None:
        """A sampler that knows nothing of constraints has ignored its prompt's."""
        if len(self.masks) != len(self.token_ids):
            raise Unenforceable(
                "this model.sampler cannot constrain a reply. Use modules.samplers.LocalSampler, or leave "
                "the schema and `strict` out of the request."
            )


class Sampler(Protocol):
    def session(self) -> AbstractContextManager[None]:
        """Spans one rollout. The weights stay fixed inside it, so the sampler may cache."""

    def keep(self, sequences: Sequence[list[int]]) -> None:
        """These sit out the next `sample`, and will be continued after it."""

    def sample(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Sample]:
        """One reply per prompt, in order."""


@runtime_checkable
class ConcurrentSampler(Protocol):
    """A sampler that batches by itself, so that episodes need not keep in step."""

    def submit(self, prompt: Prompt, settings: SamplingSettings) -> Future[Sample]:
        """Begin one reply."""
