"""Embeddings and reranking, against what sentence-transformers gives."""

import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import litellm
import openai
import pytest
from servers import ROOT, Server, get, serving

REFERENCE = json.loads((ROOT / "tests/references/pooling.json").read_text())
TEXTS = REFERENCE["texts"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    def start(model, *flags, **settings):
        revision = REFERENCE[model]["revision"]
        source = [model, "--revision", revision] if revision else [ROOT / "tests/models" / model]
        usual = [f"--model-name={model}", "--device=cpu", "--dtype=f32", "--threads=1"]
        return serving(tmp_path_factory.mktemp("retrieval"), *source, *usual, *flags, **settings)

    return start


@pytest.fixture(scope="module")
def embedder(serve):
    with serve("bert") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(serve):
    with serve("bert_reranker") as server:
        yield server


def ask(server, path, **body):
    status, _, answer = server.post(path, body)
    assert status == 200, answer
    return answer


def embed(server, texts, **fields):
    return [item["embedding"] for item in ask(server, EMBEDDINGS, input=texts, **fields)["data"]]


def close_to(vectors):
    return [pytest.approx(vector, abs=1e-4) for vector in vectors]


@pytest.mark.parametrize("model", ["bert", "xlm_roberta", "qwen3_embedder", MINILM])
def test_embeddings_are_those_of_sentence_transformers(serve, model):
    expected = REFERENCE[model]
    with serve(model) as server:
        answer = server.openai.embeddings.create(
            model=model, input=TEXTS, extra_body={"truncate_prompt_tokens": -1}
        )
        assert [item.embedding for item in answer.data] == close_to(expected["embeddings"])
        assert answer.usage.prompt_tokens == sum(map(len, expected["token_ids"]))
        assert embed(server, expected["token_ids"]) == close_to(expected["embeddings"])
        if model != MINILM:
            assert embed(server, TEXTS[1], prompt_name="query") == close_to([expected["as_query"]])


@pytest.mark.parametrize("model", ["bert_reranker", "xlm_roberta_reranker", MS_MARCO])
def test_scores_are_those_of_sentence_transformers(serve, model):
    with serve(model) as server:
        for query, scores in zip(REFERENCE["queries"], REFERENCE[model]["scores"], strict=True):
            results = ask(server, RERANK, query=query, documents=TEXTS, truncate=True)["results"]
            best_first = sorted(enumerate(scores), key=lambda pair: -pair[1])
            assert results == [
                {
                    "index": index,
                    "relevance_score": pytest.approx(score, abs=1e-4),
                    "document": {"text": TEXTS[index]},
                }
                for index, score in best_first
            ]


def test_each_spelling_of_an_input_gives_the_same_embedding(embedder):
    ids = REFERENCE["bert"]["token_ids"][1]
    expected = embed(embedder, TEXTS[1])
    for spelling in ([TEXTS[1]], ids, [ids]):
        assert embed(embedder, spelling) == expected
    answer = litellm.embedding(
        "openai/bert", [TEXTS[1]], api_base=f"http://{embedder.http_addr}/v1", api_key="unused"
    )
    assert [item["embedding"] for item in answer.data] == close_to(expected)


def test_fewer_dimensions_are_the_first_ones_normalized_again(embedder):
    first = REFERENCE["bert"]["embeddings"][1][:8]
    expected = [number / math.hypot(*first) for number in first]
    assert embed(embedder, TEXTS[1], dimensions=8) == close_to([expected])


def test_an_input_that_is_too_long_is_refused_unless_truncation_is_asked_for(embedder, reranker):
    with pytest.raises(openai.BadRequestError) as refusal:
        embedder.openai.embeddings.create(model="bert", input=["a " * 298, "a " * 299])
    assert refusal.value.code == "context_length_exceeded"
    assert "input[1] has 301 tokens, but the model takes 300" in refusal.value.message
    assert (
        "has at least" in embedder.post(EMBEDDINGS, {"input": "a " * 10**6})[2]["error"]["message"]
    )

    assert embed(embedder, "a " * 10**6, truncate=True) == embed(embedder, "a " * 298)
    assert embed(embedder, "a b c d", truncate_prompt_tokens=4) == embed(embedder, "a b")
    assert embed(embedder, " " * 50_000 + "a b") == embed(embedder, "a b")

    _, _, answer = reranker.post(RERANK, {"query": "a " * 200, "documents": ["b", "b " * 98]})
    assert "documents[1] with the query has 301 tokens" in answer["error"]["message"]


def test_reranking_takes_the_forms_of_cohere_and_jina(reranker):
    documents = TEXTS[:4]
    full = ask(reranker, RERANK, query="ship", documents=documents)["results"]
    as_objects = [{"text": text} for text in documents]
    assert ask(reranker, "/rerank", query="ship", documents=as_objects)["results"] == full
    for provider in ("cohere", "hosted_vllm", "jina_ai"):
        answer = litellm.rerank(
            f"{provider}/bert_reranker",
            "ship",
            documents,
            top_n=2,
            api_base=f"http://{reranker.http_addr}",
            api_key="unused",
        )
        assert [own["index"] for own in answer.results] == [own["index"] for own in full[:2]]
    brief = ask(reranker, RERANK, query="ship", documents=documents, return_documents=False)
    assert set(brief["results"][0]) == {"index", "relevance_score"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input: is missing"),
        ({"input": []}, "input: is empty"),
        ({"input": [[]]}, "input[0]: has no tokens"),
        ({"input": [[5, 87]]}, "input[0][1]: is 87, but must be at least 0 and below 87"),
        ({"input": ["a", 5]}, "input[1]: is 5, but must be a string or a list of token ids"),
        ({"input": ["a"] * 2049}, "input: has 2049 items, but the limit is 2048"),
        ({"input": "a", "dimensions": 33}, "dimensions: is 33, but must be from 1 to the model's"),
        ({"input": "a", "dimensions": -1}, "dimensions: is -1"),
        ({"input": "a", "encoding_format": "int8"}, 'encoding_format: is "int8"'),
        ({"input": "a", "prompt_name": "ask"}, 'prompt_name: is "ask", but the model\'s prompts'),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens: is 0"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens: leaves 2 tokens"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(embedder, body, message):
    status, _, answer = embedder.post(EMBEDDINGS, body)
    assert status == 400
    assert answer["error"]["message"].startswith(message)


def test_a_model_says_what_it_is_for(embedder, reranker, tiny):
    bodies = {
        EMBEDDINGS: {"input": "a"},
        RERANK: {"query": "a", "documents": ["b"]},
        "/v1/completions": {"prompt": "a"},
    }
    for server, own_path, advice in [
        (embedder, EMBEDDINGS, "use /v1/embeddings"),
        (reranker, RERANK, "use /v1/rerank"),
        (tiny, "/v1/completions", "only generates text"),
    ]:
        for path in bodies.keys() - {own_path}:
            status, _, answer = server.post(path, bodies[path])
            assert status == 400
            assert advice in answer["error"]["message"]
    assert embedder.openai.models.retrieve("bert").capabilities == ["embeddings"]
    assert reranker.status()["models"][0]["capabilities"] == ["rerank"]


def test_grpc_gives_what_http_does(embedder, reranker, native):
    messages, stub = native
    ids = REFERENCE["bert"]["token_ids"][2]
    inputs = [messages.EmbedInput(text=TEXTS[1]), messages.EmbedInput(token_ids=ids)]
    answer = stub(embedder).Embed(messages.EmbedRequest(inputs=inputs))
    assert [list(own.values) for own in answer.embeddings] == close_to(embed(embedder, TEXTS[1:3]))

    settings = messages.PoolingSettings(truncate_prompt_tokens=-1)
    request = messages.RerankRequest(query="ship", documents=TEXTS, top_n=3, settings=settings)
    over_http = ask(reranker, RERANK, query="ship", documents=TEXTS, top_n=3, truncate=True)
    answer = stub(reranker).Rerank(request)
    assert [own.index for own in answer.results] == [own["index"] for own in over_http["results"]]
    assert answer.prompt_tokens == over_http["usage"]["total_tokens"]

    request.ClearField("settings")
    with pytest.raises(grpc.RpcError, match=r"documents\[5\] with the query has") as refusal:
        stub(reranker).Rerank(request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_request_takes_one_place_in_the_queue_however_many_inputs_it_has(serve):
    with serve("bert", "--max-queue=3", "--max-num-seqs=8") as server:
        texts = [str(number) for number in range(600)]
        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(lambda _: embed(server, texts), range(3)))
        assert answers[0] == answers[1] == answers[2]
        assert answers[0][599] == embed(server, "599")[0]
        metrics = get(f"http://{server.http_addr}/metrics")[1]
        assert 'plimsoll_requests_total{outcome="stop"} 4' in metrics


def test_no_input_is_lost_with_its_worker(serve):
    with serve("bert") as server, ThreadPoolExecutor() as threads:
        texts = [f"{number} " * 70 for number in range(2048)]
        worker = server.status()["workers"][0]["pid"]
        answer = threads.submit(embed, server, texts)
        server.until(lambda status: status["requests_running"] > 0)
        os.kill(worker, signal.SIGKILL)
        assert answer.result()[::64] == embed(server, texts[::64])
        metrics = get(f"http://{server.http_addr}/metrics")[1]
        assert 'plimsoll_resumes_total{cause="worker_lost"} 0' not in metrics
        assert 'plimsoll_resumes_total{cause="worker_lost"}' in metrics


def test_a_client_that_leaves_stops_its_inputs(embedder, native):
    messages, stub = native
    before = embedder.status()["workers"][0]["requests_accepted"]
    request = messages.EmbedRequest(inputs=[messages.EmbedInput(token_ids=[5] * 300)] * 2048)
    call = stub(embedder).Embed.future(request)
    embedder.until(lambda status: status["requests_running"] > 0)
    call.cancel()
    embedder.assert_clean()
    assert embedder.status()["workers"][0]["requests_accepted"] - before < 2048


def test_the_routes_need_a_key(serve, tmp_path):
    key = "0123456789abcdef0123"
    (tmp_path / "keys.toml").write_text(f'[a]\nkeys = ["{key}"]\n')
    with serve("bert", f"--api-keys={tmp_path}/keys.toml", key=key) as server:
        assert len(embed(server, "a")) == 1
        stranger = Server(server.grpc_addr, server.http_addr)
        for path in (EMBEDDINGS, RERANK, "/rerank", "/v2/rerank"):
            status, _, answer = stranger.post(path, {})
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
