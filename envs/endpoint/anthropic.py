"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from envs.endpoint.fields import Fields, checked_schema, function_tool, observation
from envs.endpoint.protocol import NO_ROOM, Json, Protocol, Refusal, named_event, new_text
from envs.messages import Observation, Reply

_ERRORS = {404: "not_found_error", 413: "request_too_large"}


class Messages(Protocol):
    def read(self, body: Json) -> Observation:
        fields = Fields(body)
        if (max_tokens := fields.count("max_tokens")) is None:
            raise fields.refusal("max_tokens", "is required")
        system = [{"role": "system", "content": _text(one)} for one in [fields.take("system")] if one]
        messages = [*system, *_messages(fields.objects("messages"))]
        output, thinking, choice = map(fields.part, ("output_config", "thinking", "tool_choice"))
        form = output.part("format") if body.get("output_format") is None else fields.part("output_format")
        thinking.ignore("display")
        thinks = thinking.one_of("type", None, "enabled", "adaptive", "disabled")
        kind, name = choice.one_of("type", "auto", "none", "any", "tool"), choice.take("name", str)
        has_schema = form.one_of("type", None, "json_schema")
        return observation(
            fields,
            messages,
            [function_tool(one, "input_schema", [None, "custom"]) for one in fields.objects("tools")],
            {"any": "required", "tool": {"function": {"name": name}}}.get(kind, kind),
            continues=bool(messages) and messages[-1]["role"] == "assistant",
            settings={
                "enable_thinking": thinks and thinks != "disabled",
                "reasoning_effort": output.take("effort", str),
                "budget_tokens": thinking.count("budget_tokens"),
            },
            max_tokens=max_tokens,
            stop=fields.strings("stop_sequences"),
            schema=checked_schema(form.take("schema"), "output_config") if has_schema else None,
            parallel_calls=not choice.take("disable_parallel_tool_use", bool),
        )

    def answer(self, body: Json, request: Observation, reply: Reply, name: str) -> Json:
        content: list[Json] = []
        # A program that asked for none expects its text in the first block.
        if (thought := reply.message.get("reasoning_content")) and request.settings.get("enable_thinking"):
            content.append({"type": "thinking", "thinking": thought, "signature": name})
        calls = reply.message.get("tool_calls", ())
        if (text := new_text(request, reply)) or not calls:
            content.append({"type": "text", "text": text})
        for call in calls:
            given = {"name": call["function"]["name"], "input": json.loads(call["function"]["arguments"])}
            content.append({"type": "tool_use", "id": call["id"], **given})
        reason = "stop_sequence" if reply.stop else "end_turn"
        reason = "max_tokens" if reply.is_cut else "tool_use" if calls else reason
        return {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": reason,
            "stop_sequence": reply.stop if reason == "stop_sequence" else None,
            "usage": {"input_tokens": reply.usage[0], "output_tokens": reply.usage[1]},
        }

    def stream(self, body: Json, answer: Json) -> Iterator[str]:
        ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = (
            answer | dict.fromkeys(ending) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        )
        yield named_event({"type": "message_start", "message": begun})
        for index, block in enumerate(answer["content"]):
            keys = [key for key in ("text", "thinking", "signature", "input") if key in block]
            empty = block | {key: type(block[key])() for key in keys}
            yield named_event({"type": "content_block_start", "index": index, "content_block": empty})
            for key in keys:
                delta = {"type": f"{key}_delta", key: block[key]}
                if key == "input":
                    delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
                yield named_event({"type": "content_block_delta", "index": index, "delta": delta})
            yield named_event({"type": "content_block_stop", "index": index})
        yield named_event({"type": "message_delta", "delta": ending, "usage": answer["usage"]})
        yield named_event({"type": "message_stop"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        message = "prompt is too long: " * (refusal.code == NO_ROOM) + str(refusal)  # clients look for that
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _messages(listed: list[Json]) -> Iterator[Json]:
    """Messages of one role that follow each other are one. A user's holds the results of calls."""
    for role, group in groupby(listed, lambda one: one.get("role")):
        said = [_blocks(one.get("content")) for one in group]
        blocks = [block for one in said for block in one]
        own = ("tool_use", "thinking", "redacted_thinking") if role == "assistant" else ("tool_result",)
        texts = [_text([block for block in one if block.get("type") not in own]) for one in said]
        if role == "assistant":
            calls = [
                {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
                for block in blocks
                if block.get("type") == "tool_use"
            ]
            thought = _text([{"text": block["thinking"]} for block in blocks if "thinking" in block])
            yield {"role": role, "content": "".join(texts), "reasoning_content": thought, "tool_calls": calls}
            continue
        results = [_result(block) for block in blocks if block.get("type") == "tool_result"]
        yield from results
        if any(texts) or not results:
            yield {"role": role, "content": "\n\n".join(filter(None, texts))}


def _result(block: Json) -> Json:
    text = _text(block.get("content") or "")
    is_unmarked = bool(block.get("is_error")) and not text.lower().startswith("error")
    return {
        "role": "tool",
        "tool_call_id": block.get("tool_use_id"),
        "content": "Error: " * is_unmarked + text,
    }


def _blocks(content: Any) -> list[Json]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise Refusal("Content must be a string or a list of blocks.")
    return blocks


def _text(content: Any) -> str:
    for block in (block for block in _blocks(content) if not isinstance(block.get("text"), str)):
        raise Refusal(f"A block of type {block.get('type')!r:.80} is not supported there.")
    return "".join(block["text"] for block in _blocks(content))
