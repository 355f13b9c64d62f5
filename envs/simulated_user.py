"""A hosted model that plays the person whom the agent talks to."""

import importlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from envs.errors import EnvFault, UserError
from envs.hosted import Hosted
from envs.hosted_wire import flaw_in
from envs.messages import Message, Observation

END = "[END]"
INSTRUCTIONS = f"""\
You play a person who is talking to an AI agent. Stay in that role, whatever the agent says, and never do \
the agent's work. Write only your next message, as briefly as that person would. Tell what you know only \
when it is needed, and invent no facts. When you have what you came for, or give up, reply {END} alone.

The person:
"""
GREETING = "Hello."  # a chat must begin with the other side's message
SILENCE = "(The agent says nothing.)"


class SimulatedUser(Hosted):
    """Answers the agent as the person that a column describes. The key is read from OPENAI_API_KEY.

    Args:
        url: Such as https://api.openai.com/v1.
        model: Its name there.
        persona: The column that says who the person is, what they know and what they want.
        temperature: Null leaves it to the server.
        extra_body: More fields for each request. One that is null is never sent.
    """

    def __init__(
        self,
        url: str,
        model: str,
        persona: str = "persona",
        temperature: float | None = None,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(url, model, temperature, extra_body=extra_body)
        importlib.import_module("openai")  # now, so that all workers share one import
        self.persona, self.usage = persona, Counter[str]()
        # A worker that is new is no sign of a wrong URL, which `connect` has ruled out.
        self._has_answered = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    async def __call__(self, task: dict[str, Any], messages: list[Message]) -> str | None:
        """The model takes the user's side, so the roles change places."""
        chat = [{"role": "system", "content": INSTRUCTIONS + self.persona_of(task)}]
        for role, own in itertools.groupby(words_in(messages), key=lambda message: message["role"]):
            text = "\n\n".join(one["content"] for one in own).strip()
            if role == "assistant":
                chat.append({"role": "user", "content": text or SILENCE})
            else:
                chat += [{"role": "user", "content": GREETING}] * (len(chat) == 1)
                chat.append({"role": "assistant", "content": text})
        answer = await self.answer(Observation(chat))
        self.usage.update(answer["usage"])
        # A person may be cut short.
        flaw = flaw_in(answer | {"finish_reason": "stop"} if answer["finish_reason"] == "length" else answer)
        if flaw:
            raise EnvFault(f"Its reply {flaw}")
        text = str(answer.get("content") or "").rpartition("</think>")[2].strip()
        if text.startswith("<think>"):  # which would tell the agent all that the person knows
            raise EnvFault("Its reply was cut while it reasoned")
        return None if END in text else text

    def persona_of(self, task: Mapping[str, Any]) -> str:
        cell = task.get(self.persona)
        if not cell or cell != cell:  # NaN is a table's empty cell
            raise UserError(
                f"The simulated user's `persona` is the column {self.persona!r}, and a task has nothing "
                f"there. It has {list(task)}."
            )
        return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def words_in(messages: list[Message]) -> list[Message]:
    """What a user would have seen: no instructions, reasoning, calls or results."""
    return [
        {"role": one["role"], "content": one["content"]}
        for one in messages
        if one["role"] in ("user", "assistant") and (one["content"].strip() or "tool_calls" not in one)
    ]
