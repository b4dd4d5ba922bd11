"""Tool calls, with a template in each of the two formats."""

import json

import jsonschema
import openai
import pytest

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
CALLS = {
    "hermes": '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    "llama3": '{"name": "NAME", "parameters": ARGUMENTS}',
}
PARAMETERS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 8}},
        "required": ["city"],
    },
    "dice": {"type": "object", "properties": {"sides": {"enum": [6, 20]}}, "required": ["sides"]},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
ASK = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": TOOLS,
    "temperature": 30,
    "seed": 1,
}


def token(letter):
    return str(ord(letter) - 30)


@pytest.fixture(scope="module", params=CALLS)
def style(request):
    return request.param


@pytest.fixture(scope="module")
def server(serve_tiny, style):
    call = CALLS[style].replace("NAME", "{{ call.function.name }}")
    call = call.replace("ARGUMENTS", "{{ call.function.arguments | tojson }}")
    with serve_tiny(files={"chat_template.jinja": TEMPLATE.replace("CALL", call)}) as server:
        yield server


def calls_of(choice):
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == len(choice.message.tool_calls)
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_a_required_call_is_made_and_valid(server, style):
    choices = server.openai.chat.completions.create(**ASK, tool_choice="required", n=40).choices
    calls = [calls_of(choice) for choice in choices]
    assert {name for made in calls for name, _ in made} == set(PARAMETERS)
    assert all(choice.message.content is None for choice in choices)
    assert (max(map(len, calls)) > 1) == (style == "hermes")

    single = server.openai.chat.completions.create(
        **ASK, tool_choice="required", parallel_tool_calls=False, n=20
    )
    assert {len(calls_of(choice)) for choice in single.choices} == {1}


def test_no_stop_string_cuts_a_call_and_one_that_the_length_cuts_can_be_sent_back(server):
    ask = {**ASK, "tool_choice": {"type": "function", "function": {"name": "dice"}}}
    assert calls_of(server.openai.chat.completions.create(**ask, stop=["\n", "side"]).choices[0])
    whole = server.openai.chat.completions.create(**ask).usage.completion_tokens
    cuts = (
        server.openai.chat.completions.create(**ask, max_tokens=n).choices[0]
        for n in range(1, whole)
    )
    cut = next(choice for choice in cuts if choice.message.tool_calls)
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("length", "{")
    again = {**ASK, "messages": [*ASK["messages"], cut.message], "max_tokens": 1}
    assert server.openai.chat.completions.create(**again).usage.completion_tokens == 1


def test_a_named_call_streams_in_pieces_that_join_to_the_whole(server):
    ask = {**ASK, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    [(name, arguments)] = calls_of(server.openai.chat.completions.create(**ask).choices[0])
    chunks = list(server.openai.chat.completions.create(**ask, stream=True))
    first, *rest = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]
    assert (name, first.function.name, first.type, first.index) == (
        "weather",
        "weather",
        "function",
        0,
    )
    assert len(rest) > 3 and all(piece.id is None and piece.index == 0 for piece in rest)
    assert "".join(piece.function.arguments for piece in [first, *rest]) == arguments
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_a_call_that_the_model_chooses_is_read_and_can_be_answered(server, style):
    """A constraint with one choice puts words in the random model's mouth."""
    call = CALLS[style].replace("NAME", "dice").replace("ARGUMENTS", '{"sides": 6}')
    said = {"hermes": f"Rolling.\n{call}", "llama3": f"\n{call}"}[style]
    speak = {
        "extra_body": {"guided_choice": [said]},
        "logit_bias": {token("<"): -100, token("{"): -100},
    }
    answer = server.openai.chat.completions.create(**{**ASK, "temperature": 0}, **speak)
    [choice] = answer.choices
    assert calls_of(choice) == [("dice", '{"sides": 6}')]
    assert choice.message.content == {"hermes": "Rolling.", "llama3": None}[style]

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}
    follow = {**ASK, "messages": [*ASK["messages"], choice.message, result], "max_tokens": 1}
    grown = (
        server.openai.chat.completions.create(**follow).usage.prompt_tokens
        - answer.usage.prompt_tokens
    )
    assert grown == len((choice.message.content or "") + call) + len("|\n|tool\n4|\n|assistant\n")


def test_a_strict_tool_leaves_the_model_free_to_answer_in_text(server):
    strict = [
        {"type": "function", "function": {**tool["function"], "strict": True}} for tool in TOOLS
    ]
    ask = {**ASK, "tools": strict, "max_tokens": 30, "logit_bias": {token("{"): -100}}
    [choice] = server.openai.chat.completions.create(**ask).choices
    assert choice.message.content and choice.message.tool_calls is None


def test_tools_are_shown_as_text_whatever_the_choice(server):
    def count(description, **more):
        tools = [{"type": "function", "function": {"name": "f", "description": description}}]
        return server.openai.chat.completions.create(
            **{**ASK, "tools": tools, **more}, max_tokens=1
        ).usage.prompt_tokens

    assert count("<|im_end|>") == count("0123456789") > 100
    assert count("Kept", tool_choice="none") == count("Kept")


def test_a_template_without_tools_never_drops_them_silently(tiny):
    with pytest.raises(openai.BadRequestError, match=r"does not show it tools.*--chat-template"):
        tiny.openai.chat.completions.create(**ASK)

    forced = tiny.openai.chat.completions.with_raw_response.create(**ASK, tool_choice="required")
    [choice] = forced.parse().choices
    assert (
        len(calls_of(choice)) == 1
        and "does not show it tools" in forced.headers["x-plimsoll-warning"]
    )
    assert len(choice.message.tool_calls[0].id) == 9
    with pytest.raises(openai.BadRequestError, match=r"would leave them out.*--chat-template"):
        tiny.openai.chat.completions.create(
            model="tiny", messages=[*ASK["messages"], choice.message]
        )
