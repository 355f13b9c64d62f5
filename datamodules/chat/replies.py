"""From a reply's text to the action in it, and back."""

from dataclasses import dataclass
from typing import Literal

THINK_START, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyFormat:
    """`plain`: the reply is the action. `tagged`: any reasoning, then the action in tags."""

    kind: Literal["plain", "tagged"] = "plain"
    tag: str = "action"

    @property
    def instructions(self) -> str:
        if self.kind == "plain":
            return ""
        return f"Think briefly, then end your reply with one action, as {self.wrap('your action')}."

    def wrap(self, action: str) -> str:
        return action if self.kind == "plain" else f"<{self.tag}>{action}</{self.tag}>"

    def parse(self, reply: str) -> str | None:
        """The action, or None if the reply is malformed. Nothing in a think block is an action."""
        answer = reply.rpartition(THINK_END)[2]
        if self.kind == "plain":
            return answer.strip()
        before, closed, _ = answer.partition(f"</{self.tag}>")
        reasoning, opened, action = before.rpartition(f"<{self.tag}>")
        if not (opened and closed) or THINK_START in reasoning:
            return None
        return action.strip() or None
