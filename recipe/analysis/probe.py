"""Plays an environment as no model would, to find its faults before a run does."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from datamodules.demos.from_expert import Expert
from datamodules.episode import Episode
from datamodules.playing.game import Game
from datamodules.playing.player import Player
from datamodules.playing.rules import Rules
from datamodules.playing.task import Task
from datamodules.tasks.held_out import FIRST_SEEDS
from datamodules.workers.pool import EnvPool
from envs.base import Info, Split
from envs.errors import UserError
from envs.messages import Observation, Tool
from recipe.analysis.repetition import repeats_history

SECONDS_A_PART = 3.0  # a slow environment gets fewer tasks, but never fewer than two
EPISODES, RESETS = 20, 100
IDLE_ACTION = "no such action"
AWKWARD_ACTIONS = ("", " \n", "a\x00b", "\\", "'\"{0} %s", "日本語 🙂", "-1", "word " * 500)
LARGE_RETURN = 100
GUESSES = 8


class Scripted(Player):
    """It takes its actions in order, and then idles."""

    def __init__(self, *actions: str) -> None:
        self._left = iter(actions)

    def answer(self, observation: Observation) -> str:
        return next(self._left, IDLE_ACTION)


class Guesser(Player):
    """It answers with one of the task's other cells."""

    def __init__(self, cell: int) -> None:
        self._cell = cell

    def ask(self, game: Game) -> Future[str]:
        return game.pool.submit(lambda: next(iter(game.env.guesses()[self._cell :]), IDLE_ACTION))


@dataclass
class Findings:
    """Each line is printed as it is found. Faults would spoil a run; warnings may be meant."""

    say: Callable[[str], None]
    faults: list[str] = field(default_factory=list)

    def ok(self, text: str) -> None:
        self.say(f"  ok       {text}")

    def note(self, text: str) -> None:
        self.say(f"  {text}")

    def warn(self, text: str) -> None:
        self.say(f"  warning  {text}")

    def fault(self, text: str) -> None:
        self.faults.append(text)
        self.say(f"  FAULT    {text}")


@dataclass
class Played:
    seed: int
    episode: Episode
    instructions: str
    opening: str
    tools: list[Tool]
    first_info: Info
    last_info: Info

    @property
    def broke(self) -> bool:
        """A prompt that is too long is not the environment's fault."""
        return self.episode.end == "error" and not self.episode.hit_context_limit

    @property
    def story(self) -> object:
        turns = [(turn.observation, turn.reward) for turn in self.episode.turns]
        return self.episode.task, self.instructions, self.opening, turns, self.episode.end


@dataclass
class Probe:
    pool: EnvPool
    rules: Rules
    findings: Findings
    split: Split = "train"
    needs_expert: bool = False
    is_paid_elsewhere: bool = False  # by what only `fit` and `--play` call
    is_judged: bool = False  # so its own reward need never vary
    solved: list[Played] = field(default_factory=list)  # the expert's episodes, once it has been examined

    def __post_init__(self) -> None:
        self.rules = replace(self.rules, may_replay=False)  # a replay would hide a fault that comes and goes

    def play(self, index: int, player: Player, split: Split | None = None, turns: float = math.inf) -> Played:
        split = split or self.split
        game = Game(self.pool, Task(split, FIRST_SEEDS[split] + index, index), self.rules)
        game.settle()
        opening, first_info = game.observation, _info(game)
        while not game.over and len(game.episode.turns) < turns:
            player.move([game])
            game.settle()
        game.leave()
        shown = game.conversation.instructions, str(opening), opening.tools
        return Played(game.task.seed, game.episode, *shown, first_info, _info(game))

    def replay(self, index: int, played: Played) -> Played:
        return self.play(index, Scripted(*(turn.action for turn in played.episode.turns)))

    def examine(self) -> list[Episode]:
        """Returns episodes to measure: the expert's, or else idle ones."""
        if not self._resets():
            return []
        idle = [self.play(index, Scripted()) for index in _for_a_while(EPISODES)]
        if not self._steps(idle):
            return []
        try:
            solved = self._expert(len(idle))
        except UserError as error:  # such as a mixture's member that has none
            (self.findings.fault if self.needs_expert else self.findings.warn)(str(error))
            solved = []
        if not self.findings.faults:
            self._lacks_success(solved or idle)
        self.solved = solved
        self._repeats(solved or idle)
        self._history(idle, solved)
        self._rewards(idle, solved)
        if not self.is_judged:
            self._variation(idle + solved)
        return [played.episode for played in solved or idle]

    def tasks(self, split: Split) -> list[Played]:
        return [self.play(index, Scripted(), split, turns=0) for index in _for_a_while(RESETS)]

    def _resets(self) -> bool:
        opened = self.tasks(self.split)
        if self._failed(opened, "reset()"):
            return False
        if any("task" not in played.first_info for played in opened if played.episode.end != "error"):
            self.findings.fault("reset() gives no info['task'], so nothing can tell two tasks apart.")
        elif len({played.episode.task for played in opened}) == 1:
            self.findings.warn(f"{len(opened)} seeds all give the task {opened[0].episode.task!r}.")
        if not all(played.opening.strip() for played in opened):
            self.findings.warn("reset() gives an empty observation.")
        return True

    def _steps(self, idle: list[Played]) -> bool:
        if self._failed(idle, f"step({IDLE_ACTION!r})"):
            return False
        for action in AWKWARD_ACTIONS:
            played = self.play(0, Scripted(action), turns=1)
            if self._failed([played], f"step({action!r:.30}), as a model may send it,"):
                return False
        self.findings.ok("reset() and step() give what they should, whatever the action.")
        return True

    def _expert(self, count: int) -> list[Played]:
        if not self.pool.traits().expert:
            self.findings.ok("There is no expert(), so SFT needs a file of demonstrations.")
            return []
        indices = itertools.islice(_for_a_while(EPISODES), count)
        solved = [self.play(index, Expert()) for index in indices]
        if self._failed(solved, "Following expert()"):
            return []
        wins = sum(played.episode.success for played in solved)
        cut = sum(
            played.episode.end == "truncated" and not played.episode.hit_context_limit for played in solved
        )
        text = f"The expert succeeds in {wins} of {len(solved)} episodes"
        text += f", and the turn limit (data.max_turns={self.rules.max_turns}) cuts {cut}." if cut else "."
        if not wins and self._lacks_success(solved):
            return []
        if not wins and not any(played.episode.hit_context_limit for played in solved):
            self.findings.fault(text)
        else:
            (self.findings.warn if cut or 2 * wins < len(solved) else self.findings.ok)(text)
        return solved

    def _lacks_success(self, attempts: list[Played]) -> bool:
        if lacks := any(p.episode.end == "terminated" and "success" not in p.last_info for p in attempts):
            self.findings.fault("An episode ends with no info['success'], so success rates would read 0.")
        return lacks

    def _repeats(self, first: list[Played]) -> None:
        """In the opposite order, so that state which outlives a reset shows too."""
        for index in reversed(range(min(3, len(first)))):
            again = self.replay(index, first[index])
            if (again.episode.task, again.opening) != (first[index].episode.task, first[index].opening):
                self.findings.fault(
                    f"It is not deterministic: reset(seed={again.seed}) gave two different tasks."
                )
                return
            if again.story != first[index].story and not self._differs_by_asking(index, again):
                self.findings.warn(
                    f"It is not deterministic: the same actions from seed {again.seed} went two ways, so no "
                    "run can be repeated. Draw from a generator that reset() seeds."
                )
                return
        self.findings.ok("The same seed and actions give the same episode.")

    def _differs_by_asking(self, index: int, unasked: Played) -> bool:
        """An expert that changes the episode is no chance, and is named elsewhere."""
        return (
            bool(self.solved)
            and self.play(index, Expert()).story == self.solved[index].story
            and self.replay(index, unasked).story == unasked.story
        )

    def _history(self, idle: list[Played], solved: list[Played]) -> None:
        episodes = ([played.episode for played in side] for side in (idle, solved))
        if self.rules.chat.history_turns != 0 and repeats_history(*episodes):
            self.findings.warn(
                "Each observation repeats the whole history, and the prompt keeps the earlier ones too, so "
                "it grows with the square of the turns. Set data.history_turns=0, or return only what is new."
            )

    def _rewards(self, idle: list[Played], solved: list[Played]) -> None:
        episodes = [played.episode for played in idle + solved]
        rewards = [turn.reward for episode in episodes for turn in episode.turns] or [0.0]
        returns = [episode.total_reward for episode in episodes]
        text = f"Rewards run from {min(rewards):g} to {max(rewards):g}, and returns from "
        text += f"{min(returns):g} to {max(returns):g}."
        if max(map(abs, returns)) > LARGE_RETURN:
            self.findings.warn(f"{text} The defaults of kl.coef and the penalties suit returns near 1.")
        else:
            self.findings.ok(text)
        if any(played.episode.success for played in solved):
            expert, idler = (
                sum(p.episode.total_reward for p in side[: len(solved)]) for side in (solved, idle)
            )
            if idler >= expert:
                (self.findings.warn if self.is_paid_elsewhere else self.findings.fault)(
                    f"Doing nothing earns {idler / len(solved):g} an episode and the expert "
                    f"{expert / len(solved):g}, so the environment's reward cannot teach the task."
                )

    def _variation(self, attempts: list[Played]) -> None:
        returns, tried = {played.episode.total_reward for played in attempts}, "idle replies"
        if self.pool.traits().has_rows:
            tried += " and each of a task's other cells as the answer"
            for index, cell in itertools.product(range(3), range(GUESSES)):
                played = self.play(index, Guesser(cell), turns=1) if len(returns) == 1 else attempts[0]
                returns |= {played.episode.total_reward} if played.episode.end != "error" else set()
        if len(returns) == 1:
            self.findings.warn(
                f"The reward never varies: it is {returns.pop():g} for {tried}. Unless better play earns "
                "more, RL has nothing to learn from."
            )

    def _failed(self, attempts: list[Played], what: str) -> bool:
        if failed := [played for played in attempts if played.broke]:
            self.findings.fault(
                f"{what} fails in {len(failed)} of {len(attempts)} tries. With seed {failed[0].seed}: "
                f"{failed[0].episode.error}"
            )
        return bool(failed)


def compare_splits(train: Probe, held_out: Probe) -> None:
    findings = train.findings
    opened = {"train": train.tasks("train"), "val": held_out.tasks("val"), "test": []}
    try:
        opened["test"] = held_out.tasks("test")
    except UserError as error:  # `fit` never plays it
        findings.warn(f"There is no test split: {error}")
    tasks = {split: {p.episode.task for p in opened[split] if not p.broke} for split in opened}
    sound = True
    for split in ("val", "test"):
        if failed := [played.episode.error for played in opened[split] if played.broke]:
            (findings.fault if split == "val" else findings.warn)(
                f"reset() fails in the {split} split: {failed[0]}"
            )
    for one, other in itertools.combinations(tasks, 2):
        if shared := tasks[one] & tasks[other]:
            findings.fault(
                f"The {one} and {other} splits overlap, in {len(shared)} tasks such as {min(shared)!r}."
            )
            sound = False
    seen = {played.opening for played in opened["train"]}
    repeated = [played.opening for played in opened["val"] if played.opening in seen]
    if sound and len(seen) > 1 and repeated:
        findings.warn(
            f"{len(repeated)} of {len(opened['val'])} validation tasks open just as a training task does. "
            "If they are the same tasks, the splits overlap: info['task'] should name a task's content, not "
            "its seed."
        )
    elif sound:
        counts = ", ".join(f"{len(tasks[split])} {split}" for split in tasks)
        findings.ok(f"No task is in two splits, of {counts}.")


def _for_a_while(most: int) -> Iterator[int]:
    deadline = time.monotonic() + SECONDS_A_PART
    return itertools.takewhile(lambda index: index < 2 or time.monotonic() < deadline, range(most))


def _info(game: Game) -> Info:
    return {} if game.episode.end == "error" else game.info
