"""Agents on today's frameworks, as users write them. Each gives its final answer, and traces nothing."""

import asyncio
import json

from pydantic import BaseModel, Field

from tests.support.programs import PARAMETERS, user


def lookup(name: str) -> int:
    """A price."""
    return len(name)


class Price(BaseModel):
    is_cheap: bool
    price: int = Field(ge=0, le=9)


def on_agents_sdk(url, prompt, stream=False, output_type=None, tools=(lookup,), **more):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=url, api_key="unused"))
    tools = list(map(agents.function_tool, tools))
    agent = agents.Agent("Clerk", instructions="Be brief.", tools=tools, output_type=output_type)
    more["run_config"] = agents.RunConfig(model_provider=provider, tracing_disabled=True)

    async def run():
        if not stream:
            return (await agents.Runner.run(agent, prompt, **more)).final_output
        result = agents.Runner.run_streamed(agent, prompt, **more)
        assert [event async for event in result.stream_events()]
        return result.final_output

    return asyncio.run(run())


def on_anthropic(url, prompt, stream=False, **more):
    import anthropic

    client, messages = anthropic.Anthropic(base_url=url, api_key="unused"), user(prompt)
    tools = [{"name": "lookup", "description": "A price.", "input_schema": PARAMETERS}]
    more |= {"model": "any", "max_tokens": 2048, "system": "Be brief.", "tools": tools}
    while True:
        if stream:
            with client.messages.stream(messages=messages, **more) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(messages=messages, **more)
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": json.dumps(lookup(**block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, *user(results)]


def on_pydantic_ai(url, prompt, protocol, native=False, tools=(lookup,)):
    from pydantic_ai import Agent, NativeOutput, ToolOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    kind, name, provider = {
        "chat": (OpenAIChatModel, "gpt-4.1", OpenAIProvider),
        "responses": (OpenAIResponsesModel, "gpt-5.6", OpenAIProvider),
        "messages": (AnthropicModel, "claude-sonnet-5-5", AnthropicProvider),
    }[protocol]
    model = kind(name, provider=provider(base_url=url, api_key="unused"))
    agent = Agent(model, tools=tools, output_type=(NativeOutput if native else ToolOutput)(Price))
    agent.instrument = False
    return asyncio.run(agent.run(prompt)).output


def priced(task, url):
    """One reply under a schema, and then a free one."""
    import openai

    client = openai.OpenAI(base_url=url, api_key="unused")
    first = client.responses.parse(model="any", input=task["prompt"], text_format=Price)
    client.responses.create(model="any", input="world", previous_response_id=first.id, max_output_tokens=3)
    return first.output_parsed.price / 9
