"""Each client finishes a tool loop with its default settings."""

import asyncio

import agents
import anthropic
import litellm
import pydantic_ai
import pytest
from scripted import ANSWER, THOUGHT

QUESTION = "How is Oslo?"
ASK = {"model": "agent", "messages": [{"role": "user", "content": QUESTION}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA}


def weather(city: str) -> str:
    """The model answers only after a result with this word."""
    return "sunny" if city == "Oslo" else "unknown"


@pytest.fixture(autouse=True)
def addresses(agent, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"http://{agent.http_addr}/v1",
        "ANTHROPIC_BASE_URL": f"http://{agent.http_addr}",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_API_KEY": "unused",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("streams", [False, True])
def test_openais_responses(agent, streams):
    def respond(items):
        ask = {"model": "agent", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not streams:
            return agent.openai.responses.create(**ask)
        with agent.openai.responses.stream(**ask) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    first = respond(QUESTION)
    thought, call = first.output
    assert (thought.content[0].text, call.arguments) == (THOUGHT, '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens > len(THOUGHT)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    assert respond([*ASK["messages"], thought, call, result]).output_text == ANSWER


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_messages(streams):
    client = anthropic.Anthropic()

    def respond(*more, **settings):
        ask = {"model": "agent", "messages": [*ASK["messages"], *more], "max_tokens": 200}
        ask |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], **settings}
        if not streams:
            return client.messages.create(**ask)
        with client.messages.stream(**ask) as stream:
            return stream.get_final_message()

    first = respond(thinking={"type": "adaptive"})
    thought, call = first.content
    assert (thought.thinking, call.input) == (THOUGHT, {"city": "Oslo"})
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    last = respond(
        {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    )
    assert ([block.text for block in last.content], last.stop_reason) == ([ANSWER], "end_turn")
    prompt_tokens = last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**ASK).input_tokens == prompt_tokens


def test_the_agents_sdk():
    helper = agents.Agent(name="Helper", model="agent", tools=[agents.function_tool(weather)])

    async def run():
        whole = await agents.Runner.run(helper, QUESTION)
        streamed = agents.Runner.run_streamed(helper, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    assert asyncio.run(run()) == [ANSWER, ANSWER]


@pytest.mark.parametrize("api", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(api):
    helper = pydantic_ai.Agent(f"{api}:agent", tools=[weather])
    assert asyncio.run(helper.run(QUESTION)).output == ANSWER


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_litellm(agent, api):
    base = f"http://{agent.http_addr}" + {"openai": "/v1", "anthropic": ""}[api]
    ask = {"model": f"{api}/agent", "api_base": base}
    tools = [{"type": "function", "function": FUNCTION}]
    first = litellm.completion(**ask, messages=ASK["messages"], tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "sunny"}
    last = litellm.completion(**ask, messages=[*ASK["messages"], first, result], tools=tools)
    assert last.choices[0].message.content == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**ask, messages=[{"role": "user", "content": "x" * 2000}])
