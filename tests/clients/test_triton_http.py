"""Triton's routes on the HTTP port, under stock `tritonclient` where it has a call for them."""

import json
import urllib.request

import numpy as np
import pytest
import tritonclient.http as triton
from servers import PATIENCE, Server, get
from tritonclient.utils import InferenceServerException

# The name has a slash, and ends as one of a model's routes does.
NAME = "acme/config"
MODEL = f"/v2/models/{NAME}"
KEY = {"x-api-key": "sk-trials"}
SEEDED = {"max_tokens": 40, "temperature": 2.0, "seed": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(serve_tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text('[trials]\nkeys = ["sk-trials"]\n')
    flags = [f"--api-keys={keys}", "--max-request-size=1MiB", "--max-bytes-in-flight=64MiB"]
    with serve_tiny(*flags, name=NAME, key="sk-trials") as server:
        yield server
        server.until(lambda status: status["bytes_in_flight"] == 0)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.http_addr) as client:
        yield client


def completions(server, **more):
    answer = server.openai.completions.create(model=NAME, prompt="海", extra_body=SEEDED | more)
    return [choice.text for choice in answer.choices]


def events(server, body):
    url = f"http://{server.http_addr}{MODEL}/generate_stream"
    request = urllib.request.Request(url, json.dumps(body).encode(), KEY)
    with urllib.request.urlopen(request, timeout=PATIENCE) as response:
        assert response.headers["content-type"] == "text/event-stream"
        return [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]


def test_health_and_metadata(server, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(NAME, headers=KEY)
    assert client.is_model_ready(NAME, "1", headers=KEY)
    assert not client.is_model_ready(NAME, "2", headers=KEY)
    assert not client.is_model_ready("other", headers=KEY)
    assert "generate" in client.get_server_metadata(headers=KEY)["extensions"]
    index = [{"name": NAME, "version": "1", "state": "READY"}]
    assert client.get_model_repository_index(headers=KEY) == index
    assert server.post("/v2/repository/index", {"ready": True})[2] == index

    metadata = client.get_model_metadata(NAME, headers=KEY)
    assert metadata == client.get_model_metadata(NAME, "1", headers=KEY)
    assert {"name": "image", "datatype": "BYTES", "shape": [-1]} in metadata["inputs"]
    config = client.get_model_config(NAME, headers=KEY)
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert {"name": "cumulative_logprob", "data_type": "TYPE_FP32", "dims": [-1]} in config[
        "output"
    ]
    with pytest.raises(InferenceServerException, match=r"\[404\].*other"):
        client.get_model_metadata("other", headers=KEY)


def test_infer_names_the_route_that_answers(client):
    prompt = triton.InferInput("text_input", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([b"Hi"], dtype=object))
    with pytest.raises(InferenceServerException, match=rf"\[501\].*{MODEL}/generate"):
        client.infer(NAME, [prompt], headers=KEY)


def test_settings_may_be_in_any_of_their_places(server):
    [text] = completions(server)
    expected = {"model_name": NAME, "model_version": "1", "text_output": "海" + text}
    for settings in [
        SEEDED,
        {"parameters": {"stream": False, **SEEDED}},
        {"sampling_parameters": json.dumps(SEEDED)},
        {"parameters": {"sampling_parameters": SEEDED}},
    ]:
        status, headers, answer = server.post(f"{MODEL}/generate", {"text_input": "海", **settings})
        assert (status, answer) == (200, expected)
        assert "x-plimsoll-ignored-fields" not in headers

    body = {"text_input": ["海"], "sampling_parameters": {**SEEDED, "colour": 1}, "top_k": 1}
    _, headers, answer = server.post("/v2/models/acme%2Fconfig/versions/1/generate", body)
    assert answer == expected
    assert headers["x-plimsoll-ignored-fields"] == "top_k, colour"


def test_an_output_is_a_list_only_if_it_has_several_elements(server):
    outputs = ["finish_reason", "num_input_tokens", "cumulative_logprob", "logprobs"]
    body = {"id": "42", "text_input": "海", "exclude_input_in_output": True, **SEEDED}
    body |= {"n": 2, "logprobs": 0} | {f"return_{name}": True for name in outputs}
    answer = server.post(f"{MODEL}/generate", body)[2]
    assert answer["id"] == "42"
    assert answer["text_output"] == completions(server, n=2)
    assert answer["finish_reason"] == ["length", "length"]
    assert answer["num_input_tokens"] == 3
    for text, total in zip(answer["logprobs"], answer["cumulative_logprob"], strict=True):
        entries = [entry for position in json.loads(text) for entry in position.values()]
        assert sum(entry["logprob"] for entry in entries) == pytest.approx(total, abs=1e-3)


def test_a_stream_has_pieces_only_if_it_asks_for_them(server):
    [text] = completions(server)
    body = {"id": "7", "text_input": "海", "return_finish_reason": True}
    pieces = events(server, {**body, "parameters": {"stream": True, **SEEDED}})
    assert len(pieces) > 10
    assert "".join(piece["text_output"] for piece in pieces) == text
    assert {piece["id"] for piece in pieces} == {"7"}
    assert [piece["finish_reason"] for piece in pieces[-2:]] == ["", "length"]
    assert [whole["text_output"] for whole in events(server, body | SEEDED)] == ["海" + text]


@pytest.mark.parametrize("action", ["generate", "generate_stream"])
def test_a_bad_request_gets_tritons_error_and_its_cause(server, action):
    good = {"text_input": "Hi", "max_tokens": 1}
    for model, body, expected, cause in [
        (MODEL, {}, 400, "text_input: is missing"),
        (MODEL, [], 400, "body: is [], but must be an object"),
        (MODEL, {"text_input": 5}, 400, "text_input: is 5, but must be a string"),
        (MODEL, {"text_input": ["a", "b"]}, 400, "text_input: must have exactly one element"),
        (MODEL, {"text_input": ""}, 400, "text_input: has no tokens"),
        (MODEL, {"text_input": "x" * 5000}, 400, "4096"),
        (MODEL, {"text_input": "x" * (2 << 20)}, 413, "--max-request-size"),
        (MODEL, good | {"id": "x" * 5000}, 400, "id: "),
        (MODEL, good | {"stream": "maybe"}, 400, "stream: "),
        (MODEL, good | {"parameters": 1}, 400, "parameters: is 1, but must be an object"),
        (MODEL, good | {"parameters": {"top_p": 2}}, 400, "top_p: is 2"),
        (MODEL, good | {"parameters": {"max_tokens": 2}}, 400, '"max_tokens", which is also'),
        (MODEL, good | {"sampling_parameters": "{"}, 400, "sampling_parameters: is not valid"),
        (MODEL, good | {"image": "AAAA"}, 400, "takes only text"),
        (f"{MODEL}/versions/2", good, 400, 'the only version is "1"'),
        ("/v2/models/other", good, 404, "other"),
        ("/v2/models/%FF", good, 400, "path: "),
    ]:
        status, _, answer = server.post(f"{model}/{action}", body)
        assert list(answer) == ["error"]
        assert status == expected, answer
        assert cause in answer["error"]


def test_an_answer_that_outgrows_the_budget_is_refused(server):
    body = {"text_input": "Hi", "n": 128, "max_tokens": 100, "ignore_eos": True, "logprobs": 20}
    status, _, answer = server.post(f"{MODEL}/generate", body | {"return_logprobs": True})
    assert status == 413
    assert "--max-bytes-in-flight" in answer["error"]


def test_a_wrong_route_or_method_names_the_right_one(server):
    for path, body, expected, cause in [
        (f"{MODEL}/generate", {"text_input": "Hi", "stream": True}, 400, "use /generate_stream"),
        (f"{MODEL}/generated", {}, 404, "/generate_stream"),
        ("/v2/repository/models/acme/load", {}, 404, "/v2/repository/index"),
        (f"{MODEL}/ready", {}, 405, "Allow"),
        ("/v2/health/live", {}, 405, "Allow"),
        ("/v2", {}, 405, "Allow"),
    ]:
        status, headers, answer = server.post(path, body)
        assert status == expected, answer
        assert cause in answer["error"]
        assert ("GET" in headers.get("allow", "")) == (status == 405)


def test_only_the_probes_need_no_key(server):
    for path in ["/v2/health/live", "/v2/health/ready"]:
        assert get(f"http://{server.http_addr}{path}") == (200, "")
    for path in ["/v2", MODEL, f"{MODEL}/ready", f"{MODEL}/config", "/v2/logging"]:
        status, text = get(f"http://{server.http_addr}{path}")
        assert status == 401
        assert "API key" in json.loads(text)["error"]
    stranger = Server(server.grpc_addr, server.http_addr, "sk-wrong")
    for path in [f"{MODEL}/generate", f"{MODEL}/generate_stream", "/v2/repository/index"]:
        status, _, answer = stranger.post(path, {"text_input": "Hi"})
        assert status == 401
        assert "API key" in answer["error"]
