"""Tokens a second of `Trainer.generate` and of Transformers' batched `generate`, on CPUs. Needs PyTorch.

    python benchmarks/generation.py [--one-core] [--compile]

Both continue the same 32 prompts with SmolLM2-135M, in one process and in turns. A time is a whole call after a
warm-up: the prefill and the decoding, and for us also the switch of the weights. Transformers first tries each of its
settings on a short call, and then races with the fastest. The target is at least its speed.

On a busy machine use --one-core, which counts processor time: PyTorch's threads suffer far more than XLA's from waiting
for a core.
"""

import argparse
import functools
import inspect
import itertools
import json
import os
import tempfile
import textwrap
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from hotspa_jax import Trainer
from hotspa_jax.config import Config

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRIAL_TOKENS = 4
Generate = Callable[[int, float], list[list[int]]]  # from max_tokens and the temperature to each prompt's completion


def prompts_of(tokenizer: Any, count: int) -> list[list[int]]:
    """Stretches of English and Python, of 32 tokens each, so that Transformers has no padding to pay for."""
    ids = tokenizer(inspect.getsource(textwrap), verbose=False)["input_ids"]
    return [ids[start : start + 32] for start in np.linspace(0, len(ids) - 32, count, dtype=int)]


def ours(folder: str, prompts: list[list[int]]) -> Generate:
    settings = {
        "output_dir": folder,
        "steps": 1,
        "precision": "fp32",
        "cpu_devices": 1,
        "model": {"from_pretrained": MODEL},
        "data": {"batch_documents": 1},
        "buckets": [{"max_len": 128}],
    }
    trainer = Trainer(Config.parse(settings, "benchmark"), documents=prompts)
    return functools.partial(trainer.generate, prompts)


def theirs(prompts: list[list[int]], dtype: str, attention: str, cache: str) -> Generate:
    """The cache "compiled" is the static one, with the decoding steps under `torch.compile`, as on a GPU."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype), attn_implementation=attention)
    stop = model.config.eos_token_id
    ids = torch.tensor(prompts)
    settings = {"attention_mask": torch.ones_like(ids), "pad_token_id": stop}
    settings["cache_implementation"] = "static" if cache == "compiled" else cache
    if cache == "compiled":
        settings["compile_config"] = CompileConfig(mode="default", dynamic=False)
        settings["compile_config"]._compile_all_devices = True  # by default it compiles only for accelerators

    def generate(max_tokens: int, temperature: float) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        with torch.inference_mode():
            rows = model.generate(ids, max_new_tokens=max_tokens, **settings, **sampling)[:, ids.shape[1] :].tolist()
        return [row[: row.index(stop) + 1] if stop in row else row for row in rows]

    return generate


def timed(generate: Generate, max_tokens: int, temperature: float) -> tuple[float, list[list[int]]]:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    completions = generate(max_tokens, temperature)
    return clock() - start, completions


def fastest_settings(prompts: list[list[int]]) -> tuple[str, ...]:
    """On the prompts' starts, so that decoding takes most of the time, as in the race."""
    seconds = {}
    for settings in itertools.product(["float32", "bfloat16"], ["sdpa", "eager"], ["dynamic", "static"]):
        generate = theirs([prompt[:2] for prompt in prompts], *settings)
        generate(1, 0)
        seconds[settings] = timed(generate, TRIAL_TOKENS, 0)[0]
        print(f"{', '.join(settings)}: {seconds[settings]:.2f} s for {TRIAL_TOKENS} tokens a prompt", flush=True)
    return min(seconds, key=seconds.__getitem__)


def race(contenders: dict[str, Generate], max_tokens: int, temperature: float, repeats: int) -> dict[str, Any]:
    """Each contender's tokens a second in each turn."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    completions = {}
    for _, name in itertools.product(range(repeats), contenders):
        seconds, completions[name] = timed(contenders[name], max_tokens, temperature)
        rates[name].append(round(sum(map(len, completions[name])) / seconds, 1))
    medians = {name: np.median(own) for name, own in rates.items()}
    result = {"temperature": temperature, "tokens_a_second": rates}
    result["ratio"] = round(float(medians.pop("hotspa") / max(medians.values())), 2)
    if not temperature:
        pairs = zip(completions["hotspa"], completions["transformers"], strict=True)
        result["equal_completions"] = sum(own == other for own, other in pairs)
    print(result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also race torch.compile, which takes minutes to start")
    parser.add_argument("--one-core", action="store_true", help="pin both to one core, and count processor time")
    arguments = parser.parse_args()
    if arguments.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)

    prompts = prompts_of(AutoTokenizer.from_pretrained(MODEL), arguments.prompts)
    dtype, attention, cache = fastest_settings(prompts)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {"hotspa": ours(folder, prompts), "transformers": theirs(prompts, dtype, attention, cache)}
        if arguments.compile:
            contenders["transformers, compiled"] = theirs(prompts, dtype, attention, "compiled")
        first = {name: round(timed(own, arguments.max_tokens, 0)[0], 1) for name, own in contenders.items()}
        results = [race(contenders, arguments.max_tokens, temperature, arguments.repeats) for temperature in (0, 1)]
    print(json.dumps({"transformers": [dtype, attention, cache], "seconds_of_first_call": first, "races": results}))
    if min(result["ratio"] for result in results) < 1:
        raise SystemExit("slower than Transformers")


if __name__ == "__main__":
    main()
