#!/usr/bin/env python3
"""Time eight streams on the CPU with a LoRA adapter each, against eight streams of the base model.

One server has both, and the two take turns. Each figure is the median of the rounds' ratios. The
adapters are random, and PEFT writes them. It must be installed.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import torch
import transformers
from compare_with_transformers import HTTP, PLIMSOLL, serve

STREAMS = 8
# Each workload's prompt and output, in tokens for each stream.
WORKLOADS = {"decode": (4, 48), "prefill": (128, 1)}
# Each kind of adapter has its rank and its modules. The first is PEFT's default.
KINDS: dict[str, tuple[int, list[str] | str]] = {
    "rank 8 on queries and values": (8, ["q_proj", "v_proj"]),
    "rank 8 on every projection": (8, "all-linear"),
    "rank 16 on every projection": (16, "all-linear"),
}


def write_adapters(model: str, rank: int, modules: list[str] | str, folder: Path) -> list[str]:
    """Returns the adapters' names, which are also those of their folders."""
    config = peft.LoraConfig(r=rank, target_modules=modules)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    names = [f"adapter-{index}" for index in range(STREAMS)]
    for name in names:
        for key, parameter in adapted.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(folder / name)
    return names


def seconds(url: str, models: list[str], prompt_tokens: int, output_tokens: int) -> float:
    def complete(model: str) -> None:
        prompt = [random.randrange(100, 10_000) for _ in range(prompt_tokens)]
        body = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True}
        HTTP.open(f"{url}/v1/completions", json.dumps(body).encode()).read()

    started = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(complete, models))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plimsoll", type=Path, default=PLIMSOLL)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for kind, (rank, modules) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            names = write_adapters(arguments.model, rank, modules, Path(folder))
            flags = [f"--lora={name}={folder}/{name}" for name in names]
            with serve(arguments.plimsoll, arguments.model, "--device=cpu", *flags) as address:
                url = f"http://{address}"
                for workload, sizes in WORKLOADS.items():
                    ratios = [
                        seconds(url, [arguments.model] * STREAMS, *sizes)
                        / seconds(url, names, *sizes)
                        for _ in range(arguments.rounds)
                    ]
                    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                    median = statistics.median(ratios)
                    print(f"{kind}, {workload}: {median:.2f} of the base's speed ({spread})")


if __name__ == "__main__":
    main()
