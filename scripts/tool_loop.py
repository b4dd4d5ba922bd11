#!/usr/bin/env python3
"""Ask a served model a question that needs a tool, and print its thoughts, calls and answer.

A loop ends well if the model thinks, calls the tool, and then answers with the result in plain
words. The script fails if any loop does not. It needs: pip install openai
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from openai import OpenAI

MAX_TURNS = 3
THINKING_TOKENS = 64


def tool(name: str, description: str, argument: str, meaning: str) -> Any:
    properties = {argument: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


DRAUGHT = tool(
    "get_draught",
    "Returns how deep a ship lies in the water now, in metres.",
    "ship",
    "The ship's name",
)
WEATHER = tool("get_weather", "Returns the current weather in a city.", "city", "The city's name")
PRICE = tool("get_price", "Returns the latest price of a stock.", "ticker", "The stock's symbol")
ORDER = tool("track_order", "Returns the status of an order.", "order_id", "The order's id")
FLIGHT = tool("get_flight", "Returns a flight's gate and time.", "number", "The flight's number")
STOCK = tool("count_stock", "Returns how many of an item are in store.", "item", "The item's name")
OWNER = tool("find_owner", "Returns who owns a service.", "service", "The service's name")


@dataclass
class Case:
    tool: Any
    question: str
    result: str
    # A part of the result that the model cannot know without it.
    fact: str


CASES = [
    Case(DRAUGHT, "How deep does the Petrel lie now?", '{"metres": 7.35}', "7.35"),
    Case(DRAUGHT, "What is the draught of the ship Aurora?", '{"metres": 11.2}', "11.2"),
    Case(WEATHER, "What's the weather in Oslo?", '{"celsius": 13, "sky": "overcast"}', "13"),
    Case(WEATHER, "Do I need an umbrella in Lisbon today?", "Heavy rain, 17 degrees", "heavy rain"),
    Case(PRICE, "How much is NVDA trading at?", '{"usd": 182.41}', "182.41"),
    Case(ORDER, "Where is my order A-1041?", '{"status": "shipped", "location": "Leeds"}', "Leeds"),
    Case(FLIGHT, "Which gate does BA117 leave from?", '{"gate": "C52", "time": "08:25"}', "C52"),
    Case(FLIGHT, "When does LH400 take off?", '{"gate": "Z19", "time": "10:55"}', "10:55"),
    Case(STOCK, "How many shackles do we have?", "348", "348"),
    Case(STOCK, "Are there enough life jackets for 40 people?", '{"count": 26}', "26"),
    Case(OWNER, "Who owns the billing service?", '{"team": "Kestrel"}', "Kestrel"),
    Case(OWNER, "Search is down. Whom should I call?", "Mina Okafor, extension 4410", "Okafor"),
]


def run(client: OpenAI, model: str, case: Case, seed: int | None) -> tuple[bool, list[str]]:
    """Returns whether the loop ended well, and its transcript."""
    sampling: Any = {"temperature": 0} if seed is None else {"seed": seed}
    messages: list[Any] = [{"role": "user", "content": case.question}]
    lines = [f"question: {case.question}"]
    has_thought = False
    for _ in range(MAX_TURNS):
        answer = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[case.tool],
            max_tokens=THINKING_TOKENS + 100,
            extra_body={"thinking_token_budget": THINKING_TOKENS},
            **sampling,
        )
        message = answer.choices[0].message.model_dump(exclude_none=True)
        messages.append(message)
        has_thought |= "reasoning_content" in message
        lines.append(f"thought: {message.get('reasoning_content')}")
        if "tool_calls" not in message:
            text = message.get("content", "")
            lines.append(f"answer: {text}")
            has_fact = case.fact.lower() in text.lower()
            has_markup = "<" in text or "{" in text or text.startswith(("user\n", "assistant\n"))
            return has_thought and has_fact and not has_markup, lines
        for call in message["tool_calls"]:
            lines.append(f"call: {call['function']['name']} {call['function']['arguments']}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": case.result})
    return False, [*lines, f"the model gave no answer in {MAX_TURNS} turns"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="such as http://127.0.0.1:8000/v1")
    parser.add_argument("--all", action="store_true", help=f"ask all {len(CASES)} questions")
    parser.add_argument("--seed", type=int, help="sample with the model's defaults, not greedily")
    options = parser.parse_args()

    client = OpenAI(base_url=options.base_url, api_key="unused")
    model = client.models.list().data[0].id
    cases = CASES if options.all else CASES[:1]
    num_good = 0
    with ThreadPoolExecutor(len(cases)) as pool:
        for is_good, lines in pool.map(lambda case: run(client, model, case, options.seed), cases):
            print(*lines, "ended well" if is_good else "ended badly", sep="\n", end="\n\n")
            num_good += is_good
    print(f"{num_good} of {len(cases)} ended well")
    sys.exit(0 if num_good == len(cases) else 1)


if __name__ == "__main__":
    main()
