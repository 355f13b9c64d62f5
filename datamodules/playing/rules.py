"""The limits and penalties of an episode, whoever plays it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat import Chat
from datamodules.chat.replies import ReplyFormat
from datamodules.playing.guard import Guard

RewardDensity = Literal["per_turn", "final", "success"]

MAX_OBSERVATION_CHARS = 1_000_000


@dataclass(frozen=True)
class Rules:
    """What rollouts and demonstrations have in common."""

    chat: Chat
    reply_format: ReplyFormat
    max_turns: int
    max_reply_tokens: int
    max_context_tokens: int
    system_prompt: str | None = None
    format_penalty: float = 0.0
    context_penalty: float = 0.0
    reward_density: RewardDensity = "per_turn"
    max_observation_chars: int = MAX_OBSERVATION_CHARS
    pays_held_out_alike: bool = False  # at training's reward density
    guard: Guard | None = None  # without one, training plays whatever its seeds give
    may_replay: bool = True
    teacher: Literal["expert", "hosted"] | None = None  # in DAgger, who is asked about each turn
    _overridden: set[str] = field(default_factory=set, compare=False, repr=False)

    def instructions(self, env_prompt: str, with_format: bool = True) -> str:
        own = env_prompt if self.system_prompt is None else self.system_prompt
        return "\n\n".join(part for part in (own, self.reply_format.instructions * with_format) if part)

    def leaves_room(self, context_ids: list[int]) -> bool:
        """No ids stand for a prompt that is too long even to tokenise."""
        return 0 < len(context_ids) <= self.max_context_tokens - self.max_reply_tokens

    def lacks_room(self) -> str:
        return (
            f"no room for a reply of data.max_reply_tokens={self.max_reply_tokens} within "
            f"data.max_context_tokens={self.max_context_tokens}. Raise data.max_context_tokens, or "
            f"data.max_observation_chars={self.max_observation_chars} if an observation is longer than that."
        )

    def warn_of_overriding(self, settings: Iterable[str]) -> None:
        if new := sorted(set(settings) - self._overridden):
            self._overridden.update(new)
            rank_zero_warn(
                f"The program's requests set {', '.join(new)}, which is overridden. Replies are sampled at "
                "data.temperature or data.val_temperature, as the loss requires, and the model reasons as "
                "its chat template and data.chat_template_kwargs say."
            )

    def no_room(self, context_ids: list[int]) -> str:
        """In OpenAI's words, which clients look for."""
        return (
            f"This model's maximum context length is {self.max_context_tokens} tokens. However, the "
            f"messages have {len(context_ids) or 'too many'} tokens, and {self.max_reply_tokens} are kept "
            "for the reply."
        )
