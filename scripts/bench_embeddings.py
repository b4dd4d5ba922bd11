#!/usr/bin/env python3
"""Time Plimsoll and sentence-transformers on the same 1,000 texts, in f32 on the same cores.

The two take turns, and each figure is the median of the rounds. Plimsoll's time is that of one
request over HTTP, with its tokenizing and its JSON. sentence-transformers runs in this process, at
several batch sizes, and the ratio is to the best of them. It must be installed.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
from compare_with_transformers import HTTP, PLIMSOLL, serve
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH_SIZES = (8, 32, 128)
QUERY = "How much cargo may a ship carry in winter?"
WORDS = (
    "the a of in and to with ship cargo harbour winter storm captain load line water deep salt "
    "fresh insurance owners sailed carried overloaded seaworthy parliament displacement, deck."
)


def mixed_texts(count: int) -> list[str]:
    """Lengths run from 4 to 200 words, with as many from 4 to 8 as from 100 to 200."""
    rng = random.Random(1)
    lengths = [round(math.exp(rng.uniform(math.log(4), math.log(200)))) for _ in range(count)]
    return [" ".join(rng.choices(WORDS.split(), k=length)) for length in lengths]


def post(address: str, path: str, body: dict[str, Any]) -> Any:
    request = json.dumps({**body, "truncate": True}).encode()
    with HTTP.open(f"http://{address}{path}", request) as response:
        return json.load(response)


def embed(address: str, texts: list[str]) -> list[list[float]]:
    answer = post(address, "/v1/embeddings", {"input": texts})
    return [item["embedding"] for item in answer["data"]]


def rerank(address: str, texts: list[str]) -> list[float]:
    results = post(address, "/v1/rerank", {"query": QUERY, "documents": texts})["results"]
    return [own["relevance_score"] for own in sorted(results, key=lambda own: own["index"])]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(model: str, ours: Callable[[], Any], theirs: Callable[..., Any], rounds: int) -> None:
    # This round is also the warm-up.
    error = numpy.abs(numpy.array(ours()) - theirs()).max()
    our_times = []
    their_times: dict[int, list[float]] = {size: [] for size in BATCH_SIZES}
    for _ in range(rounds):
        our_times.append(seconds(ours))
        for size, times in their_times.items():
            times.append(seconds(partial(theirs, batch_size=size)))

    our_median = statistics.median(our_times)
    their_medians = {size: statistics.median(times) for size, times in their_times.items()}
    print(f"{model}: the results differ by at most {error:.1e}")
    print(f"  Plimsoll: {our_median:.2f} s")
    for size, median in their_medians.items():
        print(f"  sentence-transformers, batches of {size}: {median:.2f} s")
    print(f"  Plimsoll is {min(their_medians.values()) / our_median:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plimsoll", type=Path, default=PLIMSOLL, help="the program to run")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    texts = mixed_texts(1000)

    with serve(arguments.plimsoll, EMBEDDER, "--dtype=f32", "--device=cpu") as address:
        encode = partial(SentenceTransformer(EMBEDDER, device="cpu").encode, texts)
        compare(EMBEDDER, partial(embed, address, texts), encode, arguments.rounds)
    with serve(arguments.plimsoll, RERANKER, "--dtype=f32", "--device=cpu") as address:
        pairs = [(QUERY, text) for text in texts]
        predict = partial(CrossEncoder(RERANKER, device="cpu").predict, pairs)
        compare(RERANKER, partial(rerank, address, texts), predict, arguments.rounds)


if __name__ == "__main__":
    main()
