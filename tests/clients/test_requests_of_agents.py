"""What coding agents and gateways send, and the errors that they get."""

import base64

import pytest
from scripted import ANSWER
from servers import ROOT, serving

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def test_a_request_like_codexs(agent):
    status, headers, answer = agent.post(
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"type": "message", "role": "developer", "content": [text("Rules", "input_text")]},
                {"type": "message", "role": "user", "content": [text("Hi", "input_text")]},
                {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            ],
            "tools": [{"type": "web_search"}, {"type": "custom", "name": "apply_patch"}],
            "reasoning": {"effort": "none", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "store": False,
            "prompt_cache_key": "1",
        },
    )
    assert status == 200, answer
    assert [item["content"][0]["text"] for item in answer["output"]] == [ANSWER]
    ignored = headers["x-plimsoll-ignored-fields"].split(", ")
    assert {"tools[].web_search", "tools[].custom", "input[].web_search_call"} < set(ignored)


def test_a_request_like_claude_codes_keeps_its_cached_prefix(agent):
    def ask(serial):
        status, headers, answer = agent.post(
            "/v1/messages?beta=true",
            {
                "system": [
                    text(f"x-anthropic-billing-header: cch={serial};"),
                    text("Be brief.", cache_control={"type": "ephemeral"}),
                ],
                "messages": [*HI, {"role": "system", "content": "A reminder"}],
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "metadata": {"user_id": "1"},
                "max_tokens": 32000,
                "stop_sequences": ["sunny"],
            },
        )
        assert status == 200, answer
        assert "tools[].web_search_20250305" in headers["x-plimsoll-ignored-fields"]
        assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "sunny")
        return answer["usage"]

    ask(1)
    assert ask(2)["input_tokens"] <= 16


def test_each_api_has_structured_output_and_says_when_it_was_cut(agent):
    schema = {"type": "object", "properties": {"ok": {"const": False}}, "required": ["ok"]}
    form = {"type": "json_schema", "schema": {**schema, "additionalProperties": False}}
    answer = agent.post("/v1/responses", {"input": "JSON", "text": {"format": form}})[2]
    assert "false" in answer["output"][-1]["content"][0]["text"]
    asking = [{"role": "user", "content": "JSON"}]
    answer = agent.post("/v1/messages", {"messages": asking, "output_config": {"format": form}})[2]
    assert "false" in answer["content"][0]["text"]

    cut = agent.post("/v1/responses", {"input": "Hi", "max_output_tokens": 9})[2]
    assert (cut["status"], cut["incomplete_details"]["reason"]) == (
        "incomplete",
        "max_output_tokens",
    )
    cut = agent.post("/v1/messages", {"messages": HI, "max_tokens": 2})[2]
    assert (cut["stop_reason"], cut["content"][0]["text"]) == ("max_tokens", "It")


def test_an_image_is_the_same_prompt_on_every_api(tmp_path):
    picture = base64.b64encode((ROOT / "fuzz/seeds/images/rotated.png").read_bytes()).decode()
    url = f"data:image/png;base64,{picture}"
    source = {"type": "base64", "media_type": "image/png", "data": picture}

    def showing(part):
        return [{"role": "user", "content": [part]}]

    with serving(tmp_path, ROOT / "tests/models/llava", "--device=cpu") as server:
        chat = {"messages": showing({"type": "image_url", "image_url": url}), "max_tokens": 1}
        expected = server.post(CHAT, chat)[2]["usage"]["prompt_tokens"]
        ask = {"input": showing({"type": "input_image", "image_url": url}), "max_output_tokens": 1}
        assert server.post("/v1/responses", ask)[2]["usage"]["input_tokens"] == expected
        ask = {"messages": showing({"type": "image", "source": source})}
        assert server.post("/v1/messages/count_tokens", ask)[2]["input_tokens"] == expected


def test_errors_have_each_apis_body(agent):
    status, _, answer = agent.post("/v1/responses", {"input": "Hi", "previous_response_id": "r"})
    assert (status, answer["error"]["param"]) == (400, "previous_response_id")
    status, _, answer = agent.post("/v1/messages", {"model": "other", "messages": HI})
    assert (status, answer["type"], answer["error"]["type"]) == (404, "error", "not_found_error")
    status, _, answer = agent.post("/v1/messages", {"messages": [{"role": "user", "content": 1}]})
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer["error"]["message"].startswith("messages[0].content")
    status, _, answer = agent.post("/detokenize", {"tokens": [1, 259]})
    assert (status, answer["error"]["param"]) == (400, "tokens[1]")


def test_every_new_route_needs_a_key(serve_tiny):
    keys = {"keys.toml": '[a]\nkeys = ["0123456789abcdef0123"]\n'}
    with serve_tiny("--api-keys=keys.toml", files=keys, key="0123456789abcdef0123") as server:
        stranger = type(server)(server.grpc_addr, server.http_addr)
        for path in ["/v1/responses", "/tokenize", "/detokenize"]:
            assert stranger.post(path, {})[2]["error"]["code"] == "invalid_api_key"
        for path in ["/v1/messages", "/v1/messages/count_tokens"]:
            assert stranger.post(path, {})[2]["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1},
        {"stop": [""]},
        {"top_p": 0},
        {"store": True, "prediction": {"content": "x"}, "verbosity": "low"},
    ],
)
def test_a_setting_at_the_end_of_its_range_has_its_plain_meaning(agent, fields):
    status, _, answer = agent.post(CHAT, {"messages": HI, **fields})
    assert (status, answer["choices"][0]["message"]["content"]) == (200, ANSWER)


def test_half_an_emoji_is_the_replacement_character(tiny):
    def tokens(prompt):
        return tiny.post("/tokenize", {"prompt": prompt})[2]["tokens"]

    assert tokens("cut \ud83d") == tokens("cut \ufffd")


def test_special_tokens_are_shown_on_request(tiny):
    ask = {"prompt": "Hi", "max_tokens": 1, "logit_bias": {"1": 100}}
    assert tiny.post("/v1/completions", ask)[2]["choices"][0]["text"] == ""
    shown = tiny.post("/v1/completions", {**ask, "skip_special_tokens": False})[2]
    assert shown["choices"][0]["text"] == "<|im_start|>"


def test_only_requests_with_the_same_salt_share_a_prefix(tiny):
    def cached(salt):
        ask = {"prompt": "Salted " * 20, "max_tokens": 1, "cache_salt": salt}
        return tiny.post("/v1/completions", ask)[2]["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(salt) for salt in ["a", "b", "", "a"]] == [0, 0, 0, 128]
