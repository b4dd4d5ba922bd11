"""Thoughts come apart from the answer."""

import pytest
from scripted import ANSWER, CALL, FLAGS, THINKING, THOUGHT
from servers import serving

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def ask(server, text="Hi", **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    status, headers, answer = server.post(CHAT, body)
    assert status == 200, answer
    return answer["choices"][0]["message"], answer["usage"], headers


def test_a_thought_has_its_own_field_and_count_whole_or_streamed(agent):
    message, usage, _ = ask(agent)
    assert (message["reasoning_content"], message["reasoning"]) == (THOUGHT, THOUGHT)
    assert message["content"] == ANSWER
    # Every letter is a token, and the count starts with the last of the opening tag.
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len(f">{THOUGHT}</think>")

    chunks = agent.openai.chat.completions.create(
        model="agent", messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
    assert "".join(delta["content"] or "" for delta in deltas) == ANSWER


@pytest.mark.parametrize("is_single", [False, True])
def test_a_call_that_is_only_drafted_is_no_call(agent, is_single):
    message, _, _ = ask(agent, "draft", tools=TOOLS, parallel_tool_calls=not is_single)
    assert (message["reasoning"], message["content"]) == (CALL, "No need.")
    assert "tool_calls" not in message


def test_a_closing_tag_that_is_repeated_before_the_answer_is_left_out(agent):
    message, _, _ = ask(agent, "twice")
    assert (message["reasoning"], message["content"]) == (THOUGHT, f"{ANSWER}</think>")


def test_stop_strings_and_grammars_start_after_the_thought(agent):
    message, _, _ = ask(agent, stop=["e", " s"], include_stop_str_in_output=True)
    assert (message["reasoning"], message["content"]) == (THOUGHT, "It is s")
    message, _, _ = ask(agent, "JSON", response_format={"type": "json_object"})
    assert (message["reasoning"], message["content"]) == (THOUGHT, '{"ok":true}')
    message, _, _ = ask(agent, "JSON", guided_choice=["yes"])
    assert (message["reasoning"], message["content"]) == (THOUGHT, "yes")


def test_a_budget_ends_the_thought(agent):
    message, usage, _ = ask(agent, thinking_token_budget=4)
    # The closing tag takes the place of the script's next 8 letters.
    assert (message["reasoning"], message["content"]) == ("Let", f"now.</think>{ANSWER}")
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 12
    assert usage["completion_tokens"] == len(THINKING + ANSWER) + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_is_turned_off_in_any_spelling(agent, fields):
    message, _, headers = ask(agent, **fields)
    assert (message.get("reasoning"), message["content"]) == (None, ANSWER)
    assert "x-plimsoll-warning" not in headers


def test_an_effort_that_a_template_cannot_ask_for_is_named(agent, tiny):
    assert "no levels" in ask(agent, reasoning_effort="low")[2]["x-plimsoll-warning"]
    _, _, headers = ask(tiny, reasoning_effort="high", max_tokens=1)
    assert "does not think" in headers["x-plimsoll-warning"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_an_earlier_thought_goes_back_to_the_template(agent, field):
    messages = [{"role": "assistant", "content": "Yes", field: "Hm"}]
    tokens = agent.post("/tokenize", {"messages": messages})[2]["tokens"]
    assert "<think>Hm</think>Yes" in agent.post("/detokenize", {"tokens": tokens})[2]["prompt"]


def test_inline_keeps_the_thought_in_the_text(scripted_folder, tmp_path):
    with serving(tmp_path, scripted_folder, *FLAGS, "--reasoning=inline") as server:
        message, _, _ = ask(server)
        assert (message.get("reasoning"), message["content"]) == (None, THINKING + ANSWER)
        message, _, _ = ask(server, "draft", tools=TOOLS)
        assert message["content"] == f"<think>{CALL}</think>No need."


def test_grpc_has_the_same_in_one_response(agent, native):
    messages, stub = native
    request = messages.GenerateRequest(
        messages=[{"role": "user", "content": "Hi"}], tools=[{"name": "weather"}], n=2
    )
    whole = stub(agent).GenerateWhole(request)
    assert [choice.finish.choice for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        [call] = choice.output.tool_calls
        assert (choice.output.reasoning_content, call.arguments) == (THOUGHT, '{"city": "Oslo"}')
        assert choice.finish.awaits_tool_results
        assert choice.finish.usage.reasoning_tokens > len(THOUGHT)
    spelled = stub(agent).Detokenize(messages.DetokenizeRequest(token_ids=choice.output.token_ids))
    assert spelled.text == f"{THINKING}{CALL}<|im_end|>"
    assert agent.status()["models"][0]["capabilities"] == ["chat", "tools", "reasoning"]
