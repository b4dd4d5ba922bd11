"""Real processes on free ports."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai

ROOT = Path(__file__).parent.parent
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/plimsoll"
PATIENCE = 240


def eventually(check, *processes):
    """Polls until `check` holds. It fails at once if one of these `running` processes ends."""
    deadline = time.monotonic() + PATIENCE
    while not check():
        for process in processes:
            assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def get(url, headers=None):
    """The status and the text. The status is 0 if nothing answers."""
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers=headers or {}), timeout=PATIENCE
        ) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


@contextlib.contextmanager
def running(command, log, **settings):
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **settings) as process,
    ):
        process.log = log
        try:
            yield process
        finally:
            process.kill()


@dataclass
class Server:
    grpc_addr: str
    http_addr: str
    key: str = "unused"
    pid: int = 0

    @property
    def openai(self):
        return openai.OpenAI(
            base_url=f"http://{self.http_addr}/v1", api_key=self.key, max_retries=0
        )

    def post(self, path, body):
        """The status, the headers and the JSON of the answer."""
        url = f"http://{self.http_addr}{path}"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": self.key})
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as response:
                return response.status, response.headers, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, error.headers, json.load(error)

    def status(self):
        return json.loads(get(f"http://{self.http_addr}/status", {"x-api-key": self.key})[1])

    def until(self, holds):
        eventually(lambda: holds(self.status()))

    def assert_clean(self):
        self.until(
            lambda s: (
                s["requests_running"]
                + s["requests_waiting"]
                + s["workers"][0]["kv_cache_used_tokens"]
                == 0
            )
        )


@contextlib.contextmanager
def serving(folder, model, *flags, key="unused", binary=BINARY):
    log = folder / "server.log"
    command = [
        binary,
        "serve",
        "--model",
        model,
        "--grpc-addr=127.0.0.1:0",
        "--http-addr=127.0.0.1:0",
        *flags,
    ]
    settings = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PLIMSOLL_", "LIBTORCH"))
    }
    with running(command, log, env=settings, cwd=folder) as process:
        eventually(lambda: "ready; try" in log.read_text(), process)
        server = Server(
            *re.search(r"gRPC on (\S+) and for HTTP on (\S+)", log.read_text()).groups(),
            key,
            process.pid,
        )
        server.until(lambda status: all(worker["ready"] for worker in status["workers"]))
        yield server
        server.assert_clean()
