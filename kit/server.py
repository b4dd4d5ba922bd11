"""A real `plimsoll serve`, and its HTTP API."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kit.recorder import CheckFailed, Recorder
from kit.settings import PLIMSOLL, Settings

Json = dict[str, Any]

POLL_SECONDS = 0.05
# A proxy in the environment must not be asked for a server on this machine.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(holds: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


class Server:
    def __init__(self, log: "ServerLog") -> None:
        self.log = log
        self._address = log.wait_for_address()
        # A check that may restart the worker on purpose sets this.
        self.may_restart = False

    def worker(self) -> Json:
        """The `WorkerStatus` of the server's one worker."""
        with self._open("/status", None) as response:
            worker: Json = json.load(response)["workers"][0]
        return worker

    def memory(self) -> dict[str, int]:
        memory: dict[str, int] | None = self.worker()["memory"]
        if memory is None:
            raise CheckFailed(f"The worker is gone: {self.worker()['problem']}")
        return memory

    def complete(self, prompt: list[int] | list[list[int]], max_tokens: int, **fields: Any) -> Json:
        """Asks for exactly `max_tokens` per prompt, greedily unless `fields` say otherwise."""
        answer = self._post(
            "/v1/completions", exact_request(max_tokens) | {"prompt": prompt} | fields
        )
        check_length(answer, max_tokens)
        return answer

    def chat(self, content: list[Json], max_tokens: int, **fields: Any) -> Json:
        messages = [{"role": "user", "content": content}]
        answer = self._post(
            "/v1/chat/completions", exact_request(max_tokens) | {"messages": messages} | fields
        )
        check_length(answer, max_tokens)
        return answer

    def stream(self, prompts: list[list[int]], max_tokens: int) -> list[tuple[float, Json]]:
        """Each event, with the seconds from the request to its arrival.

        No event is parsed until the stream has ended.
        """
        request = exact_request(max_tokens) | {"prompt": prompts, "stream": True}
        started = time.perf_counter()
        with self._open("/v1/completions", request) as response:
            lines = [(time.perf_counter() - started, line) for line in response]

        events = []
        for seconds, line in lines:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise CheckFailed(f"A stream failed: {event['error']['message']}")
            events.append((seconds, event))
        return events

    def _post(self, path: str, request: Json) -> Json:
        with self._open(path, request) as response:
            answer: Json = json.load(response)
        return answer

    def _open(self, path: str, request: Json | None) -> Any:
        body = None if request is None else json.dumps(request).encode()
        try:
            return HTTP.open(f"http://{self._address}{path}", body)
        except urllib.error.HTTPError as error:
            raise CheckFailed(f"{path} answered {error.code}: {error.read().decode()}") from None


def exact_request(max_tokens: int) -> Json:
    return {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}


def check_length(answer: Json, max_tokens: int) -> None:
    expected = max_tokens * len(answer["choices"])
    generated = answer["usage"]["completion_tokens"]
    if generated != expected:
        raise CheckFailed(f"The server generated {generated} of {expected} tokens.")


@contextlib.contextmanager
def serve(
    settings: Settings, recorder: Recorder, label: str, model: Path, *flags: str
) -> Iterator[Server]:
    """Serves on the GPU. A kernel fallback or a worker restart is a failure under `label`.

    The server hides both from its clients, so the answers alone would show neither.
    """
    with start(model, "--device", settings.device, *flags, *settings.serve_flags) as server:
        first = server.worker()
        if first["backend"] != "cuda":
            recorder.judge(
                f"{label}: backend",
                False,
                f"It is `{first['backend']}`, so not all of our kernels ran.",
            )
        yield server
        if server.worker()["pid"] != first["pid"] and not server.may_restart:
            recorder.judge(
                f"{label}: worker",
                False,
                "The worker died and was started again. log.txt says why.",
            )


@contextlib.contextmanager
def start(model: Path, *flags: str) -> Iterator[Server]:
    """Starts a server on free ports and waits until it is ready."""
    command = [str(PLIMSOLL), "serve", "--model", str(model), *flags]
    command += ["--grpc-addr", "127.0.0.1:0", "--http-addr", "127.0.0.1:0"]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    log = ServerLog(process)
    try:
        yield Server(log)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class ServerLog:
    """Copies a server's log to the kit's line by line, so that the log outlives a killed part."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self._lines: list[str] = []
        print(f"[{process.pid}] {process.args!r}", file=sys.stderr, flush=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait_for_address(self) -> str:
        """Returns the HTTP address once the server is ready."""
        while not any("ready; try" in line for line in self._lines):
            if self._process.poll() is not None:
                self._reader.join(5)
                last_line = self._lines[-1] if self._lines else ""
                raise CheckFailed(
                    f"The server did not start, and ended with {self._process.returncode}: "
                    f"{last_line}"
                )
            time.sleep(POLL_SECONDS)
        return self.find_all(r"for HTTP on (\S+)")[0]

    def find_all(self, pattern: str) -> list[str]:
        """What the pattern's one group has matched so far."""
        return re.findall(pattern, "".join(self._lines))

    def _read(self) -> None:
        assert self._process.stderr is not None
        for line in self._process.stderr:
            self._lines.append(line)
            sys.stderr.write(f"[{self._process.pid}] {line}")
            sys.stderr.flush()
