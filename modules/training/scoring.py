"""Log-probs and values of turns, one pack at a time."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datamodules.episode import Turn
from envs.errors import UserError
from modules.model.attention import Runs, has_flash_kernel, layout_inputs
from modules.model.backbone import CRITIC, Backbone
from modules.model.critic import ValueHead
from modules.training.out_of_memory import WHAT_HELPS
from modules.training.packing import Pack, Span, pack_spans

Level = Literal["turn", "token"]

LOGITS_PER_CHUNK = 2**24  # 64 MB in float32


@dataclass(frozen=True)
class ScoredReplies:
    """The reply tokens of one pack's turns, end to end."""

    turns: list[Turn]
    logprobs: Tensor
    entropies: Tensor

    @property
    def lengths(self) -> list[int]:
        return [len(turn.reply_ids) for turn in self.turns]


@dataclass
class Scorer:
    """Its iterators are lazy: run one pack's backward pass before asking for the next."""

    backbone: Backbone
    micro_batch_tokens: int
    _running: Pack = field(default_factory=Pack, init=False)

    def halve_budget(self) -> None:
        """After memory ran out in the latest pack."""
        tokens = len(self._running.token_ids)
        if len(self._running.branches) <= 1:
            raise UserError(f"The GPU's memory cannot hold even one turn of {tokens} tokens. {WHAT_HELPS}")
        self.micro_batch_tokens = max(1, min(self.micro_batch_tokens, tokens) // 2)
        warnings.warn(  # on whichever rank it happened
            f"The GPU ran out of memory at {tokens} tokens. Going on with model.micro_batch_tokens="
            f"{self.micro_batch_tokens}, which gives the same gradient.",
            stacklevel=1,
        )

    def replies(
        self, adapter: str, turns: Sequence[Turn], temperature: float, entropy_gradient: bool = False
    ) -> Iterator[ScoredReplies]:
        for members, hidden in self._states(adapter, [_reply_span(turn) for turn in turns]):
            packed = [turns[member] for member in members]
            targets = torch.tensor(
                [token for turn in packed for token in turn.reply_ids], device=hidden.device
            )
            rows = max(1, LOGITS_PER_CHUNK // self.backbone.config.vocab_size)
            # Checkpointed, so that only one chunk's logits exist at a time, in the backward pass too.
            chunks = [
                checkpoint(self._logprobs, *chunk, temperature, entropy_gradient, use_reentrant=False)
                for chunk in zip(hidden.split(rows), targets.split(rows), strict=True)
            ]
            logprobs, entropies = (torch.cat(parts) for parts in zip(*chunks, strict=True))
            yield ScoredReplies(packed, logprobs, entropies)

    def values(
        self, head: ValueHead, turns: Sequence[Turn], level: Level
    ) -> Iterator[tuple[list[Turn], Tensor]]:
        """A pack's turns, and their units' values end to end. Each is read just before its unit."""
        spans = [Span(turn.context_ids, 1) if level == "turn" else _reply_span(turn) for turn in turns]
        for members, hidden in self._states(CRITIC, spans):
            yield [turns[member] for member in members], head(hidden)

    def state_values(self, head: ValueHead, contexts: Sequence[list[int]]) -> list[float]:
        values: dict[int, float] = {}
        for members, hidden in self._states(CRITIC, [Span(context, 1) for context in contexts]):
            values.update(zip(members, head(hidden).tolist(), strict=True))
        return [values[member] for member in range(len(contexts))]

    def _states(self, adapter: str, spans: Sequence[Span]) -> Iterator[tuple[list[int], Tensor]]:
        backbone, device = self.backbone, self.backbone.device
        rows_run_plain = not backbone.serves_trees or has_flash_kernel(device, backbone.dtype)
        for pack in pack_spans(spans, self.micro_batch_tokens, backbone.serves_trees):
            self._running = pack
            plain = rows_run_plain and len(pack.branches) == 1
            layout = {} if plain else layout_inputs(Runs(pack.branches, backbone.config, device))
            token_ids, reads = (
                torch.tensor(ids, device=device) for ids in (pack.token_ids, pack.read_indices)
            )
            yield pack.members, backbone.hidden_states(adapter, token_ids, **layout).index_select(0, reads)

    def _logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs = (self.backbone.logits(hidden) / temperature).log_softmax(-1)
        measured = logprobs if entropy_gradient else logprobs.detach()
        return logprobs.gather(-1, targets[:, None])[:, 0], -(measured.exp() * measured).sum(-1)


def _reply_span(turn: Turn) -> Span:
    return Span(turn.context_ids + turn.reply_ids[:-1], len(turn.reply_ids))
