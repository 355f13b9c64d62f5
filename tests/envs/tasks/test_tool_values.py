"""A tool's schema, its arguments and its result, for functions and for MCP servers."""

import base64
import datetime
import enum
import json
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field
from transformers.utils import get_json_schema

from envs import UserError
from envs.messages import Reply, tool_call
from envs.tasks.toolbox import Toolbox
from tests.support import tools


@contextmanager
def opened(*given):
    with closing(Toolbox(given, 30, 2000)) as box:
        box.open({})
        yield box


def result(box, tool, /, **arguments):
    return box.results(Reply("", {"tool_calls": [tool_call(tool, arguments, "c")]}))[0]["content"]


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


def plain(
    title: str,
    either: str | int,
    sizes: list[Size],
    pair: tuple[int, float],
    table: dict[str, int],
    loose: dict,
    anything: Any,
    mode: Literal["a"],
    drink: str,
    names: list[str] | None = None,
    mixed: list[int] | str | None = None,
    flag: bool = False,
    count: int = None,  # noqa: RUF013
) -> list[str]:
    """Take all that transformers can.

    Args:
        title: Over
            two lines.
        either: Any.
        sizes: Any.
        pair: Any.
        table: Any.
        loose: Any.
        anything: Any.
        mode: Any.
        drink: Which (choices: ["tea", "coffee"])
        names: Any.
        mixed: Any.
        flag: Any.
        count: Any.

    Returns:
        Nothing much.
    """


@pytest.mark.parametrize("function", [plain, tools.lookup, tools.wait, tools.Cart({}).add])
def test_plain_types_get_the_very_schema_that_transformers_gives_them(function):
    with opened(function) as box:
        assert json.dumps(box.schemas, indent=1) == json.dumps([get_json_schema(function)], indent=1)


class Part(BaseModel):
    title: str
    parts: list["Part"] = []


class Order(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date = Field(description="When it is due.")
    size: Size = Size.SMALL
    part: Part | None = None


@dataclass
class Point:
    x: float
    y: float = 0


def place(
    order: Order,
    at: list[Point],
    schema: Annotated[int, Field(ge=1, description="How many.")] = 1,
    note: str = Field("none", description="A note.", alias="from"),
    count: int = None,  # noqa: RUF013
):
    """Order something.

    Args:
        count: Any.
    """
    return repr((order, at, schema, note, count)) if note != "raise" else Order(day=1)


def test_a_tool_takes_models_and_pydantic_checks_them_and_fills_in_defaults():
    order = {"day": "2031-02-03", "part": {"title": "a", "parts": [{"title": "b"}]}}
    made = Order(day=datetime.date(2031, 2, 3), part=Part(title="a", parts=[Part(title="b")]))
    with opened(place) as box:
        schema = box.schemas[0]["function"]["parameters"]
        assert schema["required"] == ["order", "at"] and schema["properties"]["from"]["default"] == "none"
        assert schema["properties"]["order"]["properties"]["day"]["description"] == "When it is due."
        jsonschema.validate({"order": order, "at": []}, schema)
        with pytest.raises(jsonschema.ValidationError, match="'title' is a required property"):
            jsonschema.validate({"order": order | {"part": {"title": "", "parts": [{}]}}, "at": []}, schema)
        got = result(box, "place", order=order, at=[{"x": 1}], count=None)
        assert got == repr((made, [Point(1.0)], 1, "none", None))
        assert result(box, "place", order={}, at=[], schema=0) == (
            "Error: Wrong arguments for place: order.day: Field required; "
            "schema: Input should be greater than or equal to 1"
        )
        assert result(box, "place", order=order, at=[], **{"from": "raise"}).startswith("Error: ValidationE")
        assert (box.counts["tool_bad_arguments"], box.counts["tool_exceptions"]) == (1, 1)


class Desk:
    def own(this, size: Annotated[Size, Field(description="Any.")]):
        """Any."""
        return size

    @staticmethod
    def static(point: Point):
        """Any."""
        return point

    @classmethod
    def shared(cls, **counts: int):
        """Any."""
        return counts


def test_every_kind_of_method_is_a_tool():
    with opened(Desk) as box:
        got = (
            result(box, "own", size="l"),
            result(box, "static", point={"x": 1}),
            result(box, "shared", a="1"),
        )
    assert got == ("l", '{"x": 1.0, "y": 0}', '{"a": 1}')


def test_a_type_that_no_json_can_give_is_refused_by_name():
    def send(to: socket.socket):
        """Any."""

    with pytest.raises(UserError, match=r"send needs .* pydantic can read from JSON.*socket\.socket'>\.$"):
        Toolbox([send], 1, 1)


def a_row():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("select 1 as a").fetchall()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Point(np.float32(0.1), np.int64(2)), '{"x": 0.1, "y": 2}'),
        ([Order(day=datetime.date(2031, 2, 3))], '[{"day": "2031-02-03", "size": "s", "part": null}]'),
        (
            {np.int64(1): np.bool_(True), (1, 2): np.eye(2, dtype=int)},
            '{"1": true, "[1, 2]": [[1, 0], [0, 1]]}',
        ),
        (np.bool_(False), "false"),
        (np.array(["2031-02-03"], "datetime64[D]"), '["2031-02-03"]'),
        ({"sizes": {10, 9, "b", "a"}, "size": Size.LARGE}, '{"sizes": [9, 10, "a", "b"], "size": "l"}'),
        (map(abs, [-1, 2]), "[1, 2]"),
        (a_row(), '[{"a": 1}]'),
        ({"price": Decimal("1.10"), "name": "门".encode()}, '{"price": "1.10", "name": "门"}'),
        (Decimal("1.10"), "1.10"),
        ('a "b"', 'a "b"'),
        (None, "null"),
    ],
    ids=range(12),
)
def test_data_comes_back_as_json(value, text):
    def give():
        """Any."""
        return value

    with opened(give) as box:
        assert result(box, "give") == text


def parts_server():
    from mcp import types
    from mcp.server import MCPServer

    server, said = MCPServer("parts", log_level="CRITICAL"), types.TextContent(text="Found one.")
    blob = types.BlobResourceContents(
        uri="a://b", mime_type="text/csv", blob=base64.b64encode(b"x,y").decode()
    )
    results = {
        "structured": ([], {"price": 4}),
        "both": ([said], {"price": 4}),
        "others": (
            [
                types.EmbeddedResource(resource=types.TextResourceContents(uri="a://a", text="Inside.")),
                types.EmbeddedResource(resource=blob),
                types.ResourceLink(uri="a://c", name="c", description="A file."),
                types.ImageContent(data="", mime_type="image/png"),
            ],
            None,
        ),
    }

    @server.tool()
    def raw(kind: str) -> types.CallToolResult:
        return types.CallToolResult(content=results[kind][0], structured_content=results[kind][1])

    @server.tool()
    def words(text: str) -> list[str]:
        return text.split()

    @server.tool()
    def part() -> Part:
        return Part(title="a")

    return server


@pytest.mark.guard
def test_the_model_reads_every_part_of_an_mcp_result_and_none_twice():
    with opened(parts_server()) as box:
        assert result(box, "raw", kind="structured") == '{"price": 4}'
        assert result(box, "raw", kind="both") == 'Found one.\n{"price": 4}'
        assert result(box, "raw", kind="others") == "Inside.\nx,y\n[resource_link a://c c A file.]\n[image]"
        assert [result(box, "words", text=text) for text in ("a 7", "7", "")] == [
            "a\n7",
            "7",
            "[]",
        ]
        assert json.loads(result(box, "part")) == {"title": "a", "parts": []}


@contextmanager
def locked_server(header, value):
    """Its URL. It refuses any request without that header."""
    import uvicorn
    from starlette.responses import Response

    inner = tools.mcp_server().streamable_http_app()

    async def app(scope, receive, send):
        is_let_in = scope["type"] != "http" or (header.lower().encode(), value.encode()) in scope["headers"]
        await (inner if is_let_in else Response(status_code=401))(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.guard
def test_a_remote_mcp_server_gets_its_headers():
    with locked_server("X-Shop", "sesame") as url:
        with opened({"url": url, "headers": {"X-Shop": "sesame"}}) as box:
            assert result(box, "price", name="pear") == "4 on call 1"
        with pytest.raises(UserError, match=r"answers HTTP 401\. Check its headers"):
            Toolbox([{"url": url}], 1, 1)
        for headers in (["X-Shop: sesame"], {"X-Shop": 7}, {"X-Shop": "sesame\n"}):
            with pytest.raises(UserError, match=r"headers must be a mapping(?!.*sesame)"):
                Toolbox([{"url": url, "headers": headers}], 1, 1)
