"""A model behind an OpenAI-compatible URL."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from envs.awaiting import awaited
from envs.errors import EnvFault, Outage, UserError
from envs.hosted_wire import PLACEHOLDERS, answer_in, cut_at, request_for, status_in
from envs.messages import Message, Observation

if TYPE_CHECKING:  # it is slow to import, and few runs need it
    import openai

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 5
OUR_FIELDS = ("model", "messages", "tools", "stream", "n")


class Hosted:
    """The key is read from OPENAI_API_KEY, and taken out of every message that quotes it.

    Args:
        url: Such as https://api.openai.com/v1.
        model: Its name there; null is the only one that the server has.
        temperature: Null leaves it to the server.
        stop: Text that ends a reply.
        extra_body: More fields for each request, such as `{reasoning_effort: none}`. One that is null is
            never sent.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        temperature: float | None = None,
        stop: list[str] | None = None,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        self.model, self._url = model, url.rstrip("/").removesuffix("/chat/completions")
        given = {"temperature": temperature, "stop": stop or None}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._given |= _checked(extra_body or {})
        self._has_answered, self._demanded = False, frozenset[str]()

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

    async def answer(
        self, observation: Observation, own: Mapping[int, Message] | None = None, **fields: Any
    ) -> Message:
        """The assistant's message, with `finish_reason` and `usage`, which holds the service's counts of
        `prompt_tokens` and `completion_tokens`. `flaw_in` says whether it is whole.

        `own` has this model's earlier answers, by their places among the messages. They go back as they came.
        `fields` go into the request, unless `extra_body` sets them.
        """
        import openai

        if observation.prefill:
            raise UserError("A hosted model cannot go on with a reply that the program has begun.")
        while True:
            demanded = self._demanded
            body = request_for(observation, own or {}, demanded) | fields | self._given
            try:
                response = await self._client.chat.completions.with_raw_response.create(
                    model=self.model or "",
                    messages=body.pop("messages"),
                    extra_body={name: value for name, value in body.items() if value is not None},
                )
                break
            except openai.APIError as error:
                missed = {name for name in PLACEHOLDERS if name in _words_of(error)} - demanded
                if not (missed and isinstance(error, openai.BadRequestError)):
                    raise self._described(error) from None
                self._demanded |= missed
        if not (answer := answer_in(response.content)):
            if self._has_answered:
                raise EnvFault(f"The model at {self._url} failed: it answered with no chat completion.")
            raise UserError(
                f"The model at {self._url} answers with no chat completion. Does its URL end in /v1?"
            )
        self._has_answered = True
        return cut_at(answer, observation.stop)  # here, since some services refuse `stop`

    @property
    def _key(self) -> str:
        return os.environ.get(KEY_VARIABLE, "").strip()

    @cached_property
    def _client(self) -> "openai.AsyncOpenAI":
        import openai

        return openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._key or "unused",
            max_retries=RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"response": [_own_up]}),
        )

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

        text = f"The model at {self._url} failed: {_words_of(error)}"
        text = text.replace(self._key, "[the key]") if self._key else text
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return UserError(f"{text} The key is read from {KEY_VARIABLE}.")
        status = getattr(error, "status_code", None)
        if status in (400, 422) and not self._has_answered:
            text += " To add or remove a request's field, set `extra_body`, or --player_extra_body in `play`."
        is_unreachable = isinstance(error, openai.APIConnectionError) and not self._has_answered
        if is_unreachable or status in (402, 404):
            return UserError(text)
        may_pass = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)
        return Outage(text) if isinstance(error, may_pass) else EnvFault(text)


def _words_of(error: "openai.APIError") -> str:
    """The client quotes only an error in OpenAI's own shape, and Gemini's, for one, is a list."""
    is_quoted = not error.body or (isinstance(error.body, dict) and error.body.get("message"))
    return str(error) if is_quoted else f"{error} - {error.body!s:.2000}"


def _checked(extra_body: dict[str, Any]) -> dict[str, Any]:
    if ours := [name for name in OUR_FIELDS if name in extra_body]:
        raise UserError(f"A hosted model's extra_body cannot set `{ours[0]}`.")
    try:
        json.dumps(extra_body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"A hosted model's extra_body must be JSON: {error}.") from error
    return extra_body


async def _own_up(response: Any) -> None:
    """An error that came with status 200 gets its true status, so that the client retries or raises it."""
    if response.status_code == 200 and response.request.method == "POST":
        response.status_code = status_in(await response.aread())
