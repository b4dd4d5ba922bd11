"""Real servers on free ports, for the clients that people already have."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import grpc
import openai
import pytest

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/plimsoll"
PATIENCE = 240


@dataclass
class Server:
    grpc_addr: str
    http_addr: str

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"http://{self.http_addr}/v1", api_key="unused", max_retries=0)

    def until(self, holds):
        deadline = time.monotonic() + PATIENCE
        while not holds(status := json.load(urllib.request.urlopen(f"http://{self.http_addr}/status"))):
            assert time.monotonic() < deadline, status
            time.sleep(0.01)

    def assert_clean(self):
        self.until(
            lambda s: s["requests_running"] + s["requests_waiting"] + s["workers"][0]["kv_cache_used_tokens"] == 0
        )


@contextlib.contextmanager
def serving(folder, model, *flags):
    log = folder / "server.log"
    command = [BINARY, "serve", "--model", model, "--grpc-addr=127.0.0.1:0", "--http-addr=127.0.0.1:0", *flags]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PLIMSOLL_")}
    with log.open("w") as output, subprocess.Popen(command, stderr=output, env=settings) as process:
        try:
            while "ready; try" not in (text := log.read_text()):
                assert process.poll() is None, text
                time.sleep(0.02)
            server = Server(*re.search(r"gRPC on (\S+) and for HTTP on (\S+)", text).groups())
            yield server
            server.assert_clean()
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def serve_tiny(tmp_path_factory):
    """Serves the random model with one token for each byte, with some files replaced."""

    def serve(*flags, files=None):
        folder = tmp_path_factory.mktemp("model")
        shutil.copytree(ROOT / "tests/models/tiny", folder, dirs_exist_ok=True)
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        return serving(folder, folder, "--model-name=tiny", "--device=cpu", "--dtype=f32", "--threads=1", *flags)

    return serve


@pytest.fixture(scope="session")
def tiny(serve_tiny):
    with serve_tiny() as server:
        yield server


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    reference = json.loads((ROOT / "tests/references/smollm2.json").read_text())
    flags = ["--revision", reference["revision"], "--device=cpu"]
    with serving(tmp_path_factory.mktemp("smollm2"), reference["model"], *flags) as server:
        yield server


@pytest.fixture(scope="session")
def native():
    """The messages of Plimsoll's own service, and a function that gives its stub for a server."""
    sys.path.append(str(ROOT / "proto"))
    messages, services = grpc.protos_and_services("plimsoll/v1/inference.proto")
    return messages, lambda server: services.InferenceStub(grpc.insecure_channel(server.grpc_addr))
