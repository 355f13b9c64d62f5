"""An OpenEnv environment whose actions are calls of its own tools."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from envs.errors import UserError
from envs.messages import Tool
from envs.openenv_client import Client, Message, ServerError
from envs.tasks.mcp_server import ServerLost, ToolError
from envs.tasks.results import as_text, mcp_text
from envs.tasks.signatures import BadArguments


def takes_calls(action: Message) -> bool:
    """By the schema of its actions, which may be that of their base class."""
    fields = action.get("properties", {}).keys() - {"metadata"}
    is_bare = fields <= {"type"} and not action.get("additionalProperties")
    return {"tool_name", "arguments"} <= fields or is_bare


def listed_tools(client: Client) -> list[Tool]:
    """In a session that has been reset. An environment may count it as a step, so no episode asks."""
    try:
        listing = client.step({"type": "list_tools"})["observation"]
    except ServerError as error:
        if error.code != "VALIDATION_ERROR":
            raise
        listing = client.mcp("tools/list").get("result") or {}  # it has a class of its own for actions
    if not listing.get("tools"):
        raise UserError(f"{client.url} lists no tools. If it takes text, set Remote's action_field.")
    functions = (
        {
            "name": tool["name"],
            "description": tool.get("description") or "",
            "parameters": tool.get("input_schema") or tool.get("inputSchema") or {"type": "object"},
        }
        for tool in listing["tools"]
    )
    return [{"type": "function", "function": function} for function in functions]


class ServerTools:
    """For a `Toolbox`. Each call is one step, and `steps` gets what the server answers."""

    def __init__(self, client: Client, tools: list[Tool], constants: Message) -> None:
        self._client, self._tools, self._constants = client, tools, constants
        self.steps: list[Message] = []

    def __repr__(self) -> str:
        return self._client.url

    def schemas(self) -> list[Tool]:
        return self._tools

    def open(self, task: dict[str, Any], closing: ExitStack) -> dict[str, Callable[[dict[str, Any]], Any]]:
        self.steps = []
        return {name: partial(self._call, name) for name in (one["function"]["name"] for one in self._tools)}

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if self.steps and self.steps[-1]["done"]:
            return "The episode has ended."
        try:
            step = self._client.step({**self._constants, "tool_name": name, "arguments": arguments})
        except (ServerError, OSError) as error:  # the server's fault is no result for the model to read
            raise ServerLost(str(error)) from error
        self.steps.append(step)
        return _result_text(step["observation"])


def _result_text(fields: Message) -> str:
    if failure := fields.get("error"):
        failure = failure if isinstance(failure, dict) else {"message": failure}
        kinds = {"invalid_args": BadArguments, "transport_error": ServerLost}
        raise kinds.get(failure.get("error_type", ""), ToolError)(failure.get("message", failure))
    if "result" not in fields:
        if "tool_name" not in fields and fields.keys() <= {"metadata"}:  # as one that only ends the episode
            return ""
        raise ServerLost(f"The answer to a call has only {list(fields)}, and no 'result'.")
    result = fields["result"]
    parts = result.get("content") if isinstance(result, dict) else None
    if not isinstance(parts, list) or not all(isinstance(part, dict) and "type" in part for part in parts):
        return as_text(result)
    text = mcp_text(parts, result.get("structured_content", result.get("structuredContent")))
    if result.get("is_error") or result.get("isError"):
        raise ToolError(text)
    return text
