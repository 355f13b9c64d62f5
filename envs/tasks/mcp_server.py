"""An MCP server's tools, through the official client. Each episode gets a connection of its own."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any

from envs.awaiting import awaited, begin
from envs.errors import EnvFault, Outage, UserError
from envs.extras import import_extra
from envs.messages import Tool
from envs.tasks.results import mcp_text
from envs.tasks.signatures import BadArguments

SECONDS_TO_CONNECT = 60
SECONDS_TO_READ = 300  # as in the official client


class ToolError(Exception):
    """The server says that the call failed."""


class ServerLost(EnvFault):
    """Only a replay can tell whether the call is to blame."""


class MCPServer:
    """`{command, args, env, cwd}` starts one, `{url, headers}` reaches one, and a server object runs here."""

    def __init__(self, server: Any) -> None:
        if isinstance(server, Mapping) and not (
            {"url"} == server.keys() - {"headers"} or {"command"} == server.keys() - {"args", "env", "cwd"}
        ):
            raise UserError(
                f"`tools`: an MCP server is {{url}} with any headers, or {{command}} with any args, env and "
                f"cwd, not {list(server)}."
            )
        headers = server.get("headers", {}) if isinstance(server, Mapping) else {}
        if not isinstance(headers, Mapping) or not all(
            isinstance(value, str)
            and re.fullmatch(r"[\w-]+:[!-~]([ -~]*[!-~])?", f"{name}:{value}", re.ASCII)
            for name, value in headers.items()
        ):
            raise UserError(
                "`tools`: an MCP server's headers must be a mapping from names to text, each one line of "
                "ASCII with no space around it. Put a number in quotes."
            )
        import_extra("mcp", "mcp")
        self._server = server

    def schemas(self) -> list[Tool]:
        try:
            with ExitStack() as closing:
                tools = awaited(_listed(self._connect(closing)))
        except Outage as fault:
            raise UserError(str(fault)) from fault
        functions = (
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    def open(self, task: dict[str, Any], closing: ExitStack) -> dict[str, Callable[[dict[str, Any]], Any]]:
        client = self._connect(closing)
        return {tool.name: partial(_call, client, tool) for tool in awaited(_listed(client))}

    def _connect(self, closing: ExitStack) -> Any:
        mcp, server = import_extra("mcp", "mcp"), self._server
        statuses: list[int] = []
        connected: Future[Any] = Future()
        done: Future[None] = Future()

        async def hold() -> None:
            """The client must be entered and left in one task."""
            try:
                async with AsyncExitStack() as stack:
                    transport = await _transport(server, stack, statuses)
                    connected.set_result(await stack.enter_async_context(mcp.Client(transport)))
                    await asyncio.wrap_future(done)
            except Exception as error:
                if not connected.done():
                    connected.set_exception(error)

        def leave() -> None:
            done.set_result(None)
            with suppress(TimeoutError):
                holding.result(SECONDS_TO_CONNECT if connected.done() else 0)
            holding.cancel()

        holding = begin(hold())
        closing.callback(leave)
        try:
            return connected.result(SECONDS_TO_CONNECT)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            name = server.get("url") or server.get("command") if isinstance(server, Mapping) else server
            if refused := {401, 403}.intersection(statuses):
                raise Outage(
                    f"The MCP server {name} answers HTTP {min(refused)}. Check its headers."
                ) from error
            raise Outage(f"The MCP server {name} does not answer: {cause!r}") from error


async def _transport(server: Any, stack: AsyncExitStack, statuses: list[int]) -> Any:
    """`statuses` gets those of HTTP, which the client's own errors leave out."""

    async def note(response: Any) -> None:
        statuses[:] = [response.status_code]

    if not isinstance(server, Mapping):
        return server
    if "command" in server:
        return import_extra("mcp", "mcp").StdioServerParameters(**server)
    httpx = import_extra("httpx2", "mcp")
    http = httpx.AsyncClient(
        headers=server.get("headers"),
        timeout=httpx.Timeout(SECONDS_TO_CONNECT, read=SECONDS_TO_READ),
        follow_redirects=not server.get("headers"),  # or another host could get them
        event_hooks={"response": [note]},
    )
    connect = import_extra("mcp.client.streamable_http", "mcp").streamable_http_client
    return connect(server["url"], http_client=await stack.enter_async_context(http))


async def _listed(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


async def _answers(client: Any) -> bool:
    try:
        await client.session.list_tools()  # the client's own may come from its cache
    except Exception:
        return False
    return True


async def _call(client: Any, tool: Any, arguments: dict[str, Any]) -> str:
    jsonschema = import_extra("jsonschema", "mcp")
    try:
        jsonschema.validate(arguments, tool.input_schema)
    except jsonschema.ValidationError as error:
        raise BadArguments(error.message) from error
    try:
        result = await client.call_tool(tool.name, arguments)
    except Exception as error:
        if await _answers(client):  # so it has refused only this call
            raise
        raise ServerLost(f"The MCP server was lost in a call to {tool.name}: {error!r}") from error
    text = mcp_text([part.model_dump(mode="json") for part in result.content], result.structured_content)
    if result.is_error:
        raise ToolError(text)
    return text
