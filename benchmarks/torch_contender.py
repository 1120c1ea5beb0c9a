"""Transformers' Llama on the rig, under PyTorch's kinds of data parallelism. Its micro-batches have no padding."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import rig
import torch
import torch.distributed as dist
import torch_cpu_kernels
import torch_memory
from hot_switch_candidates import TorchSettings
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_llama import adamw_options, decay_groups, load_weights, pack
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from hotspa_jax.config import OptimizerConfig
from hotspa_jax.dispatch.packing import write_row
from hotspa_jax.model.packed import NO_TARGET

CONTEXT = rig.MODEL["max_position_embeddings"]
ATTENTION_PARITY = 3000  # a document of this length spends as much in attention as in all else
RECOMPUTE_COST = {"selective": 1.15, "full": 1.3}  # times the arithmetic with no recompute
# The buffers are constants. The option's name depends on PyTorch's version.
NO_BROADCAST = {"forward_sync_buffers" if torch.__version__ >= "2.14" else "broadcast_buffers": False}

AttentionInterface.register("by_document", torch_cpu_kernels.attend)
torch._dynamo.config.optimize_ddp = False  # the blocks compile apart already, so DDP has nothing to split
# Transformers sets and restores a context variable around its modules, which a recompute need not do again.
torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # nothing here writes to the logits


class MicroBatch(NamedTuple):
    ids: Tensor
    targets: Tensor
    positions: Tensor
    bounds: Tensor  # [documents + 1]


class Work(NamedTuple):
    micro_batches: list[MicroBatch]  # this process's
    targets: int  # of all processes


def join(rank: int) -> None:
    address = f"tcp://{rig.ADDRESSES[0]}:{rig.PORT + 1}"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=rig.PROCESSES)
    torch.set_num_threads(1)


def forbid_compiling() -> None:
    """A compilation inside a timed step would pass for a slow PyTorch."""
    torch.compiler.set_stance("fail_on_recompile")


def attention_block(layer: Any, x: Tensor, rotary: tuple[Tensor, Tensor], bounds: Tensor) -> Tensor:
    return x + layer.self_attn(layer.input_layernorm(x), position_embeddings=rotary, bounds=bounds)[0]


def mlp_block(layer: Any, x: Tensor) -> Tensor:
    return x + layer.mlp(layer.post_attention_layernorm(x))


def recomputed(block: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)


@functools.cache
def build(block: Callable[..., Tensor], recompute: bool, compiled: bool) -> Callable[..., Tensor]:
    """It compiles once for all layers and counts of tokens. Seeing the checkpoint, it recomputes only what it must."""
    function = functools.partial(recomputed, block) if recompute else block
    return torch.compile(function, fullgraph=True) if compiled else function


class Layer(torch.nn.Module):
    """Transformers' layer, with recompute only in the micro-batches that are too long to go without."""

    def __init__(self, layer: torch.nn.Module, settings: TorchSettings) -> None:
        super().__init__()
        self.layer = layer
        self.settings = settings

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], bounds: Tensor, **_: Any) -> Tensor:
        recompute = self.settings.recompute if x.shape[1] > self.settings.recompute_above else "none"
        attention = build(attention_block, recompute == "full", self.settings.compiled)
        mlp = build(mlp_block, recompute != "none", self.settings.compiled)
        for rotary in position_embeddings:
            torch._dynamo.mark_dynamic(rotary, 1)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        torch._dynamo.mark_dynamic(x, 1)
        x = attention(self.layer, x, position_embeddings, bounds)
        torch._dynamo.mark_dynamic(x, 1)
        return mlp(self.layer, x)


class PyTorch:
    """With the methods of `Ours`."""

    def __init__(self, settings: TorchSettings, optimizer: OptimizerConfig) -> None:
        self.settings = settings
        self.config = optimizer
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()

    def start(self, weights: dict[str, np.ndarray]) -> None:
        model = LlamaForCausalLM(LlamaConfig(**rig.MODEL, attn_implementation="by_document", use_cache=False)).train()
        load_weights(model, weights)
        if self.settings.products == "onednn":
            for module in model.modules():
                if isinstance(module, torch.nn.Linear):
                    module.__class__ = torch_cpu_kernels.OneDnnLinear
        model.model.layers = torch.nn.ModuleList(Layer(layer, self.settings) for layer in model.model.layers)

        parallel = self.settings.parallel
        if parallel.startswith("fsdp"):
            mesh = init_device_mesh("cpu", (self.ranks,))
            for layer in model.model.layers:
                fully_shard(layer, mesh=mesh, reshard_after_forward=parallel == "fsdp")
            self.model = fully_shard(model, mesh=mesh, reshard_after_forward=False)
        else:
            # Buckets of a layer's size are reduced beside the last backward pass, and are the gradients themselves.
            self.model = DistributedDataParallel(model, bucket_cap_mb=3, gradient_as_bucket_view=True, **NO_BROADCAST)
        groups = decay_groups(model, self.config)
        if parallel == "zero1":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **adamw_options(self.config))
        else:
            self.optimizer = torch.optim.AdamW(groups, **adamw_options(self.config))

    def measure_peak(self, weights: dict[str, np.ndarray]) -> int:
        """Bytes on this process in the worst step, since the figure for our programs holds for any batch.

        That step first accumulates a gradient, and then runs the longest micro-batch without recompute and with it.
        """
        sizes = [size for size in (8, self.settings.recompute_above, CONTEXT) if size]
        worst = Work([micro_batch([np.ones(size, np.int32)]) for size in sizes], sum(sizes) * self.ranks)
        small = Work([micro_batch([np.ones(8, np.int32)] * 2)], 14 * self.ranks)
        self.start(weights)
        self.step(small)  # compiles

        def set_up() -> None:
            self.start(weights)
            for _ in range(2):  # the first step makes the optimizer's state, and the second DDP's final buckets
                self.step(small)

        return torch_memory.peak_bytes(set_up, lambda: self.step(worst))

    def prepare(self, documents: Sequence[np.ndarray]) -> Work:
        deal = self._in_lockstep if self.settings.parallel == "fsdp" else self._balanced
        own = [micro_batch(row) for row in deal(documents)]
        return Work(own, sum(len(ids) - 1 for ids in documents))

    def step(self, work: Work) -> float:
        total = torch.zeros(())
        for index, batch in enumerate(work.micro_batches, 1):
            with self._reducing(last=index == len(work.micro_batches)):
                loss = self._summed_loss(batch) / work.targets
                (loss * self.ranks).backward()  # the reduction averages
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip_norm)
        self.optimizer.step()
        # Under DDP, new gradients would lie beside its buckets until the last micro-batch.
        self.optimizer.zero_grad(set_to_none=self.settings.parallel.startswith("fsdp"))
        dist.all_reduce(total)
        return float(total)

    def _summed_loss(self, batch: MicroBatch) -> Tensor:
        logits = self.model(input_ids=batch.ids[None], position_ids=batch.positions[None], bounds=batch.bounds).logits
        return torch.nn.functional.cross_entropy(logits[0], batch.targets, ignore_index=NO_TARGET, reduction="sum")

    @contextlib.contextmanager
    def _reducing(self, last: bool) -> Iterator[None]:
        """All but plain FSDP communicate only at the two ends of a step."""
        if self.settings.parallel == "fsdp_no_sync":
            self.model.set_requires_gradient_sync(last)
            self.model.set_reshard_after_backward(last)
        waits = isinstance(self.model, DistributedDataParallel) and not last
        with self.model.no_sync() if waits else contextlib.nullcontext():
            yield

    def _in_lockstep(self, documents: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Every process runs equally many micro-batches, and those that cost alike run together."""
        rows = sorted(pack(documents, self.settings.tokens, self.ranks), key=cost, reverse=True)
        rows += [[]] * (-len(rows) % self.ranks)
        return rows[self.rank :: self.ranks]

    def _balanced(self, documents: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Each document, the longest first, goes to the process with the least work."""
        loads = np.zeros(self.ranks)
        own = []
        for ids in sorted(documents, key=len, reverse=True):
            rank = loads.argmin()
            recomputes = self.settings.recompute != "none" and len(ids) > self.settings.recompute_above
            loads[rank] += cost([ids]) * (RECOMPUTE_COST[self.settings.recompute] if recomputes else 1)
            if rank == self.rank:
                own.append(ids)
        return pack(own, self.settings.tokens) or [[]]


def cost(row: Sequence[np.ndarray]) -> int:
    return sum(len(ids) * (len(ids) + ATTENTION_PARITY) for ids in row)


def micro_batch(row: Sequence[np.ndarray]) -> MicroBatch:
    """An empty one, which only takes part in the collectives, gets two tokens of padding."""
    bounds = [0, *itertools.accumulate(map(len, row))] if row else [0, 2]
    return MicroBatch(*torch.tensor(np.array(write_row(row, bounds[-1])[:3])).long(), torch.tensor(bounds))
