"""One episode in progress: what a turn is paid and how the episode ends, whoever plays it."""

import random
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from datamodules.chat.transcript import digest
from datamodules.episode import End, Episode, Turn
from datamodules.playing.conversation import Conversation
from datamodules.playing.exchange import Answer, Exchange
from datamodules.playing.guard import Opening
from datamodules.playing.rules import Rules
from datamodules.playing.seat import Calls, Crash, Seat
from datamodules.playing.task import Task
from datamodules.workers.pool import EnvPool
from envs.base import FIRST_TRAINING_SEED, Info, ResetResult
from envs.checking import UNSCORED
from envs.errors import EnvFault, UserError, describe_fault
from envs.messages import Action, NoRoom, Observation

MAX_ERROR_CHARS = 2000
MAX_HELD_OUT_DRAWS = 10_000


@dataclass
class Question:
    """A turn's state, kept for a teacher."""

    exchange: Exchange
    shown: Observation
    advice: Future[Any] | None = None  # the expert's, which only the instance in that very state can give


class Game:
    """Creation starts a reset, and `play` a step. After `settle` it is `over`, or has a new `observation`."""

    def __init__(self, pool: EnvPool, task: Task, rules: Rules) -> None:
        self.pool, self.task, self.rules = pool, task, rules
        self._seat = Seat(pool, task.split, rules.may_replay)
        self.episode = Episode(task=f"{task.split}-{task.seed}", group=task.group)
        self.over = False
        self.opening: Opening | None = None  # once a reset has worked
        self.conversation = Conversation(rules, "", "")  # until then
        self.info: Info = {}  # the environment's latest
        self.questions: list[Question] = []  # one for each turn, in DAgger
        self.flaw = ""  # of the first reply that its writer refused, cut or left empty
        self._refusals = 0  # of observations that do not fit, since the last turn
        # Held-out episodes earn the environment's own rewards, so that runs of any density compare.
        self._density = (
            rules.reward_density if task.split == "train" or rules.pays_held_out_alike else "per_turn"
        )
        self._withheld, self._unanswered, self._seed = 0.0, "", task.seed
        self._begin(self._reset())

    @property
    def env(self) -> Any:
        return self._seat.env

    @property
    def observation(self) -> Observation:
        return self.conversation.latest.observation

    @property
    def context_ids(self) -> list[int]:
        return self.conversation.latest.context_ids

    def play(self, answer: Answer) -> None:
        """Begin one turn."""
        if self.rules.teacher:
            self.questions.append(Question(self.conversation.latest, self.conversation.shown()))
        turn, action = self.conversation.answer(answer, len(self.episode.turns) + 1 >= self.rules.max_turns)
        turn.reward = -self.rules.format_penalty if turn.malformed else 0.0
        turn.state, turn.privileged_ids = self._state(), self._privileged_ids(turn.context_ids)
        self.episode.add(turn)
        self._unanswered, self._refusals = "", 0
        self._begin(self._step(action, asks_expert=self.rules.teacher == "expert"))

    def settle(self) -> None:
        """Wait for the environment."""
        while self.advance():
            pass

    def advance(self) -> bool:
        """Wait for one call to it. Returns whether another is under way, as after a fault."""
        call = next(self._calls, None)
        self.env_call: Future[Any] = call or self.env_call
        return call is not None

    def leave(self) -> None:
        """Give the instance back."""
        self.pool.give_back(
            self.env, broken=self.episode.end == "error" and not self.episode.hit_context_limit
        )

    def _state(self) -> str | None:
        return digest(self.info["state"]).hex() if "state" in self.info else None

    def with_open_turn(self) -> Episode:
        """A copy of the episode so far, which ends with the turn that awaits its reply."""
        turn = Turn("", "", "", 0.0, self.context_ids, [])
        turn.privileged_ids = self._privileged_ids(self.context_ids)
        return replace(self.episode, turns=[*self.episode.turns, turn])

    def _privileged_ids(self, context_ids: list[int]) -> list[int]:
        """As many as the context has room for."""
        text, room = self.info.get("privileged", ""), self.rules.max_context_tokens - len(context_ids)
        return self.rules.chat.literal(text[: self.rules.max_observation_chars])[:room] if text else []

    def _begin(self, calls: Calls[None]) -> None:
        self._calls = calls
        self.advance()

    def _reset(self) -> Calls[None]:
        with self.failing_alone():
            observation, info = yield from self._draw_a_task()
            self.info = info
            self.episode.env, self.episode.cluster = info.get("env"), info.get("cluster")
            self.episode.metrics |= info.get("metrics", {})
            self.conversation = Conversation(self.rules, getattr(self.env, "system_prompt", ""), observation)
        if not self.over:
            yield from self._make_room()

    def _draw_a_task(self) -> Calls[ResetResult]:
        """In training, a held-out task gives way to another: the same one for a whole group."""
        split, seed = self.task.split, self.task.seed
        guard, others = self.rules.guard if split == "train" else None, random.Random(seed)
        while self.episode.held_out_draws < MAX_HELD_OUT_DRAWS:
            self._seed = seed
            observation, info = yield from self._seat.reset(seed)
            task = info.get("task", f"{split}-{seed}")
            opening = Opening.of(self.pool.traits(), task, observation)
            if not (guard and guard.bars(opening)):
                self._name(task)
                self.opening = opening
                return observation, info
            self.episode.held_out_draws += 1
            seed = others.randrange(FIRST_TRAINING_SEED, 2**30)
        raise UserError(f"{MAX_HELD_OUT_DRAWS:,} training seeds in a row gave only held-out tasks.")

    def _name(self, task: str) -> None:
        self.episode.task, self.episode.row = task, self.pool.traits().row_of(task)

    def _name_unopened(self) -> None:
        """Or a kind of task whose reset fails would be missing from that kind's figures."""
        member, task = self.pool.traits().task_at(self.task.split, self._seed)
        self.episode.env = self.episode.env or member
        if task:
            self._name(task)

    def _step(self, action: Action, asks_expert: bool = False) -> Calls[None]:
        rules, turns = self.rules, self.episode.turns
        if asks_expert:
            self.questions[-1].advice = advice = self.pool.submit(self.env.expert)
            yield advice
            wait([advice])
        with self.failing_alone():
            observation, reward, terminated, truncated, info = yield from self._seat.step(action)
            self.info = info
            self.episode.metrics |= info.get("metrics", {})
            self.episode.unscored = info.get(UNSCORED, False)
            if self._density == "per_turn" and turns:
                turns[-1].reward += reward
            else:
                self._withheld += reward
            if terminated and self._density == "success" and "success" not in info:
                raise UserError(
                    f"data.reward_density=success needs info['success'] at the end of an episode, and "
                    f"{self.pool.traits().name} gives none."
                )
            self.episode.success = info.get("success", False)
            self._unanswered = str(observation)[: rules.max_observation_chars]
            if not (terminated or (truncated and self._refusals)):
                self.conversation.hear(observation)
        if self.over:
            return
        if self._refusals and (terminated or truncated):
            self._end_at_context_limit()
        elif terminated:
            self._finish("terminated")
        elif truncated or len(self.episode.turns) >= rules.max_turns:
            final = [] if truncated and self.conversation.dialect.scores_a_cut else self.context_ids
            if 0 < len(final) <= rules.max_context_tokens:
                self.episode.final_context_ids = final + self._privileged_ids(final)
            self._finish("truncated")
        else:
            yield from self._make_room()

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An environment's fault ends this episode, not the run."""
        try:
            yield
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            self.episode.error = describe_fault(error)[:MAX_ERROR_CHARS]
            self.episode.success, self.episode.spoilt = False, not isinstance(error, Crash)
            if isinstance(error, EnvFault):
                self.episode.env = self.episode.env or error.env
            self._finish("error")

    def _make_room(self) -> Calls[None]:
        if self.rules.leaves_room(self.context_ids):
            return
        if self._refusals < self.conversation.dialect.most_refusals:
            self._refusals += 1
            yield from self._step(NoRoom(self.rules.no_room(self.context_ids)))
        else:
            self._end_at_context_limit()

    def _end_at_context_limit(self) -> None:
        self.episode.hit_context_limit = True
        if self.episode.turns:
            self.episode.turns[-1].reward -= self.rules.context_penalty
            self._finish("truncated")
        else:
            self.episode.error = (
                f"The first prompt, {self.observation!s:.40}…, leaves {self.rules.lacks_room()}"
            )
            self.episode.success = False
            self._finish("error")

    def _finish(self, end: End) -> None:
        self.episode.end, self.episode.final_observation = end, self._unanswered
        self.over, self.episode.replayed = True, self._seat.was_replayed
        self.episode.spoilt |= self._seat.has_strayed and end != "error"
        if self.episode.turns:
            self.episode.turns[-1].reward += (
                self.episode.success if self._density == "success" else self._withheld
            )
        self.episode.metrics |= self.conversation.metrics()
        if self.opening:
            self.episode.messages = self.conversation.messages()
        else:
            self._name_unopened()
