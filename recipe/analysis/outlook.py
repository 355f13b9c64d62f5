"""What the model's own episodes say of RL's chances, and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass

from datamodules.episode import Episode, Phase, turns_of
from datamodules.playing.rules import Rules
from modules.algorithm.credit import groups_of
from recipe.analysis.intervals import rate_interval

FEWEST_EPISODES, FEWEST_TASKS = 16, 4  # from which a lack of signal is believed
MANY, FEW_GROUPS, NEARLY_ALL = 0.25, 0.15, 0.9
ROUNDING = 1e-6


@dataclass(frozen=True)
class Outlook:
    episodes: list[Episode]
    rules: Rules
    phases: Sequence[Phase]  # of the epochs to come
    first_epoch: int = 0
    teacher_kl: float | None = None  # with `model.teacher`, in nats a turn
    advantages_teach: bool = False  # as `fit` judged them, after every callback

    @property
    def groups(self) -> list[list[Episode]]:
        return groups_of(self.episodes)

    @property
    def has_groups(self) -> bool:
        return len(self.groups) < len(self.episodes)

    @property
    def success(self) -> float:
        return _share([episode.success for episode in self.episodes])

    @property
    def cut(self) -> float:
        limit, stops = self.rules.max_reply_tokens, self.rules.chat.stop_token_ids
        replies = [turn.reply_ids for turn in turns_of(self.episodes)]
        return _share([len(ids) >= limit and ids[-1] not in stops for ids in replies])

    @property
    def malformed(self) -> float:
        turns = turns_of(self.episodes)
        return _share([turn.malformed or not all(call["name"] for call in turn.tool_calls) for turn in turns])

    @property
    def out_of_context(self) -> float:
        return _share([episode.hit_context_limit for episode in self.episodes])

    def signal(self, with_penalties: bool = True) -> float:
        """The share of groups whose returns differ. Without groups, all episodes count as one."""
        earned = (lambda episode: episode.total_reward) if with_penalties else self._earned_by_the_task
        groups = self.groups if self.has_groups else [self.episodes]
        returns = [[earned(one) for one in group if one.trainable] or [0.0] for group in groups]
        return _share([max(own) - min(own) > ROUNDING for own in returns])

    def figures(self) -> list[str]:
        episodes, tasks, signal = self.episodes, len(self.groups), self.signal()
        low, high = rate_interval(self.success, tasks)
        mean = sum(episode.total_reward for episode in episodes) / len(episodes)
        lines = [
            f"Success: {self.success:.0%} of {len(episodes)} episodes on {tasks} tasks (95% interval "
            f"{low:.0%} to {high:.0%}). The mean return is {mean:.3g}.",
            f"Signal: {signal:.0%} of {tasks} groups have returns that differ."
            if self.has_groups
            else "Signal: with data.group_size=1 there are no groups. Between tasks, returns "
            f"{'differ' if signal else 'do not differ'}.",
            f"Replies: {self.cut:.0%} are cut at data.max_reply_tokens={self.rules.max_reply_tokens}, and "
            f"{self.malformed:.0%} are malformed.",
        ]
        if signal and not self.signal(with_penalties=False):
            lines[1] += " Only penalties make the difference."
        if self.teacher_kl is not None:
            lines[1] += f" The KL to model.teacher is {self.teacher_kl:.3g} nats a turn."
        failed = sum(episode.failed for episode in episodes)
        if failed or self.out_of_context:
            lines.append(f"Ends: {self.out_of_context:.0%} met data.max_context_tokens, and {failed} failed.")
        return lines

    def advice(self) -> tuple[bool, str]:
        """Whether the run is hopeless as it stands, and one sentence."""
        if self.phases and "rl" not in self.phases:
            return False, "Start the run: it ends before any RL, and so needs no signal from rewards."
        if imitation := [phase for phase in self.phases if phase in ("sft", "dagger")]:
            return False, self._before_imitation(imitation)
        if abs(self.teacher_kl or 0) > 100 * ROUNDING:
            if self.cut > MANY and self.success < 0.5:
                return False, (
                    f"Raise data.max_reply_tokens: model.teacher gives a signal, but {self.cut:.0%} of "
                    "replies are cut."
                )
            return False, "Start the run: model.teacher gives a signal at every token, whatever the rewards."
        signal = self.signal(with_penalties=False)
        if self.advantages_teach and len({episode.total_reward for episode in self.episodes}) == 1:
            return False, "Start the run: all returns are equal, but the advantages give a signal."
        if self._is_too_few:
            return False, (
                f"Use --play={max(64, 8 * len(self.groups[0]))}: {len(self.episodes)} episodes on "
                f"{len(self.groups)} tasks are too few to tell whether RL has enough to learn from."
            )
        if not self.success and any(episode.verdict for episode in self.episodes):
            if signal < FEW_GROUPS:
                return not signal, (
                    f"{self._remedy or 'Sharpen the rubric, or raise data.temperature'}: the judge tells "
                    f"episodes apart in {signal:.0%} of groups."
                )
            return (
                False,
                f"{self._remedy or 'Start the run'}: the judge tells episodes apart, so RL has a signal.",
            )
        if not self.success and not signal:
            teacher = ", model.teacher agrees with the model" * (self.teacher_kl is not None)
            return True, (
                f"{self._remedy or 'Add demonstrations (data.demos and phases.sft_epochs) or easier tasks'}: "
                f"no episode succeeded{teacher} and the task's rewards favour none, so RL has nothing to "
                "learn the task from."
            )
        return False, self._with_some_hope(signal)

    def _with_some_hope(self, signal: float) -> str:
        if self.success >= NEARLY_ALL and (signal < 0.5 or not self.has_groups):
            return f"Use harder tasks: these are too easy, with {self.success:.0%} solved already."
        if self._remedy and self.success < 0.5:
            return f"{self._remedy}: as it is, {self.success:.0%} of episodes succeed."
        if not self.success:
            source = "partial rewards" if self.has_groups else "returns that may differ only by task"
            return f"Add demonstrations if you can: no episode succeeded, so RL has only {source}."
        if signal < FEW_GROUPS:
            return (
                f"Raise data.temperature or data.group_size: {signal:.0%} of groups give a signal, since a "
                "task nearly always ends the same way."
            )
        if not self.has_groups:
            return "Start the run: some episodes succeed and some fail, which the critic can learn from."
        return "All is well, so start the run: the model sometimes succeeds, and RL has a signal."

    def _before_imitation(self, imitation: Sequence[Phase]) -> str:
        names = " and ".join(dict.fromkeys("SFT" if phase == "sft" else "DAgger" for phase in imitation))
        if 0 < self.success < NEARLY_ALL and self.signal(False) >= FEW_GROUPS and not self._is_too_few:
            return f"Start the run: the model gives a signal even before its {names}."
        end = self.first_epoch + len(imitation)
        return (
            f"The model has not had its {names} yet, so these figures say little of RL: run `fit` "
            f"with --trainer.max_epochs={end}, and then this check with --ckpt_path RUN and "
            f"--trainer.max_epochs={self.first_epoch + len(self.phases)}."
        )

    @property
    def _is_too_few(self) -> bool:
        return len(self.episodes) < FEWEST_EPISODES or len(self.groups) < FEWEST_TASKS

    @property
    def _remedy(self) -> str | None:
        """For what keeps the model from acting at all."""
        if self.cut > MANY:
            return "Raise data.max_reply_tokens, or add demonstrations if the cut replies only ramble"
        if self.out_of_context > MANY:
            return "Raise data.max_context_tokens, or set data.history_turns"
        if self.malformed > MANY:
            return "Add demonstrations of the reply format (data.demos and phases.sft_epochs)"
        return None

    def _earned_by_the_task(self, episode: Episode) -> float:
        penalties = self.rules.format_penalty * sum(turn.malformed for turn in episode.turns)
        return episode.total_reward + penalties + self.rules.context_penalty * episode.hit_context_limit


def _share(flags: list[bool]) -> float:
    return sum(flags) / max(1, len(flags))
