"""OpenEnv's wire protocol: the schema over HTTP, and a session over a WebSocket."""

import json
import time
from contextlib import ExitStack, suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from envs.errors import Outage, UserError
from envs.extras import import_extra

Message = dict[str, Any]

HTTP_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
CLOSE_SECONDS, RETRY_SECONDS = 2.0, 0.25
CAUSES = {
    "INVALID_JSON": "could not read a message as JSON",
    "UNKNOWN_TYPE": "does not know a message of OpenEnv's protocol",
    "VALIDATION_ERROR": "found a message or an observation invalid",
    "EXECUTION_ERROR": "had an exception in its environment",
    "CAPACITY_REACHED": "has no free session",
    "FACTORY_ERROR": "could not create its environment",
    "SESSION_ERROR": "lost the session",
}


class ServerError(RuntimeError):
    """A reply of type `error`. `problems` are pydantic's, for a validation error."""

    def __init__(self, url: str, data: Message) -> None:
        self.code, self.problems = data.get("code"), data.get("errors", [])
        details = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in self.problems]
        cause = CAUSES.get(str(self.code), "reported an error")
        super().__init__(f"{url} {cause} ({self.code}): {'; '.join(details) or data.get('message')}")


class Client:
    """Connects at the first reset, so that an instance that plays nothing takes none of the sessions."""

    def __init__(self, url: str, timeout: float, session_wait: float) -> None:
        self._connect = import_extra("websockets.sync.client", "remote").connect
        self._errors = import_extra("websockets.exceptions", "remote")
        self.url, self._timeout, self._session_wait = base_url(url), timeout, session_wait
        self._socket: Any = None
        self._closing = ExitStack()

    def schema(self) -> tuple[Message, Message, Message]:
        """The JSON schemas of an action, of a reset's observation and of a step's."""
        try:
            with urlopen(f"{self.url}/schema", timeout=self._timeout) as response:
                schemas = json.load(response)
            return (
                schemas["action"],
                schemas.get("reset_observation") or schemas["observation"],
                schemas["observation"],
            )
        except (OSError, HTTPException, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"No OpenEnv server answers at {self.url}: GET /schema gave {type(error).__name__}: {error}. "
                "Start the server first, and check the url."
            ) from error

    def reset(self, arguments: Message) -> Message:
        if self._socket is not None:
            with suppress(ConnectionError):  # dropped while idle: no episode is lost with it
                return self._ask("reset", arguments)
        # The server frees a dead client's session only when its step in progress returns.
        deadline = time.monotonic() + self._session_wait
        while True:
            self._open()
            try:
                return self._ask("reset", arguments)
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"{error} Raise the server's max_concurrent_envs (its environment must set "
                        "SUPPORTS_CONCURRENT_SESSIONS), or lower data.parallel_episodes. A session is kept "
                        "between episodes, so a data.val_env on the same server needs as many again."
                    ) from error
            time.sleep(RETRY_SECONDS)

    def step(self, action: Message) -> Message:
        if self._socket is None:
            raise ConnectionError(f"The session at {self.url} is closed; reset() opens a new one.")
        return self._ask("step", action)

    def mcp(self, method: str) -> Message:
        return self._ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": method})

    def close(self) -> None:
        """The server hangs up once the session is free, so a new client can have it at once."""
        if self._socket is not None:
            with suppress(self._errors.ConnectionClosed, TimeoutError):
                self._socket.send(json.dumps({"type": "close"}))
                self._socket.recv(CLOSE_SECONDS)
        self._drop()

    def _open(self) -> None:
        try:
            connection = self._connect(
                f"ws{self.url.removeprefix('http')}/ws",
                open_timeout=self._timeout,
                close_timeout=CLOSE_SECONDS,
                ping_interval=None,  # a server in a long step may answer no ping
                max_size=None,
            )
            self._socket = self._closing.enter_context(connection)
        except (OSError, self._errors.WebSocketException) as error:
            raise Outage(f"Cannot open a WebSocket to {self.url}/ws: {error}") from error

    def _ask(self, kind: str, data: Message) -> Message:
        try:
            # A server that refuses a session says why and hangs up, perhaps before this is sent.
            with suppress(self._errors.ConnectionClosed):
                self._socket.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(self._socket.recv(self._timeout))
        except TimeoutError:
            self._drop()  # or the late reply would answer the next message
            raise TimeoutError(f"{self.url} did not answer a {kind} in timeout={self._timeout} s.") from None
        except self._errors.ConnectionClosed as error:
            self._drop()
            raise ConnectionError(f"{self.url} closed the connection in a {kind}: {error}") from error
        if reply["type"] != "error":
            return reply["data"]
        failure = ServerError(self.url, reply["data"])
        if failure.code not in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            self.close()
        if failure.code in ("INVALID_JSON", "UNKNOWN_TYPE"):
            raise UserError(f"{failure}. Check that it runs a current openenv.")
        raise failure

    def _drop(self) -> None:
        self._socket = None
        self._closing.close()


def base_url(url: str) -> str:
    """The server's HTTP address, from that or from its WebSocket's."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in HTTP_SCHEMES and parts.hostname and not (parts.query or "@" in parts.netloc):
            return (
                f"{HTTP_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/ws')}"
            )
    raise UserError(
        f"Remote's url must look like http://localhost:8000, with no login or query, not {url!r}."
    )
