"""The web server. It only hands calls to whoever answers them, in another thread."""

import asyncio
import hashlib
import json
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from envs.awaiting import event_loop
from envs.endpoint.anthropic import Messages
from envs.endpoint.completions import Completions
from envs.endpoint.protocol import Protocol, Refusal
from envs.endpoint.responses import Responses
from envs.errors import UserError
from envs.messages import Observation, Reply

MAX_BODY_BYTES = 2**24
CALLS_REMEMBERED = 256
PROTOCOLS = {"chat/completions": Completions, "responses": Responses, "messages": Messages}


@dataclass(eq=False)
class Call:
    """Its `answer` is a reply, or a `Refusal`."""

    request: Observation
    digest: bytes
    answer: Future[Reply | Refusal] = field(default_factory=Future)
    name: str = field(default_factory=lambda: secrets.token_hex(12))
    listeners: int = 0
    is_delivered: bool = False


class Endpoint:
    """Listens on 127.0.0.1. It has a loop of its own, since a program may block the usual one."""

    def __init__(self, port: int = 0, model: str = "policy") -> None:
        self._model, self._secret = model, ""
        self._take: Callable[[Call], None] | None = None
        self._calls: deque[Call] = deque(maxlen=CALLS_REMEMBERED)
        self._protocols: dict[str, Protocol] = {}
        self._loop = event_loop("endpoint")
        try:
            self.port: int = asyncio.run_coroutine_threadsafe(self._start(port), self._loop).result()
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on port {port} of 127.0.0.1: {error}") from error

    def open(self, take: Callable[[Call], None], secret: bool = False) -> str:
        """Returns the base URL. Any earlier one stops working."""
        self._calls = deque(maxlen=CALLS_REMEMBERED)
        self._protocols = {path: kind() for path, kind in PROTOCOLS.items()}
        self._secret, self._take = secrets.token_urlsafe(24) * secret, take
        return f"http://127.0.0.1:{self.port}/{self._secret}".rstrip("/") + "/v1"

    def shut(self) -> None:
        """Returns once no further call can be handed over."""

        async def forget() -> None:
            self._take = None

        asyncio.run_coroutine_threadsafe(forget(), self._loop).result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _start(self, port: int) -> int:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors])
        # Anthropic's client adds /v1 to its base URL, and OpenAI's does not.
        for root in ("/v1", "/v1/v1", "/{secret}/v1", "/{secret}/v1/v1"):
            for path in PROTOCOLS:
                app.router.add_post(f"{root}/{path}", partial(self._complete, path))
            app.router.add_get(f"{root}/models", self._models)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        return self._runner.addresses[0][1]

    def _taker(self, http: web.Request) -> Callable[[Call], None]:
        secret = http.match_info.get("secret", "").encode(errors="replace")
        if self._take is None or not secrets.compare_digest(secret, self._secret.encode()):
            raise Refusal("This URL belongs to no episode in play.", "unknown_url", status=404)
        return self._take

    async def _models(self, http: web.Request) -> web.Response:
        self._taker(http)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "recipe"}
        model |= {"type": "model", "display_name": self._model, "created_at": "1970-01-01T00:00:00Z"}
        return web.json_response({"object": "list", "data": [model], "has_more": False})

    async def _complete(self, path: str, http: web.Request) -> web.Response:
        raw = await http.read()
        take, digest = self._taker(http), hashlib.sha256(path.encode() + raw).digest()
        protocol = self._protocols[path]
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not JSON: {error}") from error
        if not isinstance(body, dict):
            raise Refusal("The body must be a JSON object.")
        if not isinstance(body.get("model"), str):
            body["model"] = self._model
        if not (call := self._retried(digest, http.headers.get("x-stainless-retry-count", "0") != "0")):
            self._calls.append(call := Call(protocol.read(body), digest))
            take(call)
        call.listeners += 1
        try:
            answer = await asyncio.shield(asyncio.wrap_future(call.answer))
        finally:
            call.listeners -= 1
        call.is_delivered = True
        if isinstance(answer, Refusal):
            return _refused(http, answer)
        whole = protocol.answer(body, call.request, answer, call.name)
        if not body.get("stream"):
            return web.json_response(whole)
        return web.Response(text="".join(protocol.stream(body, whole)), content_type="text/event-stream")

    def _retried(self, digest: bytes, says_so: bool) -> Call | None:
        """The same body is a retry if its caller gave up on it, or says so. Else it is a second draw."""
        same = [call for call in self._calls if call.digest == digest]
        given_up = [call for call in same if not call.listeners and not call.is_delivered]
        return given_up[0] if given_up else same[-1] if same and says_so else None


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return _refused(request, refusal)
    except web.HTTPException as error:
        paths = ", ".join(f"/v1/{path}" for path in PROTOCOLS)
        return _refused(
            request, Refusal(f"{error.text} There are {paths} and /v1/models.", status=error.status)
        )


def _refused(http: web.Request, refusal: Refusal) -> web.Response:
    is_anthropics = "/v1/messages" in http.path or "anthropic-version" in http.headers
    return web.json_response((Messages if is_anthropics else Protocol).error(refusal), status=refusal.status)
