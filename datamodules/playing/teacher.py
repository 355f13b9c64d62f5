"""A model behind an OpenAI-compatible URL, as a player."""

import os
from concurrent.futures import Future
from functools import partial
from typing import Any

import openai

from datamodules.chat.arranging import window
from datamodules.playing.game import Game
from envs.awaiting import awaited, begin
from envs.errors import EnvFault, UserError
from envs.messages import Message, tidy_messages

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 5


class Teacher:
    """The key is read from the environment, and taken out of every message that quotes it."""

    def __init__(self, url: str, model: str | None, temperature: float, stop: tuple[str, ...] = ()) -> None:
        self._key, self._url = (
            os.environ.get(KEY_VARIABLE, "").strip(),
            url.rstrip("/").removesuffix("/chat/completions"),
        )
        self._client = openai.AsyncOpenAI(
            base_url=self._url, api_key=self._key or "unused", max_retries=RETRIES
        )
        self._usual: dict[str, Any] = {"temperature": temperature, **({"stop": list(stop)} if stop else {})}
        self._has_answered = False
        self._model = model or awaited(self._only_model())

    def ask(self, game: Game) -> Future[Message]:
        return begin(self._reply(_request_of(game)))

    @staticmethod
    def take(game: Game, reply: Future[Message]) -> None:
        with game.failing_alone():
            game.say(reply.result())

    def close(self) -> None:
        awaited(self._client.close())

    async def _reply(self, request: dict[str, Any]) -> Message:
        create = partial(self._client.chat.completions.create, model=self._model)
        try:
            try:
                completion = await create(**self._usual | request)
            except openai.BadRequestError as error:
                if error.param != "temperature":
                    raise
                self._usual.pop("temperature", None)  # some reasoning models take none
                completion = await create(**self._usual | request)
        except openai.APIError as error:
            raise self._described(error) from None
        if not getattr(completion, "choices", None):
            raise UserError(
                f"The player at {self._url} answers with no chat completion. Does its URL end in /v1?"
            )
        self._has_answered = True
        return _tidied(completion.choices[0].message.model_dump(exclude_none=True))

    async def _only_model(self) -> str:
        try:
            names = [model.id async for model in self._client.models.list()]
        except openai.APIError as error:
            raise self._described(error) from None
        if len(names) != 1:
            raise UserError(f"Set --player_model. The player has {len(names)} models, such as {names[:5]}.")
        return names[0]

    def _described(self, error: openai.APIError) -> Exception:
        text = f"The player at {self._url} failed: {error}"
        text = text.replace(self._key, "[the key]") if self._key else text
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return UserError(f"{text} The key is read from {KEY_VARIABLE}.")
        is_unreachable = isinstance(error, openai.APIConnectionError) and not self._has_answered
        return (
            UserError(text) if is_unreachable or isinstance(error, openai.NotFoundError) else EnvFault(text)
        )


def _request_of(game: Game) -> dict[str, Any]:
    """What the model in training would be shown."""
    body: dict[str, Any] = {}
    if game.talk:
        messages, request = game.talk.exchanges[-1].messages, game.talk.exchanges[-1].request
        named = {"type": "function", "function": {"name": request.tool_name}}
        body = {
            "tools": request.tools,
            "stop": list(request.stop),
            "max_completion_tokens": request.max_tokens,
        }
        body["tool_choice"] = named if request.tool_name else request.tool_choice.replace("auto", "")
    else:
        messages = [{"role": "system", "content": game.instructions}] * bool(game.instructions)
        for turn in game.episode.turns:
            messages += [
                {"role": "user", "content": turn.observation},
                {"role": "assistant", "content": turn.reply},
            ]
        messages.append({"role": "user", "content": game.observation})
    kept = (
        messages[index] for index in window(messages, game.rules.chat.history_turns, bool(body.get("tools")))
    )
    body["messages"] = [
        {k: v for k, v in one.items() if k not in ("reasoning_content", "name")} for one in kept
    ]
    return {name: value for name, value in body.items() if value}


def _tidied(message: Message) -> Message:
    """A call that cannot be read becomes one with no name, so that the episode goes on and still counts."""
    calls = []
    for call in message.get("tool_calls", ()):
        try:
            calls += tidy_messages([{"role": "assistant", "tool_calls": [call]}])[0]["tool_calls"]
        except ValueError:
            calls.append({"name": ""})
    return tidy_messages([{"content": "", **message, "role": "assistant", "tool_calls": calls}])[0]
