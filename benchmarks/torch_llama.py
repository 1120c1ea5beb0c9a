"""Transformers' Llama on packed rows, as the PyTorch peer of the training benchmarks."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import rig
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from hotspa_jax.config import OptimizerConfig
from hotspa_jax.data.packing import NO_TARGET, Pool, split_rows, write_row


def by_document(module: Any, q: Any, k: Any, v: Any, mask: Any, bounds: Sequence[int], **_: Any) -> tuple[Any, None]:
    """PyTorch's fused attention on each document alone, which skips all that ours does. q: [1, heads, tokens, dim]"""
    lengths = np.diff(bounds).tolist()
    documents = zip(*(x.split(lengths, dim=2) for x in (q, k, v)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*qkv, is_causal=True, enable_gqa=True) for qkv in documents], dim=2).transpose(1, 2), None


def adamw(model: torch.nn.Module, config: OptimizerConfig, **options: Any) -> torch.optim.Optimizer:
    groups = [
        {
            "params": [w for w in model.parameters() if (w.ndim > 1) == decays],
            "weight_decay": config.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, **options)


def pack(documents: Sequence[np.ndarray], row_tokens: int, multiple: int = 1) -> list[list[np.ndarray]]:
    lengths = np.array([len(ids) for ids in documents])
    pool, rows = Pool(lengths, np.arange(len(lengths))), []
    while pool.longest:
        rows.append(pool.take_row(row_tokens))
    split_rows(rows, -(-len(rows) // multiple) * multiple, lengths)
    return [[documents[index] for index in row] for row in rows]


class Fsdp:
    """FSDP2 over Gloo on the rig. PyTorch needs no fixed shapes, so its rows have no padding at all."""

    def __init__(self, rank: int, optimizer: OptimizerConfig, recompute: bool) -> None:
        if not torch.distributed.is_initialized():
            address = f"tcp://{rig.ADDRESSES[0]}:{rig.PORT + 1}"
            torch.distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=rig.PROCESSES)
            torch.set_num_threads(1)
            AttentionInterface.register("by_document", by_document)
        self.rank, self.config, self.recompute = rank, optimizer, recompute

    def start(self, weights: dict[str, np.ndarray]) -> None:
        self.model = model = LlamaForCausalLM(
            LlamaConfig(**rig.MODEL, attn_implementation="by_document", use_cache=False)
        )
        for name, weight in model.named_parameters():
            _, stacked, rest = name.partition("layers.")
            layer, _, rest = rest.partition(".")
            ours = weights[f"layers.{rest}"][int(layer)] if stacked else weights[name.removeprefix("model.")]
            weight.data.copy_(torch.tensor(ours))
        if self.recompute:
            model.gradient_checkpointing_enable()
        mesh = init_device_mesh("cpu", (rig.PROCESSES,))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        self.optimizer = adamw(model.train(), self.config)

    def prepare(self, documents: Sequence[np.ndarray]) -> tuple[list[Any], int]:
        rows = pack(documents, rig.MODEL["max_position_embeddings"], rig.PROCESSES)
        rows.sort(key=lambda row: -sum(len(ids) * (len(ids) + 3000) for ids in row))  # alike ones run together
        rows += [[np.zeros(1, np.int32)]] * (-len(rows) % rig.PROCESSES)
        own = [(row, [0, *itertools.accumulate(map(len, row))]) for row in rows[self.rank :: rig.PROCESSES]]
        tensors = [(torch.tensor(write_row(row, bounds[-1])).long(), bounds) for row, bounds in own]
        return tensors, sum(len(ids) - 1 for ids in documents)

    def step(self, work: tuple[list[Any], int]) -> float:
        (rows, count), total = work, torch.zeros(())
        for (ids, targets, positions), bounds in rows:
            logits = self.model(input_ids=ids[None], position_ids=positions[None], bounds=bounds).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum") / count
            (loss * rig.PROCESSES).backward()  # FSDP averages
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.distributed.all_reduce(total)
        return float(total)
