"""One conversation in OpenAI's format, between whoever makes requests and whoever supplies the replies."""

import json
import math
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from datamodules.chat import Chat
from datamodules.chat.transcript import Transcript, gist
from datamodules.episode import Turn
from envs.messages import Message, Reply, Request, calls_of


class Exchange:
    """A request, from its prompt to its reply. `system` replaces its system message, and `usual` fills in."""

    def __init__(self, transcript: Transcript, request: Request, system: str | None, usual: str = "") -> None:
        self._transcript, self._chat, self.request = transcript, transcript.chat, request
        own = request.messages[:1] if request.messages[0]["role"] == "system" else []
        text = system if system is not None else own[0]["content"] if own else usual
        self.messages = [{"role": "system", "content": text}] * bool(text) + request.messages[len(own) :]
        self.goes_on = transcript.goes_on(self.messages)
        self.message: Message | None = None
        self._forced: list[int] = []

    def prompt_ids(self, max_chars: float = math.inf) -> list[int]:
        """Empty if it is too long even to tokenise. A call that is required is begun here, with no loss."""
        request = self.request
        if len(json.dumps([self.messages, request.tools], ensure_ascii=False)) > max_chars:
            return []
        ids = self._transcript.prompt_ids(self.messages, request.tools)
        if request.tool_choice not in ("auto", "none"):
            self._forced = self._chat.call_opening(request.tool_name)
        return ids + self._forced

    def length_of(self, reply_ids: list[int]) -> int:
        """The tokens that the request's own limits allow. A sample's beginning is a sample too."""
        ids, chat = reply_ids[: self.request.max_tokens], self._chat

        def has_stopped(last: int) -> bool:
            return self.request.stop_in(chat.parse(self._forced + ids[: last + 1]).answer) is not None

        first = bisect_left(range(len(ids)), True, key=has_stopped) if self.request.stop else len(ids)
        return min(first + 1, len(ids))

    def whole(self, reply_ids: list[int]) -> list[int]:
        return self._forced + reply_ids

    def unforce(self, context_ids: list[int]) -> list[int]:
        """For a reply that is demonstrated, and so begins its call itself."""
        forced, self._forced = self._forced, []
        return context_ids[: len(context_ids) - len(forced)]

    def answer(self, turn: Turn, is_last: bool = False) -> Reply:
        whole = replace(turn, reply_ids=self.whole(turn.reply_ids)) if self._forced else turn
        reply = self._transcript.reply(self.request, whole)
        reply.is_last, reply.usage = is_last, (len(turn.context_ids), len(turn.reply_ids))
        self.message = reply.message
        self._transcript.remember([*self.messages, reply.message], whole)
        return reply


class Talk:
    """An episode's exchanges."""

    def __init__(self, chat: Chat, system: str | None, usual: str) -> None:
        self._transcript, self._systems = Transcript(chat), (system, usual)
        self.exchanges: list[Exchange] = []

    def hear(self, observation: str) -> None:
        if not isinstance(observation, Request):  # plain text goes on with the conversation
            last = self.exchanges[-1]
            said = [*filter(None, [last.message]), {"role": "user", "content": observation}]
            observation = Request.of(last.request.messages + said, last.request.tools)
        self.exchanges.append(Exchange(self._transcript, observation, *self._systems))

    def demonstrations(self) -> list[dict[str, Any]]:
        """A row for each line of conversation. A reply has weight only after the prompt that it answered."""
        rows: list[dict[str, Any]] = []
        for one in self.exchanges:
            if one.message is None:
                continue
            said, tools = list(map(gist, one.messages)), one.request.tools
            begun = (
                r
                for r in rows
                if r["tools"] == tools and said[: len(r["messages"])] == [*map(gist, r["messages"])]
            )
            if (row := next(begun, None)) is None:
                rows.append(row := {"messages": [], "tools": tools})
            for message in one.messages[len(row["messages"]) :]:
                row["messages"].append(message | {"weight": 0} if message["role"] == "assistant" else message)
            is_malformed = not all(call["name"] for call in calls_of(one.message))
            row["messages"].append(one.message | {"weight": 0} if is_malformed else one.message)
        return rows
