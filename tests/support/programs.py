"""Agents as users write them, against real clients."""

import asyncio
import json
import sys
import threading
import urllib.request
from contextlib import suppress

import openai

from tests.support.tools import by_length, lookup

PARAMETERS = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = [
    {"type": "function", "function": {"name": "lookup", "description": "A price.", "parameters": PARAMETERS}}
]


def user(text):
    return [{"role": "user", "content": text}]


def ask(url, messages, retries=2, **more):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=retries) as client:
        return client.chat.completions.create(model="any", messages=messages, **more)


def loop(task, url):
    messages = user(task["prompt"])
    while (message := ask(url, messages, tools=TOOLS).choices[0].message).tool_calls:
        messages += [message, *map(result_of, message.tool_calls)]
    return float(message.content == "4")


def result_of(call):
    price = lookup(**json.loads(call.function.arguments))
    return {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": str(price)}]}


async def async_loop(task, url):
    messages = user(task["prompt"])
    async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
        while True:
            reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            if not (message := reply.choices[0].message).tool_calls:
                return float(message.content == "4")
            messages += [message, *map(result_of, message.tool_calls)]


def streaming_loop(task, url):
    client, messages = openai.OpenAI(base_url=url, api_key="unused"), user(task["prompt"])
    while True:
        usage = {"include_usage": True}
        with client.chat.completions.stream(
            model="a", messages=messages, tools=TOOLS, stream_options=usage
        ) as s:
            reply = s.get_final_completion()
        assert reply.usage.completion_tokens
        if not (message := reply.choices[0].message).tool_calls:
            return float(message.content == "4")
        messages += [message, *map(result_of, message.tool_calls)]


def langgraph_agent(task, url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="any", base_url=url, api_key="unused"), [lookup])
    return float(agent.invoke({"messages": user(task["prompt"])})["messages"][-1].content == "4")


def smolagents_agent(task, url):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    agent = ToolCallingAgent([tool(lookup)], OpenAIModel("any", url, "unused"), verbosity_level=-1)
    return float(str(agent.run(task["prompt"])) == "4")


def chatting(task, url):
    """Two turns, and a reward that any model's replies make vary."""
    messages, texts = user(task["prompt"]), []
    for _ in range(2):
        texts.append(ask(url, messages, temperature=0.9).choices[0].message.content)
        messages += [{"role": "assistant", "content": texts[-1]}, *user("world")]
    if isinstance(task.get("texts"), list):
        task["texts"] += texts
    return float(len("".join(texts)) % 2)


def plain_post(url, body, timeout=30):
    request = urllib.request.Request(
        f"{url}/chat/completions", body if isinstance(body, bytes) else json.dumps(body).encode()
    )
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return json.load(response)


def faulty(task, url):
    how = task["prompt"]
    if how == "silent":
        return 1
    while how == "endless":
        with suppress(Exception):
            ask(url, user("a"))
    ask(url, user("a"))
    while how == "long":
        ask(url, user("a"))
    if how == "hang":
        threading.Event().wait()
    if how == "exit":
        sys.exit(0)
    return {"sound": 1, "text": "1"}[how]


async def side_by_side(task, url):
    async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
        calls = (client.chat.completions.create(model="a", messages=user(text)) for text in ("a", "a", "b"))
        return len({reply.choices[0].message.content for reply in await asyncio.gather(*calls)})


def as_tasks_would(task, url):
    """The loop of `envs.Tasks`, where any fault's result is "Error"."""
    from transformers.utils import get_json_schema

    messages = user(task["prompt"])
    for _ in range(2):
        message = ask(url, messages, tools=[get_json_schema(lookup)]).choices[0].message
        messages.append({**message.model_dump(exclude_none=True), "content": message.content or ""})
        for call in message.tool_calls or ():
            try:
                result = {"lookup": lookup}[call.function.name](**json.loads(call.function.arguments))
            except Exception:
                result = "Error"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        if not message.tool_calls:
            break
    return by_length(task, messages)
