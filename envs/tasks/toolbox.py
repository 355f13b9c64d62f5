"""Functions, classes and MCP servers as tools. What the policy gets wrong in a call becomes its result."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, runtime_checkable

from envs.awaiting import awaited
from envs.errors import UserError, outage_in
from envs.hosting.memo import once
from envs.messages import Message, Reply, Tool, calls_of
from envs.tasks.functions import Overdue, deadline, resolved
from envs.tasks.mcp_server import MCPServer, ServerLost
from envs.tasks.results import as_text
from envs.tasks.signatures import BadArguments, Signature

# Counted for each episode.
CALLS, MALFORMED, UNKNOWN, BAD_ARGUMENTS, RAISED, OVERDUE, CUT = COUNTS = tuple(
    f"tool_{kind}"
    for kind in ("calls", "malformed", "unknown", "bad_arguments", "exceptions", "timeouts", "results_cut")
)
Call = Callable[[dict[str, Any]], Any]


@runtime_checkable
class Provider(Protocol):
    def schemas(self) -> list[Tool]: ...

    def open(self, task: dict[str, Any], closing: ExitStack) -> dict[str, Call]:
        """Its tools by name, for one episode."""


class Toolbox:
    def __init__(self, tools: Sequence[Any], timeout: float | None, max_result_chars: int) -> None:
        self._providers = [_provider(tool) for tool in tools]
        self._timeout, self._max_chars = timeout, max_result_chars
        key = f"tools {[getattr(tool, '__qualname__', tool) for tool in tools]}"
        self.schemas = once(key, lambda: [schema for one in self._providers for schema in one.schemas()])
        names = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"Two tools are named {repeated[0]}.")
        self.counts: Counter[str] = Counter()
        self._calls: dict[str, Call] = {}
        self._closing = ExitStack()

    def open(self, task: dict[str, Any]) -> None:
        self.close()
        self.counts = Counter(dict.fromkeys(COUNTS if self.schemas else (), 0))
        for provider in self._providers:
            self._calls |= provider.open(task, self._closing)

    def close(self) -> None:
        self._calls = {}
        self._closing.close()

    def results(self, reply: Reply) -> list[Message]:
        """The calls run in order, since one may rest on what another did."""
        messages = []
        for place, call in enumerate(calls_of(reply.message)):
            text = self._result(call["name"], call["arguments"], reply.faults[place] if reply.faults else "")
            if len(text) > self._max_chars:
                self.counts[CUT] += 1
                text = f"{text[: self._max_chars]}\n[Cut after {self._max_chars} of {len(text)} characters.]"
            call_id = reply.message["tool_calls"][place]["id"]
            messages.append({"role": "tool", "tool_call_id": call_id, "name": call["name"], "content": text})
        return messages

    def _result(self, name: str, arguments: dict[str, Any], fault: str) -> str:
        self.counts[CALLS] += 1
        if fault:
            return self._error(MALFORMED, f"The call cannot be read: {fault}")
        if name not in self._calls:
            return self._error(
                UNKNOWN, f"There is no tool {name!r:.80}. There are: {', '.join(self._calls)}."
            )
        try:
            with deadline(self._timeout):
                return as_text(awaited(self._calls[name](arguments)))
        except BadArguments as error:
            return self._error(BAD_ARGUMENTS, f"Wrong arguments for {name}: {error}")
        except Overdue:
            return self._error(OVERDUE, f"{name} took longer than {self._timeout:g} s.")
        except (UserError, ServerLost):
            raise
        except (Exception, SystemExit) as error:
            if outage_in(error):
                raise
            if isinstance(error, SystemExit) and type(error) is not SystemExit:
                raise  # the worker is being stopped
            return self._error(RAISED, f"{type(error).__name__}: {error}")

    def _error(self, kind: str, text: str) -> str:
        self.counts[kind] += 1
        return f"Error: {text}"


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, Signature(function)

    def schemas(self) -> list[Tool]:
        return [self._signature.schema()]

    def open(self, task: dict[str, Any], closing: ExitStack) -> dict[str, Call]:
        return {self._function.__name__: partial(self._signature.call, self._function)}


class _Class:
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._signatures = {
            name: Signature(method, not (inspect.ismethod(method) or _is_static(kind, name)))
            for name, method in inspect.getmembers(kind, inspect.isroutine)
            if name[0] != "_"
        }
        self._takes_task = bool(inspect.signature(kind).parameters)
        try:
            inspect.signature(kind).bind(*[{}] * self._takes_task)
        except TypeError as error:
            raise UserError(
                f"The tool class {kind.__name__} must take the task and no more: {error}"
            ) from error
        if not self._signatures:
            raise UserError(f"The tool class {kind.__name__} has no public method.")

    def schemas(self) -> list[Tool]:
        return [signature.schema() for signature in self._signatures.values()]

    def open(self, task: dict[str, Any], closing: ExitStack) -> dict[str, Call]:
        instance = self._kind(task) if self._takes_task else self._kind()
        if hasattr(instance, "__aexit__"):
            awaited(instance.__aenter__())
            closing.callback(lambda: awaited(instance.__aexit__(None, None, None)))
        elif hasattr(instance, "__exit__"):
            closing.enter_context(instance)
        return {name: partial(own.call, getattr(instance, name)) for name, own in self._signatures.items()}


def _is_static(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name), staticmethod)


def _provider(given: Any) -> Provider:
    tool = resolved(given, "tools")
    if isinstance(tool, Provider) and not isinstance(tool, type):
        return tool
    if isinstance(tool, Mapping) or type(tool).__module__.startswith("mcp."):
        return MCPServer(tool)
    if isinstance(tool, type):
        return _Class(tool)
    if inspect.isroutine(tool):
        return _Function(tool)
    raise UserError(f"`tools`: {given} is no function, no class and no MCP server.")
