"""Knows which of a conversation's messages were sampled, so that later prompts have their very ids."""

import hashlib
import json
import math
from collections import OrderedDict
from typing import Any, NamedTuple

from datamodules.chat.replies import THINK_END
from datamodules.episode import Turn
from datamodules.token_ids import shared_prefix
from envs.messages import Message, calls_of

_JSON = json.JSONEncoder(sort_keys=True)


class Key(NamedTuple):
    """A reply is known by all the messages up to it, or by all but the system's, or by its call's id."""

    talk: bytes
    chain: bytes
    call: bytes


class Transcript:
    """It remembers the latest `limit` keys."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()
        self._latest: tuple[list[Message], list[Key]] = [], []

    def keys(self, messages: list[Message]) -> list[Key]:
        """Only what they add to the latest messages is hashed."""
        keys = self._latest[1][: shared_prefix(self._latest[0], messages)]
        for message in messages[len(keys) :]:
            gist, calls = _gist(message), message.get("tool_calls")
            chain = digest(keys[-1].chain.hex() if keys else "", gist)
            talk = keys[-1].talk if keys else b""
            talk = talk if message["role"] == "system" else digest("talk", talk.hex(), gist)
            keys.append(Key(talk, chain, digest(calls[0]["id"], gist) if calls else b""))
        self._latest = list(messages), keys
        return keys

    def turn_of(self, message: Key) -> Turn | None:
        turn = None
        for key in message:
            if key in self._turns:
                self._turns.move_to_end(key)
                turn = self._turns[key]
        return turn

    def is_unchanged(self, reply: Key) -> bool:
        """Whether it was sampled after just the messages that now stand before it."""
        return reply.chain in self._turns

    def remember(self, reply: Key, turn: Turn) -> None:
        self._turns.update(dict.fromkeys(filter(None, reply), turn))
        while len(self._turns) > self._limit:
            self._turns.popitem(last=False)


def digest(*parts: Any) -> bytes:
    return hashlib.blake2b(_JSON.encode(parts).encode(), digest_size=16).digest()


def _gist(message: Message) -> list[Any]:
    """What stays of a message when a client spaces it otherwise, or leaves out its reasoning."""
    text = (
        message["content"].rpartition(THINK_END)[2] if message["role"] == "assistant" else message["content"]
    )
    return [message["role"], text.strip(), calls_of(message)]
