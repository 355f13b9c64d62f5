"""A model behind an OpenAI-compatible URL."""

import os
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from envs.awaiting import awaited
from envs.errors import EnvFault, UserError
from envs.messages import Message, Observation

if TYPE_CHECKING:  # it is slow to import, and few runs need it
    import openai

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 5


class Hosted:
    """The key is read from OPENAI_API_KEY, and taken out of every message that quotes it.

    Args:
        url: Such as https://api.openai.com/v1.
        model: Its name there; null is the only one that the server has.
        temperature: Null leaves it to the server.
        stop: Text that ends a reply.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        temperature: float | None = None,
        stop: list[str] | None = None,
    ) -> None:
        self.model, self._url = model, url.rstrip("/").removesuffix("/chat/completions")
        given = {"temperature": temperature, "stop": stop or None}
        self._usual: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._given, self._has_answered = dict(self._usual), False

    @property
    def identity(self) -> list[Any]:
        """All that may make its answers differ from another's."""
        return [type(self).__qualname__, self._url, self.model, self._given]

    def connect(self) -> None:
        """A wrong URL or key shows now, at no cost."""
        awaited(self._list_models())

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            awaited(client.close())

    async def answer(self, observation: Observation) -> Message:
        """The assistant's message, with its `finish_reason`."""
        import openai

        request = _request_for(observation)
        create = partial(self._client.chat.completions.create, model=self.model or "")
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
                f"The model at {self._url} answers with no chat completion. Does its URL end in /v1?"
            )
        self._has_answered, choice = True, completion.choices[0]
        return choice.message.model_dump(exclude_none=True) | {"finish_reason": choice.finish_reason}

    @property
    def _key(self) -> str:
        return os.environ.get(KEY_VARIABLE, "").strip()

    @cached_property
    def _client(self) -> "openai.AsyncOpenAI":
        import openai

        return openai.AsyncOpenAI(base_url=self._url, api_key=self._key or "unused", max_retries=RETRIES)

    async def _list_models(self) -> None:
        import openai

        try:
            if self.model:
                await self._client.with_options(max_retries=1).models.with_raw_response.list()
                return
            names = [model.id async for model in self._client.models.list()]
        except openai.APIError as error:
            if self.model and not isinstance(error, openai.APIConnectionError | openai.AuthenticationError):
                return  # a server need not list its models
            raise UserError(str(self._described(error))) from None
        if len(names) != 1:
            raise UserError(
                f"Name the model, with --player_model or `model`. The server has {len(names)}, such as "
                f"{names[:5]}."
            )
        self.model = names[0]

    def _described(self, error: "openai.APIError") -> Exception:
        import openai

        text = f"The model at {self._url} failed: {error}"
        text = text.replace(self._key, "[the key]") if self._key else text
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return UserError(f"{text} The key is read from {KEY_VARIABLE}.")
        is_unreachable = isinstance(error, openai.APIConnectionError) and not self._has_answered
        return (
            UserError(text) if is_unreachable or isinstance(error, openai.NotFoundError) else EnvFault(text)
        )


def _request_for(observation: Observation) -> dict[str, Any]:
    named = {"type": "function", "function": {"name": observation.tool_name}}
    body = {
        "messages": [
            {key: value for key, value in one.items() if key not in ("reasoning_content", "name")}
            for one in observation.messages
        ],
        "tools": observation.tools,
        "tool_choice": named if observation.tool_name else observation.tool_choice.replace("auto", ""),
        "stop": list(observation.stop),
        "max_completion_tokens": observation.max_tokens,
    }
    return {name: value for name, value in body.items() if value}
