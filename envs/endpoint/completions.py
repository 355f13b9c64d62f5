"""OpenAI's /v1/chat/completions."""

import json
import time
from collections.abc import Iterator

from envs.endpoint.fields import Fields, effort_settings, observation, openai_schema
from envs.endpoint.protocol import Json, Protocol, Refusal, new_text
from envs.messages import Observation, Reply


class Completions(Protocol):
    def read(self, body: Json) -> Observation:
        fields = Fields(body)
        if fields.take("n") not in (None, 1):
            raise Refusal("n must be 1. Make a call for each reply.", param="n")
        if fields.take("functions"):
            raise Refusal("Send tools in place of functions.", param="functions")
        fields.one_of("modalities", ["text"])
        continues = fields.take("continue_final_message", bool, False)  # vLLM's, like the next
        fields.one_of("add_generation_prompt", not continues)
        limits, form = (
            [fields.count("max_completion_tokens"), fields.count("max_tokens")],
            fields.part("response_format"),
        )
        return observation(
            fields,
            fields.take("messages", list, []),
            fields.take("tools"),
            fields.take("tool_choice"),
            continues=continues,
            settings=effort_settings(fields.take("reasoning_effort", str))
            | {"verbosity": fields.take("verbosity")},
            max_tokens=limits[0] or limits[1],
            stop=fields.strings("stop"),
            schema=openai_schema(form, form.part("json_schema")),
            parallel_calls=fields.take("parallel_tool_calls", bool, True),
        )

    def answer(self, body: Json, request: Observation, reply: Reply, name: str) -> Json:
        message = reply.message | {"content": new_text(request, reply)}
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        reason = "length" if reply.is_cut else "tool_calls" if "tool_calls" in message else "stop"
        prompt, own = reply.usage
        return {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": own, "total_tokens": prompt + own},
        }

    def stream(self, body: Json, answer: Json) -> Iterator[str]:
        [choice], head = answer["choices"], {key: answer[key] for key in ("id", "created", "model")}
        head["object"], delta = "chat.completion.chunk", dict(choice["message"])
        calls = [
            {"tool_calls": [{"index": index, **call}]}
            for index, call in enumerate(delta.pop("tool_calls", ()))
        ]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": part, "finish_reason": reason, "logprobs": None}]}
            for part, reason in (*((part, None) for part in (delta, *calls)), ({}, choice["finish_reason"]))
        ]
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            chunks.append({"choices": [], "usage": answer["usage"]})
        for data in (*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"):
            yield f"data: {data}\n\n"
