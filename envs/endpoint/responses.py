"""OpenAI's /v1/responses."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from envs.endpoint.fields import Fields, effort_settings, function_tool, observation, openai_schema
from envs.endpoint.protocol import Json, Protocol, Refusal, named_event
from envs.messages import Message, Observation, Reply

RESPONSES_STORED = 1024
_ECHOED = {
    **{"instructions": None, "previous_response_id": None, "max_output_tokens": None, "metadata": {}},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "text": {"format": {"type": "text"}}},
}


class Responses(Protocol):
    def __init__(self) -> None:
        # For each response, its conversation with no instructions, and its own items.
        self._stored: OrderedDict[str, tuple[list[Message], list[Json]]] = OrderedDict()

    def read(self, body: Json) -> Observation:
        fields = Fields(body)
        fields.ignore("include", "max_tool_calls")  # the second counts only OpenAI's own tools
        fields.one_of("background", False)
        fields.one_of("truncation", "disabled", "auto")  # either way, a prompt that is too long is refused
        text, reasoning = fields.part("text"), fields.part("reasoning")
        reasoning.ignore("summary", "generate_summary")
        form, choice = text.part("format"), fields.take("tool_choice")
        settings = {"verbosity": text.take("verbosity"), "reasoning.context": reasoning.take("context")}
        system = [{"role": "system", "content": one} for one in [fields.take("instructions", str)] if one]
        given = body.get("input")
        items = (
            [{"role": "user", "content": fields.take("input")}]
            if isinstance(given, str)
            else fields.objects("input")
        )
        earlier = self._earlier(fields.take("previous_response_id", str))
        is_named = isinstance(choice, dict) and choice.get("type") == "function"
        return observation(
            fields,
            [*system, *earlier, *_messages(map(self._whole, items))],
            [function_tool(one, "parameters", ["function"]) for one in fields.objects("tools")],
            {"function": choice} if is_named else choice,
            settings=effort_settings(reasoning.take("effort", str)) | settings,
            max_tokens=fields.count("max_output_tokens"),
            schema=openai_schema(form, form),
            parallel_calls=fields.take("parallel_tool_calls", bool, True),
        )

    def answer(self, body: Json, request: Observation, reply: Reply, name: str) -> Json:
        asked, status = body.get("reasoning") or {}, "incomplete" if reply.is_cut else "completed"
        output = _items(
            reply.message, name, status, bool(asked.get("summary") or asked.get("generate_summary"))
        )
        if body.get("store") is not False:
            said = request.messages[bool(body.get("instructions")) :]
            self._stored[f"resp_{name}"] = [*said, reply.message], output
            if len(self._stored) > RESPONSES_STORED:
                self._stored.popitem(last=False)
        prompt, own = reply.usage
        return {
            **{key: usual if body.get(key) is None else body[key] for key, usual in _ECHOED.items()},
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": prompt,
                "output_tokens": own,
                "total_tokens": prompt + own,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},  # they are not counted apart
            },
        }

    def stream(self, body: Json, answer: Json) -> Iterator[str]:
        begun: Json = answer | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        events: list[tuple[str, Json]] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
        for index, item in enumerate(answer["output"]):
            events += [(kind, {"output_index": index, **fields}) for kind, fields in _events(item)]
        for number, (kind, fields) in enumerate([*events, (answer["status"], {"response": answer})]):
            yield named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _earlier(self, response: str | None) -> list[Message]:
        if response is None:
            return []
        if response not in self._stored:
            raise Refusal(
                f"Previous response with id {response!r:.80} not found.",
                "previous_response_not_found",
                "previous_response_id",
            )
        return self._stored[response][0]

    def _whole(self, item: Json) -> Json:
        """An item may come back as its id alone."""
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind != "item_reference":
            return item | {"type": kind}
        _, output = self._stored.get("resp_" + str(item.get("id")).rpartition("_")[2], ([], []))
        for stored in (one for one in output if one["id"] == item.get("id")):
            return stored
        raise Refusal(f"Item with id {item.get('id')!r:.80} not found.", param="input", status=404)


def _messages(items: Iterable[Json]) -> list[Any]:
    """A reply's reasoning, text and calls are an item each, and become one message again."""
    messages: list[Json] = []
    for item in items:
        kind = item["type"]
        if kind == "function_call_output":
            result = _texts(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _texts(item.get("content"))})
        elif kind in ("message", "reasoning", "function_call"):
            last = messages[-1] if messages else {}
            has_ended = kind != "function_call" and "content" in last and "tool_calls" not in last
            if last.get("role") != "assistant" or has_ended:
                messages.append(last := {"role": "assistant"})
            if kind == "function_call":
                last.setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
            else:
                key = "content" if kind == "message" else "reasoning_content"
                last[key] = last.get(key, "") + _texts(item.get("content") or item.get("summary"))
        else:
            raise Refusal(f"An input item of type {kind!r:.80} is not supported.", param="input")
    return messages


def _texts(content: Any) -> str:
    parts = [{"text": content}] if isinstance(content, str) else content or []
    if not isinstance(parts, list) or not all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        raise Refusal("Only text is supported as an item's content.", param="input")
    return "".join(part["text"] for part in parts)


def _items(message: Message, name: str, status: str, with_summary: bool) -> list[Json]:
    items: list[Json] = []
    if thought := message.get("reasoning_content"):
        content, summary = ([{"type": f"{kind}_text", "text": thought}] for kind in ("reasoning", "summary"))
        items.append(
            {"type": "reasoning", "id": f"rs_{name}", "content": content, "summary": summary * with_summary}
        )
    if message["content"] or "tool_calls" not in message:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        items.append(
            {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [part]}
        )
    for place, call in enumerate(message.get("tool_calls", ())):
        ids = {"id": f"fc_{place}_{name}", "call_id": call["id"]}
        items.append({"type": "function_call", **ids, "status": status, **call["function"]})
    return items


def _events(item: Json) -> Iterator[tuple[str, Json]]:
    empty = {key: type(item[key])() for key in ("content", "summary", "arguments") if key in item}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if "arguments" in item:
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": item["arguments"]}
        yield (
            "function_call_arguments.done",
            {"item_id": item["id"], "name": item["name"], "arguments": item["arguments"]},
        )
    for key, holder in (("content", "content_part"), ("summary", "reasoning_summary_part")):
        for part in item.get(key, ()):
            place = {"item_id": item["id"], f"{key}_index": 0}
            kind = part["type"].replace("summary", "reasoning_summary")
            more: Json = {"logprobs": []} if kind == "output_text" else {}
            yield f"{holder}.added", place | {"part": part | {"text": ""}}
            yield f"{kind}.delta", place | more | {"delta": part["text"]}
            yield f"{kind}.done", place | more | {"text": part["text"]}
            yield f"{holder}.done", place | {"part": part}
    yield "output_item.done", {"item": item}
