#!/usr/bin/env python3
"""Serve real models in f32, and compare their greedy answers with those of transformers.

The answers of transformers are recorded in tests/references/real_models.json. Every token must be
the same, and every log-probability within the tolerance. The server downloads each model.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
RECORDED = ROOT / "tests/references/real_models.json"
PLIMSOLL = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/plimsoll"
# Two f32 computations differ by the order of their sums, which costs far less than this.
TOLERANCE = 1e-3
POLL_SECONDS = 0.2
STOP_SECONDS = 10
# A proxy in the environment must not be asked for a server on this machine.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ComparisonError(Exception):
    """The server did not start, refused a request, or gave another answer."""


def wait_for_address(process: subprocess.Popen[bytes], log: Path) -> str:
    """Return the HTTP address once the server is ready. A download may take any time."""
    while True:
        has_ended = process.poll() is not None
        text = log.read_text(encoding="utf-8", errors="replace")
        if has_ended:
            raise ComparisonError(f"the server ended with status {process.returncode}:\n{text}")
        address = re.search(r"for HTTP on (\S+)", text)
        if address and "ready; try" in text:
            return address[1]
        time.sleep(POLL_SECONDS)


@contextmanager
def serve(plimsoll: Path, model: str, *flags: str) -> Iterator[str]:
    command = [str(plimsoll), "serve", "--model", model, *flags]
    command += ["--grpc-addr", "127.0.0.1:0", "--http-addr", "127.0.0.1:0"]
    # The caller's own settings, such as PLIMSOLL_QUANTIZE, would change the answers.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PLIMSOLL_", "LIBTORCH"))
    }
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield wait_for_address(process, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def chat(address: str, case: Json) -> Json:
    request = {
        "messages": case["messages"],
        "max_tokens": len(case["tokens"]),
        "temperature": 0,
        "logprobs": True,
    }
    url = f"http://{address}/v1/chat/completions"
    try:
        with HTTP.open(url, json.dumps(request).encode()) as response:
            answer: Json = json.load(response)
    except urllib.error.HTTPError as error:
        raise ComparisonError(f"status {error.code}: {error.read().decode()}") from None
    return answer


def compare(case: Json, answer: Json) -> float:
    """Return the largest error of a log-probability, if the answer is the recorded one."""
    prompt_tokens = answer["usage"]["prompt_tokens"]
    if prompt_tokens != len(case["prompt_ids"]):
        raise ComparisonError(f"the server's prompt has {prompt_tokens} tokens")

    entries = answer["choices"][0]["logprobs"]["content"]
    tokens = [entry["token"] for entry in entries]
    if tokens != case["tokens"]:
        raise ComparisonError(f"the server gave {tokens}, and transformers {case['tokens']}")

    errors: list[float] = [
        abs(entry["logprob"] - expected)
        for entry, expected in zip(entries, case["log_probabilities"], strict=True)
    ]
    if max(errors) > TOLERANCE:
        raise ComparisonError(
            f"the tokens are the same, but a log-probability is off by {max(errors):.5f}, "
            f"and the tolerance is {TOLERANCE}"
        )
    return max(errors)


def check_case(address: str, case: Json) -> bool:
    label = f"{case['model']}, prompt of {len(case['prompt_ids'])} tokens"
    try:
        error = compare(case, chat(address, case))
    except ComparisonError as problem:
        print(f"FAILED {label}: {problem}", flush=True)
        return False
    tokens = len(case["tokens"])
    print(f"ok     {label}: {tokens} equal tokens, largest error {error:.5f}", flush=True)
    return True


def check_model(plimsoll: Path, device: str, cases: list[Json]) -> bool:
    model = cases[0]["model"]
    try:
        flags = ["--revision", cases[0]["revision"], "--dtype", "f32", "--device", device]
        with serve(plimsoll, model, *flags) as address:
            results = [check_case(address, case) for case in cases]
    except (ComparisonError, OSError) as problem:
        print(f"FAILED {model}: {problem}", flush=True)
        return False
    return all(results)


def main() -> int:
    cases_by_model: dict[str, list[Json]] = {}
    for case in json.loads(RECORDED.read_text(encoding="utf-8"))["cases"]:
        cases_by_model.setdefault(case["model"], []).append(case)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", choices=cases_by_model, metavar="MODEL", help="any of %(choices)s"
    )
    parser.add_argument("--plimsoll", type=Path, default=PLIMSOLL, help="default: %(default)s")
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    arguments = parser.parse_args()

    results = [
        check_model(arguments.plimsoll, arguments.device, cases_by_model[model])
        for model in arguments.models
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
