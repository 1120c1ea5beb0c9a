"""Our trainer and its PyTorch peer on one GPU, behind one interface. Each imports its framework only when it runs."""

import functools
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.config import Config, OptimizerConfig
from hotspa_jax.dispatch.packing import write_row
from hotspa_jax.model.packed import NO_TARGET


class Job(NamedTuple):
    model: dict[str, Any]  # as in a config
    batches: list[list[np.ndarray]]
    row_tokens: int
    optimizer: OptimizerConfig
    attention: str
    toy: bool


class Trained(NamedTuple):
    losses: list[float]
    seconds: list[float]
    device: str


def hotspa(job: Job) -> Trained:
    import jax

    from hotspa_jax import Trainer

    longest = max(len(ids) for batch in job.batches for ids in batch)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "steps": len(job.batches) + 1,  # the last step would save
            "cpu_devices": 1 if job.toy else None,
            "attention": job.attention,
            "model": job.model,
            "data": {"batch_documents": len(job.batches[0]), "shuffle": False},
            "optimizer": job.optimizer,
            "buckets": [{"max_len": longest, "row_tokens": job.row_tokens, "dp": 1}],
        }
        documents = [ids for batch in job.batches for ids in batch]
        trainer = Trainer(Config.parse(settings, "benchmark"), documents=documents)
        device = jax.devices("cpu" if job.toy else "gpu")[0]  # raises, rather than let a CPU stand in for the GPU
        steps = [trainer.step() for _ in job.batches]
        trainer.close()
    return Trained([step["loss"] for step in steps], [step["seconds"] for step in steps], device.device_kind)


def transformers(job: Job) -> Trained:
    """fp32 master weights under bf16 autocast, fused AdamW, FlexAttention with a document mask, and torch.compile."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    from torch_llama import adamw_options, decay_groups, pack
    from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    device = "cpu" if job.toy else "cuda"
    name = "cpu" if job.toy else torch.cuda.get_device_name()

    def attend(module: Any, q: Any, k: Any, v: Any, _: None, visible: Any, **unused: Any) -> tuple[Any, None]:
        q, k = q.to(v.dtype), k.to(v.dtype)  # the rotary tables have widened them
        if job.toy:  # FlexAttention has no backward pass on a CPU
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        else:
            out = flex_attention(q, k, v, block_mask=visible, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("packed", attend)
    options = {"attn_implementation": "packed", "dtype": torch.float32}
    if source := job.model.get("from_pretrained"):
        model = AutoModelForCausalLM.from_pretrained(source, **options).to(device)
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**job.model), **options)
    model.train()
    optimizer = torch.optim.AdamW(decay_groups(model, job.optimizer), **adamw_options(job.optimizer))

    # A layer at a time, as torchtitan does: all layers share one program, where the whole model would take minutes.
    compiler = {"backend": "aot_eager" if job.toy else "inductor", "dynamic": False}
    compiled = functools.partial(torch.compile, **compiler)
    for module in [*model.model.layers, model.model.norm]:
        module.compile(**compiler)
    block_mask = compiled(create_block_mask)
    index = torch.arange(job.row_tokens, device=device)
    first = torch.zeros_like(index)  # each token's first visible key

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (first[query] <= key) & (key <= query)

    @compiled
    def summed_loss(hidden: Any, targets: Any) -> Any:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum")

    def row_loss(ids: Any, targets: Any, positions: Any) -> Any:
        first.copy_(index - positions)
        if job.toy:
            mask = sees(0, 0, index[:, None], index)[None, None]
        else:
            mask = block_mask(sees, None, None, job.row_tokens, job.row_tokens, device)
        with torch.autocast(device, torch.bfloat16):
            inputs = {"input_ids": ids[None], "position_ids": positions[None], "visible": mask}
            return summed_loss(model.model(**inputs, use_cache=False).last_hidden_state[0], targets.clone())

    losses = []
    seconds = []
    for batch in job.batches:
        rows = torch.tensor(
            np.array([write_row(row, job.row_tokens)[:3] for row in pack(batch, job.row_tokens)])
        ).long()
        count = sum(len(ids) - 1 for ids in batch)
        start = time.perf_counter()
        total = torch.zeros((), device=device)
        for row in rows.to(device):
            loss = row_loss(*row) / count
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.optimizer.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())  # waits for the device
        seconds.append(time.perf_counter() - start)
    return Trained(losses, seconds, name)


CONTENDERS = {"hotspa": hotspa, "transformers": transformers}
