"""Run the examples in the README and the docs against a server on free ports.

Usage: readme_examples.py PATH_TO_PLIMSOLL    (needs curl, grpcurl and tests/requirements.txt)
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(pattern, addresses):
    """The one code block that matches, aimed at our server."""
    pages = "".join(
        page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    [block] = [
        block
        for block in re.findall(r"```\w+\n(.*?)```", pages, re.DOTALL)
        if re.search(pattern, block)
    ]
    [(usual, ours)] = [pair for pair in addresses.items() if pair[0] in block]
    return block.replace(usual, ours)


def output_of(*command):
    return subprocess.run(
        command,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=300,
    ).stdout


def check(addresses):
    printed = output_of("bash", "-ec", example(r"^grpcurl", addresses))
    events = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert "start" in events[0] and "finish" in events[-1], events
    assert "".join(event["delta"].get("text", "") for event in events[1:-1]).startswith(" Paris"), (
        events
    )

    printed = output_of(sys.executable, "-c", example(r"import grpc", addresses))
    assert "Paris" in printed and "completion_tokens" in printed, printed

    for pattern in ["from openai", "import tritonclient"]:
        printed = output_of(sys.executable, "-c", example(pattern, addresses))
        assert "Paris" in printed, printed

    answer = json.loads(output_of("bash", "-ec", example(r"^curl (?!\S*/v2/)", addresses)))
    assert answer["choices"][0]["message"]["content"] == "Paris", answer

    answer = json.loads(output_of("bash", "-ec", example(r"^curl \S*/v2/", addresses)))
    assert answer["text_output"].startswith("The capital of France is Paris"), answer


def main():
    serve = [
        sys.argv[1],
        "serve",
        "--model",
        MODEL,
        "--grpc-addr=127.0.0.1:0",
        "--http-addr=127.0.0.1:0",
    ]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "ready; try" not in log:
                line = server.stderr.readline()
                assert line, log
                log += line
            grpc, http = re.search(r"gRPC on (\S+) and for HTTP on (\S+)", log).groups()
            check({"127.0.0.1:50051": grpc, "127.0.0.1:8000": http})
        finally:
            server.terminate()
    print("The examples work.")


if __name__ == "__main__":
    main()
