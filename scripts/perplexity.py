#!/usr/bin/env python3
"""Print a served model's perplexity on a text, measured as llama.cpp's llama-perplexity does it.

The text is cut into chunks of 512 tokens, and the second half of each is scored.

Usage: perplexity.py BASE_URL TOKENIZER_JSON TEXT_FILE CHUNKS    (needs: pip install 'tokenizers<1')
"""

import json
import math
import sys
import urllib.request
from pathlib import Path

from tokenizers import Tokenizer

CHUNK = 512


def scores(base_url: str, ids: list[int]) -> list[float]:
    body = json.dumps({"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}).encode()
    with urllib.request.urlopen(f"{base_url}/completions", body) as response:
        logprobs: list[float] = json.load(response)["choices"][0]["logprobs"]["token_logprobs"]
    return logprobs[CHUNK // 2 + 1 :]


def main(base_url: str, tokenizer: str, text: str, chunks: str) -> None:
    ids = Tokenizer.from_file(tokenizer).encode(Path(text).read_text(encoding="utf-8")).ids
    starts = range(0, min(int(chunks), len(ids) // CHUNK) * CHUNK, CHUNK)
    scored = [score for start in starts for score in scores(base_url, ids[start : start + CHUNK])]
    if not scored:
        sys.exit(f"{text} has fewer than {CHUNK} tokens")
    print(f"perplexity {math.exp(-sum(scored) / len(scored)):.4f} over {len(scored)} tokens")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
