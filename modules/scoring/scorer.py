"""Log-probs and values of turns, one pack at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datamodules.episode import Turn
from datamodules.grammar.masks import Mask, masked
from envs.errors import UserError
from modules.algorithm.objectives import Level
from modules.model.attention import Runs, layout_inputs
from modules.model.backbone import CRITIC, Backbone
from modules.scoring.activations import ActivationRoom
from modules.scoring.out_of_memory import WHAT_HELPS
from modules.scoring.packing import Pack, Span, pack_spans
from modules.scoring.trunks import Trunk, by_trunk

LOGITS_PER_CHUNK = 2**24  # 64 MB in float32
LOGITS_PER_CHUNK_ON_A_CPU = 2**22  # malloc reuses blocks of this size, and maps larger ones anew each time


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
    room: ActivationRoom | None = (
        None  # decides how many blocks each pass recomputes, if the backbone does not
    )
    max_padding: int | None = None  # in a rectangle of attention, in place of the device's usual
    first_position: int = 0  # that the model is told, except on the plain path
    _running: Pack = field(default_factory=Pack, init=False)
    _depth: int = field(default=0, init=False)
    _recomputed: int = field(default=0, init=False)

    def halve_budget(self) -> None:
        """After memory ran out in the latest pack."""
        tokens = len(self._running.token_ids)
        if self.room and self._recomputed < self._depth and torch.is_grad_enabled():
            self.room.free_bytes = self.room.needed(self._running, self._depth, self._recomputed) * 3 // 4
            warnings.warn(  # on whichever rank it happened
                f"The GPU ran out of memory at {tokens} tokens. Going on with more blocks recomputed in the "
                "backward pass, which gives the same gradient.",
                stacklevel=1,
            )
            return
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
            masks = [mask for turn in packed for mask in turn.masks or [None] * len(turn.reply_ids)]
            rows = max(1, logits_per_chunk(hidden.device) // self.backbone.config.vocab_size)
            chunks = [
                self._score_chunk(*chunk, masks[at * rows : (at + 1) * rows], temperature, entropy_gradient)
                for at, chunk in enumerate(zip(hidden.split(rows), targets.split(rows), strict=True))
            ]
            logprobs, entropies = (torch.cat(parts) for parts in zip(*chunks, strict=True))
            yield ScoredReplies(packed, logprobs, entropies)

    def logprobs(self, adapter: str, turns: Sequence[Turn], temperature: float) -> dict[Turn, Tensor]:
        """Those of each turn's reply, on the CPU."""
        found: dict[Turn, Tensor] = {}
        for scored in self.replies(adapter, turns, temperature):
            found.update(zip(scored.turns, scored.logprobs.cpu().split(scored.lengths), strict=True))
        return found

    def values(
        self, head: Callable[[Tensor], Tensor], turns: Sequence[Turn], level: Level
    ) -> Iterator[tuple[list[Turn], Tensor]]:
        """A pack's turns, and their units' values end to end. Each is read just before its unit."""
        replies = [turn.reply_ids[:-1] if level == "token" else [] for turn in turns]
        spans = [
            Span(turn.context_ids + turn.privileged_ids + reply, len(reply) + 1)
            for turn, reply in zip(turns, replies, strict=True)
        ]
        for members, hidden in self._states(CRITIC, spans):
            yield [turns[member] for member in members], head(hidden)

    def _states(self, adapter: str, spans: Sequence[Span]) -> Iterator[tuple[list[int], Tensor]]:
        backbone = self.backbone
        self._depth = backbone.critic_layers if adapter == CRITIC else backbone.config.num_hidden_layers
        packs = pack_spans(spans, self.micro_batch_tokens, backbone.serves_trees)
        for skipped, stretch in by_trunk(packs) if backbone.serves_trees else [(0, packs)]:
            room, trunk = self.room, None
            counts = [
                room.blocks_to_recompute(p, self._depth) if room else backbone.checkpointed_blocks
                for p in stretch
            ]
            for pack, count in zip(stretch, counts, strict=True):
                self._running, self._recomputed = pack, count
                if skipped and not trunk:  # it stays in memory beside the largest of its packs
                    trunk = Trunk(backbone, adapter, pack.token_ids[:skipped], max(counts))
                yield pack.members, self._run(adapter, pack, trunk, skipped)
            if trunk:
                trunk.finish()

    def _run(self, adapter: str, pack: Pack, trunk: Trunk | None, skipped: int) -> Tensor:
        backbone, device, inputs = self.backbone, self.backbone.device, {}
        if backbone.path != "plain":
            inputs = layout_inputs(
                trunk.layout(pack)
                if trunk
                else Runs(pack.branches, backbone.config, device, max_padding=self.max_padding)
            )
            inputs["position_ids"] = inputs["position_ids"] + self.first_position
        distinct, repeated = np.unique(pack.read_indices, return_inverse=True)
        token_ids, reads, places = (
            torch.as_tensor(ids, device=device)
            for ids in (pack.token_ids[skipped:], distinct - skipped, repeated)
        )
        return backbone.hidden_states(adapter, token_ids, reads, self._recomputed, **inputs).index_select(
            0, places
        )

    def _score_chunk(
        self, hidden: Tensor, targets: Tensor, masks: list[Mask], temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """Only one chunk's logits exist at a time, in the backward pass too."""
        head = self.backbone.causal_lm.get_output_embeddings()
        if not torch.is_grad_enabled():
            return self._logprobs(hidden, targets, masks, temperature, False)
        if entropy_gradient or any(weight.requires_grad for weight in head.parameters()):
            return checkpoint(
                self._logprobs, hidden, targets, masks, temperature, entropy_gradient, use_reentrant=False
            )
        # A log-prob depends on its own state alone, so its slope can be taken now, and no logits made again.
        state = hidden.detach().requires_grad_()
        logprobs, entropies = self._logprobs(state, targets, masks, temperature, False)
        [slopes] = torch.autograd.grad(logprobs.sum(), state)
        return logprobs.detach() + ((hidden - hidden.detach()).float() * slopes).sum(-1), entropies

    def _logprobs(
        self, hidden: Tensor, targets: Tensor, masks: list[Mask], temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        logits = masked(self.backbone.logits(hidden), masks)  # as the sampler had them
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        del logits
        measured = logprobs if entropy_gradient else logprobs.detach()
        terms = measured.exp() * measured if entropy_gradient else measured.exp().mul_(measured)
        return logprobs.gather(-1, targets[:, None])[:, 0], -terms.sum(-1)


def logits_per_chunk(device: torch.device) -> int:
    return min(LOGITS_PER_CHUNK, LOGITS_PER_CHUNK_ON_A_CPU) if device.type == "cpu" else LOGITS_PER_CHUNK


def _reply_span(turn: Turn) -> Span:
    return Span(turn.context_ids + turn.reply_ids[:-1], len(turn.reply_ids))
