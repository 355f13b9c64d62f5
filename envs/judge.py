"""A hosted model that scores a group's conversations by a rubric."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from envs.errors import EnvFault, UserError
from envs.hosted import Hosted
from envs.hosted_wire import flaw_in
from envs.judge_prompt import INSTRUCTIONS, TOP_SCORE, case_for, schema_for
from envs.messages import Message, Observation

FEWEST_CHARS = 1000
_COLUMN = re.compile(r"\{(\{[^\W\d][\w.-]*\})\}|\{([^\W\d][\w.-]*)\}")


@dataclass
class Ranking:
    """Each list has an entry for each conversation. `usage` has the tokens that it cost."""

    scores: list[float]
    reasons: list[str]
    cuts: list[bool]
    usage: dict[str, int] = field(default_factory=dict)


class Unreadable(EnvFault):
    """An answer that was paid for, and holds no verdict."""

    def __init__(self, message: str, usage: dict[str, int]) -> None:
        super().__init__(message)
        self.usage = usage


class Judge(Hosted):
    """Scores conversations side by side, from 0 to 1. The key is read from OPENAI_API_KEY.

    Args:
        url: Such as https://api.openai.com/v1.
        model: Its name there.
        rubric: What makes an episode good. `{name}` quotes that column of the task, and `{{name}}` does not.
        max_chars: A longer conversation is cut to about this, by leaving out the middles of its longest
            messages.
        temperature: Null leaves it to the server.
        extra_body: More fields for each request. One that is null is never sent.
    """

    def __init__(
        self,
        url: str,
        model: str,
        rubric: str,
        max_chars: int = 20_000,
        temperature: float | None = None,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(url, model, temperature, extra_body=extra_body)
        if re.fullmatch(r"\s*|\S+\.(txt|md)", rubric):
            raise UserError(f"The judge's `rubric` is the very text that says what is good, not {rubric!r}.")
        if max_chars < FEWEST_CHARS:
            raise UserError(f"The judge's `max_chars` must be at least {FEWEST_CHARS}, not {max_chars}.")
        self.rubric, self.max_chars = rubric, max_chars

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, INSTRUCTIONS, self.rubric, self.max_chars]

    async def __call__(self, task: dict[str, Any], conversations: list[list[Message]]) -> list[float]:
        return (await self.rank(task, conversations)).scores

    async def rank(self, task: dict[str, Any], conversations: list[list[Message]]) -> Ranking:
        case, cuts = case_for(conversations, self.max_chars)
        instructions = f"{INSTRUCTIONS}\n\nRubric:\n{self.rubric_for(task)}"
        asked = Observation([{"role": "system", "content": instructions}, {"role": "user", "content": case}])
        form = {"name": "verdicts", "strict": True, "schema": schema_for(len(conversations))}
        answer = await self.answer(asked, response_format={"type": "json_schema", "json_schema": form})
        text, flaw = str(answer.get("content") or ""), flaw_in(answer)
        if flaw or not (verdicts := verdicts_in(text, len(conversations))):
            flaw = (
                flaw or f"does not give each of {len(conversations)} episodes a score from 0 to {TOP_SCORE}"
            )
            raise Unreadable(f"The judge's reply {flaw}: {text:.200}", answer["usage"])
        scores = [one["score"] / TOP_SCORE for one in verdicts]
        return Ranking(scores, [str(one.get("reason", "")) for one in verdicts], cuts, answer["usage"])

    def rubric_for(self, task: Mapping[str, Any]) -> str:
        def quoted(found: re.Match[str]) -> str:
            if found[1]:
                return found[1]
            if found[2] not in task:
                raise UserError(
                    f"The judge's rubric quotes {found[0]}, and a task has only {list(task)}. Write "
                    f"{{{found[0]}}} for that very text."
                )
            cell = task[found[2]]
            return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)

        return _COLUMN.sub(quoted, self.rubric)


def verdicts_in(text: str, count: int) -> Sequence[dict[str, Any]]:
    """Empty unless the text holds just one set. Of two, either may be what an episode told it to say."""
    text, names = text.strip(), [str(number) for number in range(1, count + 1)]
    if not text.startswith("{"):
        text = text.split("</think>", 1)[-1]
    found, end = [], 0
    while (start := text.find("{", end)) >= 0:
        try:
            given, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
            continue
        found += [given] * (given.keys() == set(names))
    verdicts = [found[0][name] for name in names] if len(found) == 1 else []
    scores = (one.get("score") if isinstance(one, dict) else None for one in verdicts)
    return verdicts if all(type(one) in (int, float) and 0 <= one <= TOP_SCORE for one in scores) else []  # type: ignore[operator]
