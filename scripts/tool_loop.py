#!/usr/bin/env python3
"""Ask a served model a question that needs a tool, and print its thoughts, calls and answer.

Usage: tool_loop.py BASE_URL    (needs: pip install openai)
"""

import json
import sys
from typing import Any

from openai import OpenAI

MAX_TURNS = 3
THINKING_TOKENS = 64
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "get_draught",
        "description": "Returns how deep a ship lies in the water now, in metres.",
        "parameters": {
            "type": "object",
            "properties": {"ship": {"type": "string", "description": "The ship's name"}},
            "required": ["ship"],
        },
    },
}


def main(base_url: str) -> None:
    client = OpenAI(base_url=base_url, api_key="unused")
    model = client.models.list().data[0].id
    messages: list[Any] = [{"role": "user", "content": "How deep does the Petrel lie now?"}]
    for _ in range(MAX_TURNS):
        answer = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[TOOL],
            temperature=0,
            max_tokens=THINKING_TOKENS + 100,
            extra_body={"thinking_token_budget": THINKING_TOKENS},
        )
        message = answer.choices[0].message.model_dump(exclude_none=True)
        messages.append(message)
        print("thought:", message.get("reasoning_content"))
        if "tool_calls" not in message:
            print("answer:", message["content"])
            return
        for call in message["tool_calls"]:
            print("call:", call["function"]["name"], call["function"]["arguments"])
            result = json.dumps({"metres": 7.35})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    sys.exit(f"the model gave no answer in {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
