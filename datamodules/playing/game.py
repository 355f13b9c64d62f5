"""One episode in progress: the rules of a turn, whoever supplies the replies."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from datamodules.chat import Chat
from datamodules.chat.replies import ReplyFormat
from datamodules.episode import End, Episode, Turn
from datamodules.playing.pool import EnvPool
from envs.base import Info, Split, StepResult, checked_reset, checked_step
from envs.errors import EnvFault, UserError, describe_fault

RewardDensity = Literal["per_turn", "final", "success"]

MAX_OBSERVATION_CHARS = 1_000_000
MAX_ERROR_CHARS = 2000


@dataclass(frozen=True)
class Task:
    """`seed` picks the task from its split; `reply_seed` starts the episode's own random stream."""

    split: Split
    seed: int
    group: int
    reply_seed: int = 0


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

    def instructions(self, env_prompt: str) -> str:
        own = env_prompt if self.system_prompt is None else self.system_prompt
        return "\n\n".join(part for part in (own, self.reply_format.instructions) if part)

    def action_in(self, reply_ids: list[int], demonstrated: str | None = None) -> tuple[str | None, bool]:
        """The action, or None for a malformed reply; and whether the reply ended in its reasoning."""
        if demonstrated is not None:  # a tokenizer may not give every text back
            return self.reply_format.parse(demonstrated), False
        parsed = self.chat.parse(reply_ids)
        return None if parsed.is_cut else self.reply_format.parse(parsed.answer), parsed.is_cut

    def leaves_room(self, context_ids: list[int]) -> bool:
        return len(context_ids) + self.max_reply_tokens <= self.max_context_tokens


class Game:
    """Creation starts a reset, and `play` a step. After `settle` it is `over`, or has new `context_ids`."""

    def __init__(self, pool: EnvPool, task: Task, rules: Rules) -> None:
        self.env, self.task, self.rules = pool.take(), task, rules
        self._pool = pool
        self.episode = Episode(task=f"{task.split}-{task.seed}", group=task.group)
        self.over = False
        self.instructions = self.observation = ""
        self.context_ids: list[int] = []
        # Held-out episodes earn the environment's own rewards, so that runs of any density compare.
        self._density = rules.reward_density if task.split == "train" else "per_turn"
        self._withheld = 0.0
        reset = partial(self.env.reset, seed=task.seed, options={"split": task.split})
        self.env_call: Future[Any] = pool.submit(reset)
        self._pending: Callable[[], None] | None = partial(self._after_reset, self.env_call.result)

    def play(self, reply_ids: list[int], logprobs: list[float], reply: str | None = None) -> None:
        """Begin one turn. `reply` is the text, where it is known exactly."""
        rules = self.rules
        action, is_cut = rules.action_in(reply_ids, reply)
        reply = rules.chat.reply_text(reply_ids) if reply is None else reply
        turn = Turn(
            observation=self.observation,
            reply=reply,
            action=action or "",
            reward=-rules.format_penalty if action is None else 0.0,
            context_ids=self.context_ids,
            reply_ids=reply_ids,
            malformed=action is None,
            sampled_logprobs=torch.tensor(logprobs),
            cut_in_reasoning=is_cut,
        )
        self.episode.add(turn)
        self.env_call = self._pool.submit(partial(self.env.step, turn.action))
        self._pending = partial(self._after_step, self.env_call.result)

    def act(self, action: str) -> None:
        """Begin one turn with an expert's or a person's action."""
        if not isinstance(action, str):
            raise EnvFault(f"An action must be a string, not {type(action).__name__}")
        reply = self.rules.reply_format.wrap(action)
        self.play(self.rules.chat.reply_ids(reply), [], reply)

    def settle(self) -> None:
        """Wait for the environment."""
        pending, self._pending = self._pending, None
        if pending:
            pending()

    def _after_reset(self, result: Callable[[], tuple[str, Info]]) -> None:
        with self.failing_alone():
            observation, info = checked_reset(result())
            self.episode.task = str(info.get("task", self.episode.task))
            self.episode.env = str(info["env"]) if "env" in info else None
            self._note_metrics(info)
            self.observation = _checked_text(observation)
            self.instructions = self.rules.instructions(getattr(self.env, "system_prompt", ""))
        if not self.over:
            self._prompt()

    def _after_step(self, result: Callable[[], StepResult]) -> None:
        rules, turn = self.rules, self.episode.turns[-1]
        with self.failing_alone():
            observation, reward, terminated, truncated, info = checked_step(result())
            if reward is None or not math.isfinite(reward):
                raise EnvFault(f"The reward is {reward}")
            self._note_metrics(info)
            if self._density == "per_turn":
                turn.reward += float(reward)
            else:
                self._withheld += float(reward)
            if terminated and self._density == "success" and "success" not in info:
                raise UserError(
                    f"data.reward_density=success needs info['success'] at the end of an episode, and "
                    f"{self._pool.traits().name} gives none."
                )
            self.episode.success = bool(info.get("success", False))
            if not terminated:
                self.observation = _checked_text(observation)
        if self.over:
            return
        if terminated:
            self._finish("terminated")
        elif truncated or len(self.episode.turns) >= rules.max_turns:
            final = self._next_context()
            self.episode.final_context_ids = final if 0 < len(final) <= rules.max_context_tokens else None
            self._finish("truncated")
        else:
            self._prompt()

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An environment's fault ends this episode, not the run."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            self.episode.error = describe_fault(error)[:MAX_ERROR_CHARS]
            self.episode.success = False
            if isinstance(error, EnvFault):
                self.episode.env = self.episode.env or error.env
            self._finish("error")

    def _note_metrics(self, info: Info) -> None:
        for name, value in info.get("metrics", {}).items():
            if not math.isfinite(value):
                raise EnvFault(f"The metric {name!r} is {value}")
            self.episode.metrics[str(name)] = float(value)

    def _next_context(self) -> list[int]:
        """Empty for an observation that is too long even to tokenise."""
        if len(self.observation) > self.rules.max_observation_chars:
            return []
        return self.rules.chat.context_ids(self.instructions, self.episode.turns, self.observation)

    def _prompt(self) -> None:
        self.context_ids = self._next_context()
        if not self.context_ids or not self.rules.leaves_room(self.context_ids):
            self.episode.hit_context_limit = True
            if self.episode.turns:
                self.episode.turns[-1].reward -= self.rules.context_penalty
            self._finish("truncated")

    def _finish(self, end: End) -> None:
        self.episode.end = end
        self.over = True
        if self.episode.turns:
            self.episode.turns[-1].reward += (
                self.episode.success if self._density == "success" else self._withheld
            )


def _checked_text(observation: object) -> str:
    if not isinstance(observation, str):
        raise EnvFault(f"The observation must be a string, not {type(observation).__name__}")
    return observation
