"""Run the README's grpcurl and Python examples against a server on free ports.

Usage: readme_examples.py PATH_TO_PLIMSOLL    (needs grpcurl, grpcio and grpcio-tools)
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(pattern, address):
    """The README's one code block that matches, aimed at our server."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    [block] = [block for block in blocks if re.search(pattern, block)]
    assert "127.0.0.1:50051" in block
    return block.replace("127.0.0.1:50051", address)


def output_of(*command):
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


def check(address):
    printed = output_of("bash", "-ec", example(r"^grpcurl", address))
    events = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert "start" in events[0] and "finish" in events[-1], events
    assert "".join(event["delta"].get("text", "") for event in events[1:-1]).startswith(" Paris"), events

    printed = output_of(sys.executable, "-c", example(r"import grpc", address))
    assert "Paris" in printed and "completion_tokens" in printed, printed


def main():
    serve = [sys.argv[1], "serve", "--model", MODEL, "--grpc-addr=127.0.0.1:0", "--http-addr=127.0.0.1:0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"ready; .*--grpc-addr ([\d.:]+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            check(ready[1])
        finally:
            server.terminate()
    print("The README's grpcurl and Python examples work.")


if __name__ == "__main__":
    main()
