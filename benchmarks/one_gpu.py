"""Trains a 1B Llama on long-tailed lengths on one GPU, beside Transformers under torch.compile with packed attention.

    python benchmarks/one_gpu.py [--lengths FILE] [--attention mosaic] [--toy]

Each contender has a process of its own, since each wants the whole GPU. Both take the same documents.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lengths
import numpy as np

from hotspa_jax.config import Config, OptimizerConfig
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.planner.costs import useful_flops
from hotspa_jax.planner.machines import known_gpu

LLAMA_1B = {
    "num_hidden_layers": 20,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 16384,
}
TOY = dict(zip(LLAMA_1B, (2, 32, 64, 2, 1, 256, 128), strict=True))
OPTIMIZER = OptimizerConfig(schedule="constant")
WARM_UP, TIMED = 2, 6
LIMIT_SECONDS = 170  # for each contender, so that with the attention benchmark all ends within ten minutes

Batches = list[list[np.ndarray]]


def hotspa(model: dict[str, int], batches: Batches, options: argparse.Namespace) -> tuple[list[float], str]:
    import jax

    from hotspa_jax import Trainer

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "steps": len(batches) + 1,  # the last step would save
            "cpu_devices": 1 if options.toy else None,
            "attention": options.attention,
            "model": model,
            "data": {"batch_documents": len(batches[0]), "shuffle": False},
            "optimizer": OPTIMIZER,
            "buckets": [{"max_len": model["max_position_embeddings"], "dp": 1}],
        }
        trainer = Trainer(Config.parse(settings, "benchmark"), documents=[ids for batch in batches for ids in batch])
        seconds = [trainer.step()["seconds"] for _ in batches]
        trainer.close()
    return seconds, jax.devices()[0].device_kind


def transformers(model: dict[str, int], batches: Batches, options: argparse.Namespace) -> tuple[list[float], str]:
    """fp32 master weights under bf16 autocast, fused AdamW, and FlexAttention with a document mask."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask
    from torch_llama import adamw, pack
    from transformers import LlamaConfig, LlamaForCausalLM

    from hotspa_jax.data.packing import NO_TARGET, write_row

    device, tokens = "cpu" if options.toy else "cuda", model["max_position_embeddings"]
    attention = "sdpa" if options.toy else "flex_attention"  # which has no backward pass on a CPU
    with torch.device(device):
        llama = LlamaForCausalLM(LlamaConfig(**model, attn_implementation=attention, use_cache=False)).train()
    optimizer = adamw(llama, OPTIMIZER, fused=True)
    compiled: Any = (lambda function: function) if options.toy else torch.compile
    block_mask, index = compiled(create_block_mask), torch.arange(tokens, device=device)
    first = torch.zeros_like(index)  # each token's first visible key

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (first[query] <= key) & (key <= query)

    @compiled
    def summed_loss(ids: Any, targets: Any, positions: Any, mask: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            logits = llama(input_ids=ids[None], position_ids=positions[None], attention_mask=mask).logits[0]
        return torch.nn.functional.cross_entropy(logits.float(), targets, ignore_index=NO_TARGET, reduction="sum")

    seconds = []
    for batch in batches:
        rows = torch.tensor(np.array([write_row(row, tokens) for row in pack(batch, tokens)])).long()
        count, start = sum(len(ids) - 1 for ids in batch), time.perf_counter()
        for ids, targets, positions in rows.to(device):
            first.copy_(index - positions)
            if options.toy:
                mask = sees(0, 0, index[:, None], index)[None, None]
            else:
                mask = block_mask(sees, None, None, tokens, tokens, device)
            (summed_loss(ids, targets, positions, mask) / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(llama.parameters(), OPTIMIZER.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return seconds, "cpu" if options.toy else torch.cuda.get_device_name()


CONTENDERS = {"hotspa": hotspa, "transformers": transformers}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    model, documents, scale = (TOY, 8, 16) if options.toy else (LLAMA_1B, 256, 1)
    sizes = lengths.draw((WARM_UP + TIMED) * documents, 0, options.lengths) // scale
    sizes = np.clip(sizes, 2, model["max_position_embeddings"]).reshape(-1, documents)
    random = np.random.default_rng(0)
    batches = [[random.integers(0, model["vocab_size"], n, np.int32) for n in batch] for batch in sizes]
    seconds, device = CONTENDERS[options.worker](model, batches, options)
    timed, total, gpu = sizes[WARM_UP:].ravel(), sum(seconds[WARM_UP:]), known_gpu(device)
    mfu = useful_flops(resolve_architecture(model), timed) / total / gpu.flops if gpu else None
    return {"device": device, "tokens_per_second": int(timed.sum()) / total, "mfu": mfu}


def supervise(name: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        return {"failed": f"no result after {LIMIT_SECONDS} s"}
    return {"failed": done.stderr[-1000:].strip()} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=Path, help="a document's token count on each line (default: Wikipedia's)")
    parser.add_argument("--attention", default="auto", help="as in a config")
    parser.add_argument("--toy", action="store_true", help="a tiny model on a CPU, which only shows that this runs")
    parser.add_argument("--worker", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options)))
        return
    results = {}
    for name in CONTENDERS:
        results[name] = supervise(name)
        print(name, results[name], flush=True)
    ours, theirs = (result.get("tokens_per_second") for result in results.values())
    print(json.dumps({"toy": options.toy, **results, "speedup": ours / theirs if ours and theirs else None}))


if __name__ == "__main__":
    main()
