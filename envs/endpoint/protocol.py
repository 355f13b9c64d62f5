"""What the protocols share: their interface, and their refusals."""

import json
from collections.abc import Iterator
from typing import Any

from envs.messages import Observation, Reply

Json = dict[str, Any]


class Refusal(Exception):
    """A request that gets an error. Clients retry no status below 408."""

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


NO_ROOM = "context_length_exceeded"


def no_room(message: str) -> Refusal:
    return Refusal(message, NO_ROOM, "messages")


class Protocol:
    """From a body to an `Observation`, and from a `Reply` to an answer. An instance serves one base URL."""

    def read(self, body: Json) -> Observation:
        raise NotImplementedError

    def answer(self, body: Json, request: Observation, reply: Reply, name: str) -> Json:
        """`name` is new for each reply."""
        raise NotImplementedError

    def stream(self, body: Json, answer: Json) -> Iterator[str]:
        """Calls are known only once a reply is whole, so its events come all at once."""
        raise NotImplementedError

    @staticmethod
    def error(refusal: Refusal) -> Json:
        fields = {"type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
        return {"error": {"message": str(refusal), **fields}}


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def new_text(request: Observation, reply: Reply) -> str:
    """The reply's, without the beginning that its client wrote."""
    text, begun = reply.message["content"], request.prefill.lstrip()
    if not (text.startswith(begun.rstrip()) or "tool_calls" in reply.message):
        raise Refusal("This player cannot go on from the beginning of a message.", param="messages")
    return text[len(begun) :]
