"""A worker that dies in the middle of a stream reaches each client as its API's own error."""

import json
import os
import signal
import urllib.request
from pathlib import Path

import anthropic
import openai
import pytest
from servers import PATIENCE

ENDLESS = {"ignore_eos": True, "logit_bias": {"70": 100}}
MAX_TOKENS = 900_000
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": MAX_TOKENS}


@pytest.fixture
def server(serve_tiny):
    with serve_tiny("--max-replays=0", endless=True) as server:
        yield server


def kill_worker(server):
    threads = Path(f"/proc/{server.pid}/task").iterdir()
    [worker] = [pid for thread in threads for pid in (thread / "children").read_text().split()]
    os.kill(int(worker), signal.SIGKILL)


def test_openais_chat_stream_raises(server):
    stream = server.openai.chat.completions.create(**ASK, stream=True, extra_body=ENDLESS)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    kill_worker(server)
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.code == "worker_lost"


def test_openais_response_fails(server):
    ask = {"model": "tiny", "input": "Hi", "max_output_tokens": MAX_TOKENS, "extra_body": ENDLESS}
    with server.openai.responses.stream(**ask) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        kill_worker(server)
        *_, last = stream
    assert last.type == "response.failed"
    assert last.response.status == "failed"
    assert last.response.error.code == "worker_lost"


def test_anthropics_stream_raises(server):
    client = anthropic.Anthropic(base_url=f"http://{server.http_addr}", api_key=server.key)
    with client.messages.stream(**ASK, extra_body=ENDLESS) as stream:
        next(event for event in stream if event.type == "text")
        kill_worker(server)
        with pytest.raises(anthropic.APIStatusError) as caught:
            stream.get_final_message()
    error = caught.value.body["error"]
    assert error["type"] == "api_error"
    assert "worker" in error["message"]


def test_tritons_last_event_is_an_error(server):
    body = {"text_input": "Hi", "stream": True, "max_tokens": MAX_TOKENS, **ENDLESS}
    url = f"http://{server.http_addr}/v2/models/tiny/generate_stream"
    with urllib.request.urlopen(url, json.dumps(body).encode(), PATIENCE) as response:
        events = (json.loads(line[6:]) for line in response if line.startswith(b"data: "))
        assert next(events)["text_output"]
        kill_worker(server)
        *_, last = events
    assert list(last) == ["error"]
    assert "worker" in last["error"]
