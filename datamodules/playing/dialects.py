"""The boundary between an environment and a conversation. Only here does a text game differ."""

import json
from dataclasses import dataclass, replace
from typing import Any

from datamodules.chat.replies import THINK_END
from datamodules.episode import Turn
from datamodules.playing.rules import Rules
from envs.messages import Action, Message, Observation, Reply


@dataclass(frozen=True)
class Dialect:
    """That of an environment which gives an `Observation`, and takes a `Reply`."""

    rules: Rules
    env_prompt: str = ""

    most_refusals = 100  # in a row. Told that it has no room, it may ask with less, or pay what is earned
    scores_a_cut = True  # as the conversation stands, so that nothing is left to value
    may_rewrite_history = True

    def instructed(self, observation: Observation) -> Observation:
        """With the system message that the run gives it, which shows any schema."""
        own = [one["content"] for one in observation.messages[:1] if one["role"] == "system"]
        text = self._instructions(own[0] if own else self.env_prompt)
        if observation.schema is not None:
            text = "\n\n".join(filter(None, [text, _asking_for_json(observation)]))
        if own == [text] * bool(text):
            return observation
        system = [{"role": "system", "content": text}] * bool(text)
        return replace(observation, messages=system + observation.messages[len(own) :])

    def size(self, observation: Observation) -> int:
        """What `data.max_observation_chars` limits."""
        return len(json.dumps([observation.messages, observation.tools], ensure_ascii=False)) + len(
            observation.prefill
        )

    def spelt(self, action: str) -> str:
        """The reply that takes an action."""
        return action

    def read(self, reply: Reply, turn: Turn, is_sampled: bool) -> Reply:
        """Gives the turn its action."""
        turn.action, turn.malformed = reply.text, turn.cut_in_reasoning
        return reply

    def action(self, reply: Reply, turn: Turn) -> Action:
        return reply

    def demonstration(self, messages: list[Message], tools: list[Any], usual: str) -> dict[str, Any]:
        """A row for a file, in which one with no system message gets the `usual` one."""
        return {"messages": messages, "tools": tools}

    def _instructions(self, own: str) -> str:
        return own if self.rules.system_prompt is None else self.rules.system_prompt


class TextDialect(Dialect):
    """That of one which gives a user's message as text, and takes the action in a reply as text."""

    most_refusals = 0
    scores_a_cut = may_rewrite_history = False

    def size(self, observation: Observation) -> int:
        return len(observation.messages[-1]["content"])

    def spelt(self, action: str) -> str:
        return self.rules.reply_format.wrap(action)

    def read(self, reply: Reply, turn: Turn, is_sampled: bool) -> Reply:
        text = reply.text if is_sampled else turn.reply  # a tokenizer may not give every text back
        turn.cut_in_reasoning &= is_sampled
        action = None if turn.cut_in_reasoning else self.rules.reply_format.parse(text)
        turn.action, turn.malformed = action or "", action is None
        fields = {"role": "assistant"} if THINK_END in text else reply.message  # or it would reason twice
        return Reply(text, fields | {"content": text})

    def action(self, reply: Reply, turn: Turn) -> Action:
        return turn.action

    def demonstration(self, messages: list[Message], tools: list[Any], usual: str) -> dict[str, Any]:
        own = self._instructions(self.env_prompt)
        return {"messages": [{"role": "system", "content": own}] * (own != usual) + messages[bool(own) :]}

    def _instructions(self, own: str) -> str:
        return self.rules.instructions(self.env_prompt)


def _asking_for_json(observation: Observation) -> str:
    lead = "When you call no tool, reply" if observation.tools else "Reply"
    return (
        f"{lead} with only JSON that fits this schema:\n{json.dumps(observation.schema, ensure_ascii=False)}"
    )
