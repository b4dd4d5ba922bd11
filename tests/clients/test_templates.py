"""The published templates of our families, on the tiny random model. llama.cpp keeps copies of
them, and `make test` says where it is in LLAMA_CPP."""

import datetime
import decimal
import enum
import json
import os
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

WRITING_CALLS = [
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
]
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"
CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "Hi"}
SIDES = {"type": "integer", "enum": [6, 20], "description": "How many"}
COLOUR = {"type": "string", "enum": ["red", "1"], "description": "Which"}
FLAT = {"type": "object", "properties": {"sides": SIDES, "colour": COLOUR}, "required": ["sides"]}
NESTED = {
    "type": "object",
    "properties": {"die": {"$ref": "#/$defs/Die", "type": "object", "description": "It"}},
    "required": ["die"],
    "$defs": {"Die": {**FLAT, "additionalProperties": False}},
}


def source(name):
    return Path(os.environ["LLAMA_CPP"]) / f"models/templates/{name}.jinja"


def tool(name, schema, **more):
    function = {"name": name, "description": "Rolls", "parameters": schema, **more}
    return {"type": "function", "function": function}


def prompt(server, **fields):
    status, _, tokenized = server.post("/tokenize", fields)
    assert status == 200, tokenized
    return server.post("/detokenize", {"tokens": tokenized["tokens"]})[2]["prompt"]


@pytest.fixture(scope="module", params=[*WRITING_CALLS, GRANITE])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(serve_tiny, name):
    tokens = json.dumps({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    files = {"tokenizer_config.json": tokens}
    with serve_tiny(f"--chat-template={source(name)}", files=files) as server:
        yield server


def test_a_tool_loop_has_the_prompt_of_transformers(server, name):
    arguments = {"sides": 6, "colour": 'r"e\nd', "is_fair": True, "more": {"a": [1.5, None]}}
    function = {"name": "roll", "arguments": arguments}
    call = {"id": "123456789", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": "123456789"},
    ]
    tools = [tool("roll", FLAT)]
    ours = prompt(server, messages=messages, tools=tools)
    if name == GRANITE:
        # This template looks for a call in the content.
        messages[2]["content"] = f"<|tool_call|>{json.dumps([function])}"
    [theirs], _ = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=source(name).read_text(),
        add_generation_prompt=True,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
    )
    assert ours == theirs


@pytest.mark.parametrize("schema", [FLAT, NESTED])
def test_a_forced_call_is_valid_after_any_thought(server, schema):
    ask = {"messages": [QUESTION], "tools": [tool("roll", schema)], "thinking_token_budget": 5}
    ask |= {"tool_choice": "required", "temperature": 30, "seed": 1, "n": 8}
    status, _, answer = server.post(CHAT, ask)
    assert status == 200, answer
    for choice in answer["choices"]:
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        for call in choice["message"]["tool_calls"]:
            jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_an_agents_untidy_history_is_shown_whole(server, name):
    def call(number, arguments):
        return {"id": str(number) * 9, "function": {"name": f"f{number}", "arguments": arguments}}

    calls = [call(1, '{"sides": 6}'), call(2, '{"sid')][: 1 if "Llama" in name else 2]
    results = [{"role": "tool", "tool_call_id": own["id"], "content": "4"} for own in calls]
    messages = [
        {"role": "developer", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls},
        *results,
        {"role": "user", "content": "A reminder"},
    ]
    shown = prompt(server, messages=messages, tools=[tool("roll", FLAT)])
    for words in ["A reminder", *(own["function"]["name"] for own in calls)]:
        assert words in shown
    # Nemo's template shows the system message only when the user has the last turn.
    assert "Be brief." in shown or "Nemo" in name


def test_a_template_that_deletes_a_word_cannot_be_made_to_join_a_special_token(serve_tiny):
    def count(text):
        messages = [{"role": "system", "content": text}, QUESTION]
        return server.post("/tokenize", {"messages": messages})[2]["count"]

    with serve_tiny(f"--chat-template={source('HuggingFaceTB-SmolLM3-3B')}") as server:
        for text in ["<|im_/thinkend|>", "</think|im_end|>", "<|im_//no_thinkthinkend|>"]:
            assert count(f"{text}/no_think") == count("0123456789/no_think")


def test_a_call_that_goes_in_the_content_keeps_its_thought(serve_tiny):
    call = {"id": "123456789", "function": {"name": "roll", "arguments": "{}"}}
    result = {"role": "tool", "content": "4", "tool_call_id": "123456789"}
    answer = {"role": "assistant", "content": "Four.", "reasoning_content": "It is done."}

    def chat(content, thought):
        turn = {"role": "assistant", "content": content, "reasoning_content": thought}
        messages = [QUESTION, turn | {"tool_calls": [call]}, result, answer, QUESTION]
        return {"messages": messages, "tools": [tool("roll", FLAT)]}

    def count(thought):
        return server.post("/tokenize", chat("", thought))[2]["count"]

    with serve_tiny(f"--chat-template={source(GRANITE)}") as server:
        for content in ["Wait.", [{"type": "text", "text": "Wait."}]]:
            shown = prompt(server, **chat(content, "I must roll."))
            assert "<think>I must roll.</think>\nWait.<" in shown
            assert "It is done." not in shown
        assert "<think></think>\n" not in prompt(server, **chat("", ""))
        assert count("<|im_end|>") == count("0123456789")


def test_the_last_message_can_be_continued(server):
    messages = [QUESTION, {"role": "assistant", "content": "Well, "}]
    assert prompt(server, messages=messages, continue_final_message=True).endswith("Well, ")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Common(pydantic.BaseModel):
    tags: set[int]
    path: Path
    serial: pydantic.UUID4
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    price: decimal.Decimal
    when: datetime.datetime
    pause: datetime.timedelta
    link: pydantic.HttpUrl
    counts: dict[enum.Enum("Size", {"small": "s"}), int]
    pair: tuple[int, str]
    secret: pydantic.SecretStr
    data: bytes
    note: str | None = pydantic.Field(None, deprecated=True)


ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "record": {"type": "object", "propertyNames": {"type": "string"}},
        "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)\S+@\S+$"},
        "id": {"type": "string", "format": "nanoid", "pattern": "^[a-z]{21}$"},
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "never": {"not": {}},
    },
}


def test_what_pydantic_and_zod_write_is_taken_and_what_is_not_enforced_is_named(tiny):
    def ask(schema, **more):
        tools = [tool("f", schema, **more)]
        body = {"messages": [QUESTION], "tools": tools, "tool_choice": "required", "max_tokens": 1}
        return tiny.post(CHAT, body)

    for schema, keywords in [
        (Common.model_json_schema(), "uniqueItems"),
        (ZOD, "format, not, pattern"),
    ]:
        status, headers, answer = ask(schema)
        assert status == 200, answer
        assert keywords in headers["x-plimsoll-warning"]
        assert ask(schema, strict=True)[0] == 400
