"""The data and the rewards of configs/smollm2-dpo.yaml and smollm2-grpo.yaml: questions on shopping orders."""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path("runs/orders")
GOODS = "apples pens candles towels lemons plates socks bulbs eggs mugs nails stamps onions spoons ropes tiles"
OPENINGS = ["I ordered", "We bought", "The box holds", "The list says"]
HELD_OUT = 64


def question(draw: random.Random) -> tuple[list[dict[str, str]], str, dict[str, int]]:
    """A chat that asks for the count of one of an order's goods; that good; and the order."""
    kinds = draw.randint(5, 9) if draw.random() < 0.1 else 2  # a few orders are long
    order = dict(zip(draw.sample(GOODS.split(), kinds), draw.sample(range(2, 40), kinds), strict=True))
    asked = draw.choice(list(order))
    listed = " and ".join(f"{count} {good}" for good, count in order.items())
    text = f"{draw.choice(OPENINGS)} {listed}. How many {asked}?"
    return (
        [{"role": "system", "content": "You give one-word answers."}, {"role": "user", "content": text}],
        asked,
        order,
    )


def pair(draw: random.Random) -> dict[str, Any]:
    """The rejected answer has another good's count, so only the prompt tells the two apart."""
    prompt, asked, order = question(draw)
    other = draw.choice([good for good in order if good != asked])
    chosen, rejected = ([{"role": "assistant", "content": f"{order[good]} {asked}."}] for good in (asked, other))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def problem(draw: random.Random) -> dict[str, Any]:
    prompt, asked, order = question(draw)
    return {"prompt": prompt, "count": order[asked]}


def right_count(completions: list[list[dict[str, str]]], count: list[int], **_: Any) -> list[bool]:
    """Whether the answer's first number is the right one."""
    numbers = [re.findall(r"\d+", message["content"]) for [message] in completions]
    return [found[:1] == [str(right)] for found, right in zip(numbers, count, strict=True)]


def brief(completions: list[list[dict[str, str]]], **_: Any) -> list[bool]:
    return [1 <= len(message["content"].split()) <= 4 for [message] in completions]


def write(name: str, make: Callable[[random.Random], dict[str, Any]]) -> None:
    draw = random.Random(0)
    by_prompt = {json.dumps(record["prompt"]): record for record in (make(draw) for _ in range(600))}
    lines = [json.dumps(record) + "\n" for record in by_prompt.values()]  # no prompt is in both files
    FOLDER.mkdir(parents=True, exist_ok=True)
    for file, part in (f"{name}-held-out.jsonl", lines[:HELD_OUT]), (f"{name}.jsonl", lines[HELD_OUT:]):
        (FOLDER / file).write_text("".join(part))
        print(f"{FOLDER / file}: {len(part)} {name}")


if __name__ == "__main__":
    write("pairs", pair)
    write("prompts", problem)
