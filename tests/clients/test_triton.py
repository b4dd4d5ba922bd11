"""Stock `tritonclient`, and that all three APIs treat a request alike."""

import base64
import json
import queue

import grpc
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from servers import ROOT, serving
from tritonclient.utils import InferenceServerException

SEEDED = {"max_tokens": 40, "temperature": 2.0, "seed": 5, "ignore_eos": True}
WORD, CIRCLE = (
    base64.b64encode((ROOT / f"tests/images/{name}.png").read_bytes())
    for name in ["word", "circle"]
)


@pytest.fixture
def client(tiny):
    with triton.InferenceServerClient(tiny.grpc_addr) as client:
        yield client


def inputs(prompt, sampling, **flags):
    texts = {"text_input": prompt} | (
        {"sampling_parameters": json.dumps(sampling)} if sampling else {}
    )
    arrays = [
        (name, "BYTES", np.array([text.encode()], dtype=object)) for name, text in texts.items()
    ]
    arrays += [(name, "BOOL", np.array([value])) for name, value in flags.items()]
    return [
        triton.InferInput(name, [1], kind).set_data_from_numpy(array)
        for name, kind, array in arrays
    ]


def tensor(name, kind, array):
    return triton.InferInput(name, list(array.shape), kind).set_data_from_numpy(array)


def streamed(client, model, tensors):
    responses = []
    client.start_stream(lambda result, error: responses.append(result or error))
    client.async_stream_infer(model, tensors)
    client.stop_stream()
    return responses


def texts(result):
    return [text.decode() for text in result.as_numpy("text_output")]


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def test_health_and_metadata(client):
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", "1")
    )
    assert not client.is_model_ready("other") and not client.is_model_ready("tiny", "2")
    assert client.get_server_metadata().name == "plimsoll"
    assert [(model.name, model.state) for model in client.get_model_repository_index().models] == [
        ("tiny", "READY")
    ]
    metadata = client.get_model_metadata("tiny", as_json=True)
    assert metadata["inputs"][0] == {"name": "text_input", "datatype": "BYTES", "shape": ["1"]}
    config = client.get_model_config("tiny", as_json=True)["config"]
    assert config["input"][1] == {
        "name": "stream",
        "data_type": "TYPE_BOOL",
        "dims": ["1"],
        "optional": True,
    }
    assert (
        config["model_transaction_policy"]["decoupled"]
        and config["output"][0]["name"] == "text_output"
    )
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        client.get_model_metadata("other")


def test_settings_may_be_quoted_or_be_parameters_and_more_may_be_asked_for(client):
    expected = texts(client.infer("tiny", inputs("海", SEEDED)))
    assert (
        texts(
            client.infer("tiny", inputs("海", {name: str(value) for name, value in SEEDED.items()}))
        )
        == expected
    )
    assert texts(client.infer("tiny", inputs("海", None), parameters=SEEDED)) == expected

    more = {
        "return_finish_reason": True,
        "return_num_input_tokens": True,
        "return_num_output_tokens": True,
    }
    result = client.infer(
        "tiny", inputs("海", {**SEEDED, "n": 2, "colour": 1}, exclude_input_in_output=False, **more)
    )
    assert texts(result)[0] == "海" + expected[0] != texts(result)[1]
    counts = [
        result.as_numpy(name).tolist()
        for name in ["finish_reason", "num_input_tokens", "num_output_tokens"]
    ]
    assert counts == [[b"length"] * 2, [3], [40, 40]]
    assert result.get_response().parameters["plimsoll_ignored_fields"].string_param == "colour"


def test_one_stream_carries_several_requests_and_outlives_a_bad_one(client):
    expected = texts(client.infer("tiny", inputs("Hi", SEEDED)))
    responses = queue.Queue()
    client.start_stream(lambda result, error: responses.put(result or error))
    client.async_stream_infer("tiny", inputs("Hi", {"top_p": 2}, stream=True), request_id="bad")
    assert "top_p: is 2" in responses.get(timeout=60).message()

    client.async_stream_infer("tiny", inputs("Hi", SEEDED, stream=True), request_id="pieces")
    client.async_stream_infer("tiny", inputs("Hi", SEEDED, stream=False), request_id="whole")
    marked = {"request_id": "marked", "enable_empty_final_response": True}
    client.async_stream_infer("tiny", inputs("Hi", SEEDED, stream=True), **marked)
    client.stop_stream()
    results = {"pieces": [], "whole": [], "marked": []}
    for result in responses.queue:
        results[result.get_response().id].append(result)

    for some in results.values():
        assert list(map(is_final, some)) == [False] * (len(some) - 1) + [True]
    assert results["marked"].pop().as_numpy("text_output") is None
    assert len(results["whole"]) == 1 and len(results["pieces"]) > 10
    assert [["".join(texts(result)[0] for result in some)] for some in results.values()] == [
        expected
    ] * 3


def test_the_prompt_comes_once_before_each_choice_and_is_not_counted(client):
    settings = {**SEEDED, "n": 2}
    expected = ["海" + text for text in texts(client.infer("tiny", inputs("海", settings)))]
    flags = {"exclude_input_in_output": False, "return_num_output_tokens": True}
    pieces = streamed(client, "tiny", inputs("海", settings, stream=True, **flags))
    assert ["".join(own) for own in zip(*map(texts, pieces), strict=True)] == expected

    alone = client.infer("tiny", inputs("海", {"max_tokens": 0}, **flags))
    assert (texts(alone), alone.as_numpy("num_output_tokens").tolist()) == (["海"], [0])


def logprobs(result):
    return [json.loads(text) for text in result.as_numpy("logprobs")]


def test_logprobs_are_those_of_openais_api_in_the_form_of_the_vllm_backend(tiny, client):
    settings = {**SEEDED, "n": 2, "logprobs": 3}
    flags = {"return_logprobs": True, "return_cumulative_logprob": True}
    result = client.infer("tiny", inputs("Hi", settings, exclude_input_in_output=False, **flags))
    answer = tiny.openai.completions.create(model="tiny", prompt="Hi", extra_body=settings)
    sums = result.as_numpy("cumulative_logprob")
    assert sums.dtype == np.float32

    sizes = set()
    for choice, positions, total in zip(answer.choices, logprobs(result), sums, strict=True):
        sampled = [next(iter(position.values())) for position in positions]
        expected = choice.logprobs.token_logprobs
        assert [entry["logprob"] for entry in sampled] == pytest.approx(expected, abs=1e-4)
        assert total == pytest.approx(sum(expected), abs=1e-2)
        for position in positions:
            likeliest_first = sorted(position.values(), key=lambda entry: -entry["logprob"])
            assert [entry["rank"] for entry in likeliest_first] in ([1, 2, 3], [1, 2, 3, None])
            sizes.add(len(position))
    assert sizes == {3, 4}
    for token, entry in logprobs(result)[0][0].items():
        spelled = tiny.post("/detokenize", {"tokens": [int(token)]})[2]["prompt"]
        assert entry["decoded_token"] == spelled

    # A stream has each token once, and the sum so far.
    pieces = streamed(client, "tiny", inputs("Hi", settings, stream=True, **flags))
    for index, positions in enumerate(logprobs(result)):
        joined = [position for piece in pieces for position in logprobs(piece)[index]]
        assert list(map(list, joined)) == list(map(list, positions))
    assert pieces[-1].as_numpy("cumulative_logprob") == pytest.approx(sums, abs=1e-2)

    unasked = client.infer("tiny", inputs("Hi", {**SEEDED, "n": 2}, **flags))
    assert logprobs(unasked) == [None, None]
    assert unasked.as_numpy("cumulative_logprob") == pytest.approx(sums, abs=1e-2)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    with serving(folder, ROOT / "tests/models/llava", "--device=cpu", "--model-name=llava") as own:
        yield own


def images(*files):
    return [tensor("image", "BYTES", np.array(files, dtype=object))]


def test_a_prompt_with_images_is_answered_as_the_chat_that_it_spells(llava):
    urls = [f"data:image/png;base64,{file.decode()}" for file in [WORD, CIRCLE]]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content.append({"type": "text", "text": "Which?\ufdd0\ufdd1"})
    settings = {"max_tokens": 4, "temperature": 0}
    chat = llava.openai.chat.completions.create(
        model="llava", messages=[{"role": "user", "content": content}], logprobs=True, **settings
    )
    expected = sum(token.logprob for token in chat.choices[0].logprobs.content)

    prompt = "[user] <image>\n<image>\nWhich?\ufdd0\ufdd1 [assistant]"
    flags = {"return_cumulative_logprob": True, "return_num_input_tokens": True}
    tensors = inputs(prompt, settings, exclude_input_in_output=False, **flags)
    with triton.InferenceServerClient(llava.grpc_addr) as client:
        result = client.infer("llava", tensors + images(WORD, CIRCLE))
        swapped = client.infer("llava", tensors + images(CIRCLE, WORD))
    assert texts(result) == [prompt + chat.choices[0].message.content]
    assert result.as_numpy("num_input_tokens") == [chat.usage.prompt_tokens]
    assert result.as_numpy("cumulative_logprob")[0] == pytest.approx(expected, abs=1e-4)
    assert swapped.as_numpy("cumulative_logprob")[0] != pytest.approx(expected, abs=1e-4)

    body = {"text_input": prompt, "image": [WORD.decode(), urls[1]], **settings, **flags}
    over_http = llava.post("/v2/models/llava/generate", body)[2]
    assert over_http["cumulative_logprob"] == pytest.approx(expected, abs=1e-4)


def test_bad_images_are_refused_by_name(llava):
    cut = base64.b64encode(base64.b64decode(WORD)[:200])
    [misshapen] = images(WORD)
    misshapen.set_shape([2])
    with triton.InferenceServerClient(llava.grpc_addr) as client:
        for num_places, tensors, cause in [
            (0, images(WORD), r"text_input: has <image> 0 time\(s\), but the request has 1"),
            (2, images(WORD), r"text_input: has <image> 2 time\(s\)"),
            (2, images(WORD, b"*"), r"image\[1\].* not valid base64"),
            (1, images(base64.b64decode(WORD)), r"image\[0\].* encode the file in base64"),
            (1, images(b"https://images.example/cat.png"), r"image\[0\].* fetches none"),
            (1, images(cut), r"image\[0\]"),
            (65, images(*[WORD] * 65), "image: .*64"),
            (1, [misshapen], "image: must have the 2 whole element"),
            (1, images(WORD) + images(WORD), "image: is given twice"),
        ]:
            with pytest.raises(InferenceServerException, match=cause):
                client.infer("llava", inputs("Hi" + "<image>" * num_places, None) + tensors)


def test_bad_tensors_are_refused_by_name(client):
    for bad, cause in [
        ([], "text_input: is missing"),
        (
            [tensor("text_input", "BYTES", np.array([b"a", b"b"], dtype=object))],
            "exactly one element",
        ),
        ([tensor("text_input", "BYTES", np.array([b"\xff"], dtype=object))], "not UTF-8"),
        ([tensor("text_input", "INT32", np.array([1], dtype=np.int32))], "must be BYTES"),
        ([tensor("audio", "BOOL", np.array([True]))], 'not "audio"'),
        ([tensor("image", "BOOL", np.array([True]))], "image: must be BYTES"),
        (inputs("<image>", None) + images(WORD), r"image\[0\].* takes only text"),
        (inputs("Hi", {"logprobs": 21}, return_logprobs=True), "logprobs: is 21"),
        (inputs("Hi", None, stream=True), "use ModelStreamInfer"),
        (inputs("Hi", {"use_beam_search": True}), "use_beam_search: is not supported"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            client.infer("tiny", bad)


@pytest.fixture
def ways(tiny, client, native):
    """A function for each API, from a prompt and settings to the texts."""
    messages, connect = native

    def by_grpc(prompt, settings):
        events = connect(tiny).Generate(messages.GenerateRequest(prompt=prompt, **settings))
        deltas = [event.delta for event in events if event.HasField("delta")]
        return [
            "".join(delta.text for delta in deltas if delta.choice == i)
            for i in range(settings.get("n", 1))
        ]

    def by_openai(prompt, settings):
        return [
            c.text
            for c in tiny.openai.completions.create(
                model="tiny", prompt=prompt, extra_body=settings
            ).choices
        ]

    return (
        by_grpc,
        by_openai,
        lambda prompt, settings: texts(client.infer("tiny", inputs(prompt, settings))),
    )


def test_every_setting_changes_the_answer_and_in_the_same_way_on_every_api(ways):
    by_grpc, by_openai, by_triton = ways
    seen = [by_grpc("Hi", SEEDED)]
    for change in [
        {"temperature": None, "max_tokens": None, "ignore_eos": None},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.6},
        {"repetition_penalty": 20},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {70: 9}},
        {"n": 3},
        {"stop": [seen[0][0][9:11]]},
        {"stop_token_ids": [70], "logit_bias": {70: 100}, "min_tokens": 20},
    ]:
        settings = {**SEEDED, **change}
        answer = by_grpc("Hi", settings)
        assert answer == by_openai("Hi", settings) == by_triton("Hi", settings), change
        assert answer not in seen, change
        seen.append(answer)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [("x" * 5000, {}), ("Hi", {"n": 4096}), ("Hi", {"logit_bias": {259: 1}})],
    ids=range(3),
)
def test_a_refusal_reads_the_same_on_every_api(ways, prompt, settings):
    def refusal(way, kind):
        with pytest.raises(kind) as caught:
            way(prompt, settings)
        return caught.value

    native, http, kserve = map(
        refusal, ways, [grpc.RpcError, openai.BadRequestError, InferenceServerException]
    )
    # OpenAI's clients know a prompt that is too long by this phrase.
    phrase = "This model's maximum context length is 4096 tokens: "
    assert native.details() == http.body["message"].removeprefix(phrase) == kserve.message()
    assert str(native.code()) == kserve.status() == "StatusCode.INVALID_ARGUMENT"
