"""Between OpenAI's messages and turns. Each reply comes back in later prompts as its sampled ids."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from datamodules.chat.prompts import Chat
from datamodules.chat.replies import THINK_END
from datamodules.episode import Turn
from envs.messages import Message, Reply, Request, calls_of, tool_call


class Transcript:
    """A reply is known by the messages before it, or by its call's id. It remembers the latest `limit`."""

    def __init__(self, chat: Chat, limit: int = 4096) -> None:
        self.chat, self._limit = chat, limit
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[int]:
        sampled = {}
        for index, chain in enumerate(_chains(messages)):
            if messages[index]["role"] == "assistant":
                for key in (key for key in (chain, _by_call(messages[index])) if key in self._turns):
                    self._turns.move_to_end(key)
                    sampled[index] = self._turns[key]
        return self.chat.prompt_ids(messages, tools, sampled)

    def goes_on(self, messages: Sequence[Message]) -> bool:
        """Whether they are an earlier request and its reply, unchanged, and then no other reply."""
        chains = [c for c, one in zip(_chains(messages), messages, strict=True) if one["role"] == "assistant"]
        return bool(chains) and chains[-1] in self._turns

    def reply(self, request: Request, turn: Turn) -> Reply:
        """The turn as the message that a client gets."""
        parsed = self.chat.parse(turn.reply_ids)
        answer = parsed.answer[: (stop := request.stop_in(parsed.answer))]
        reads_calls = request.tools and request.tool_choice != "none"
        content, calls = self.chat.calls.split(answer, request.tools) if reads_calls else (answer, [])
        message: Message = {"role": "assistant", "content": content}
        if parsed.reasoning.strip():
            message["reasoning_content"] = parsed.reasoning.strip()
        if calls:
            message["tool_calls"] = [
                tool_call(
                    call.name, call.arguments, _digest(turn.context_ids, turn.reply_ids, place).hex()[:9]
                )
                for place, call in enumerate(calls)
            ]
        is_cut = stop is None and turn.reply_ids[-1] not in self.chat.stop_token_ids
        return Reply.of(answer, message, faults=[call.fault for call in calls], is_cut=is_cut)

    def remember(self, messages: Sequence[Message], turn: Turn) -> None:
        """The last message is the turn's."""
        for key in filter(None, ([*_chains(messages)][-1], _by_call(messages[-1]))):
            self._turns[key] = turn
        while len(self._turns) > self._limit:
            self._turns.popitem(last=False)


def gist(message: Message) -> list[Any]:
    """What stays of a message when a client spaces it otherwise, or leaves out its reasoning."""
    text = (
        message["content"].rpartition(THINK_END)[2] if message["role"] == "assistant" else message["content"]
    )
    return [message["role"], text.strip(), calls_of(message)]


def _chains(messages: Sequence[Message]) -> Iterator[bytes]:
    chain = b""
    for message in messages:
        yield (chain := _digest(chain.hex(), gist(message)))


def _by_call(message: Message) -> bytes:
    calls = message.get("tool_calls")
    return _digest(calls[0]["id"], gist(message)) if calls else b""


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).digest()
