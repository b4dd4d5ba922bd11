"""The servers that tests share."""

import json
import os
import shutil
import sys

import grpc
import pytest
import scripted
from servers import ROOT, serving

# These packages would otherwise call their makers' servers.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


@pytest.fixture(scope="session")
def serve_tiny(tmp_path_factory):
    """Serves the tiny random model with some files replaced, on the CPU and any --device."""

    def serve(*flags, files=None, name="tiny", endless=False, **settings):
        folder = tmp_path_factory.mktemp("model")
        shutil.copytree(ROOT / "tests/models/tiny", folder, dirs_exist_ok=True)
        longer = (
            {"config.json": (folder / "config.json").read_text().replace("4096", "1000000")}
            if endless
            else {}
        )
        for file, text in {**longer, **(files or {})}.items():
            (folder / file).write_text(text)
        usual = [f"--model-name={name}", "--device=cpu", "--dtype=f32", "--threads=1"]
        return serving(folder, folder, *usual, *flags, **settings)

    return serve


@pytest.fixture(scope="session")
def tiny(serve_tiny):
    with serve_tiny() as server:
        yield server


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def agent(scripted_folder):
    """A server whose model thinks, calls `weather` and answers from its result."""
    with serving(scripted_folder, scripted_folder, *scripted.FLAGS) as server:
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
