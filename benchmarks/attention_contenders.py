"""Our kernels and their peers behind one interface. Each imports its framework only when it is built."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Passes(NamedTuple):
    forward: Callable[[], Any]  # Starts the work and returns the output
    both: Callable[[], Any] | None  # Likewise (output, dq, dk, dv); None where there is no backward pass
    finish: Callable[[Any], Any]  # Waits for the device
    fetch: Callable[[Any, slice], np.ndarray]  # Some heads of a result, as fp32 [tokens, heads, head_dim]


# Rows: the lengths of each row's documents. Arrays: q, k, v and d_out, as `Case.arrays` gives them.
Rows = list[np.ndarray]
Arrays = list[np.ndarray]
Contender = Callable[[Rows, Arrays], Passes]

# What --sweep tries besides the defaults: the fields of each pass's `Tiling`.
SWEEPS = {
    "mosaic": {
        "forward": [(64, 4), (64, 2), (128, 2, 1 << 30)],
        "backward": [(2, 1), (2, 4)],  # A third stage does not fit shared memory with heads of 128
    },
    "triton": {
        "forward": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 2), (64, 64, 4, 3)],
        "backward": [(128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 64, 8, 2)],
    },
}


def ours(kernel: str, rows: Rows, arrays: Arrays, swept: tuple[str, tuple[int, ...]] | None = None) -> Passes:
    """`swept` is a pass and its tiling."""
    from hotspa_jax.pallas import attention
    from hotspa_jax.pallas.kernels import KERNELS, attend

    lengths = np.concatenate(rows)
    if swept is None:
        ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        return _in_jax(lambda *inputs: attention(*(x[None] for x in inputs), kernel=kernel)[0], arrays, ids)
    (name, fields), family = swept, kernel.removesuffix("-interpret")
    module = importlib.import_module(f"hotspa_jax.pallas.{family}" + (f".{name}" if family == "mosaic" else ""))
    tiled = functools.partial(getattr(KERNELS[kernel], name), tiling=module.Tiling(*fields))
    KERNELS[f"{kernel} {swept}"] = KERNELS[kernel]._replace(**{name: tiled})
    first = np.repeat(lengths.cumsum() - lengths, lengths).astype(np.int32)
    function = functools.partial(attend, kernel=f"{kernel} {swept}")
    return _in_jax(function, arrays, first, np.arange(len(first), dtype=np.int32))


def cudnn(rows: Rows, arrays: Arrays) -> Passes:
    """The packed form is private to JAX: the public function skips nothing between documents."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    most = max(map(len, rows))
    lengths, offsets = np.full((len(rows), most), -1, np.int32), np.full((len(rows), most + 1), -1, np.int32)
    for index, row in enumerate(rows):
        lengths[index, : len(row)], offsets[index, : len(row) + 1] = row, np.r_[0, row.cumsum()]

    def function(q: Any, k: Any, v: Any, lengths: Any, offsets: Any) -> Any:
        batch = (x.reshape(len(rows), -1, *x.shape[1:]) for x in (q, k, v))
        packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        options = {"mask_type": MaskType.PADDING_CAUSAL, **packing} if most > 1 else {"mask_type": MaskType.CAUSAL}
        return dot_product_attention(*batch, scale=q.shape[2] ** -0.5, **options).reshape(q.shape)

    return _in_jax(function, arrays, lengths, offsets)


def flex(rows: Rows, arrays: Arrays) -> Passes:
    """Its block mask is built outside the timing, as a model shares one among its layers."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    lengths, device = np.concatenate(rows), _torch_device()
    document = torch.as_tensor(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), device=device)

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (document[query] == document[key]) & (key <= query)

    mask = create_block_mask(visible, None, None, len(document), len(document), device)
    run = torch.compile(flex_attention, dynamic=False) if device == "cuda" else flex_attention

    def function(*qkv: Any) -> Any:
        return run(*(x.transpose(0, 1)[None] for x in qkv), block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    passes = _in_torch(function, arrays)
    return passes if device == "cuda" else passes._replace(both=None)


def varlen(rows: Rows, arrays: Arrays) -> Passes:
    import inspect

    import torch
    from torch.nn.attention.varlen import varlen_attn

    lengths = np.concatenate(rows)
    offsets, longest = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=_torch_device()), lengths.max()
    known = inspect.signature(varlen_attn).parameters  # They differ from one release to the next
    options: dict[str, Any] = {"window_size": (-1, 0)} if "window_size" in known else {"is_causal": True}
    options |= {"enable_gqa": True} if "enable_gqa" in known else {}
    return _in_torch(lambda *qkv: varlen_attn(*qkv, offsets, offsets, int(longest), int(longest), **options), arrays)


PEERS: dict[str, Contender] = {"cudnn": cudnn, "flex": flex, "varlen": varlen}


def _in_jax(function: Callable[..., Any], arrays: Arrays, *packing: np.ndarray) -> Passes:
    import jax

    q, k, v, d_out = (x.astype(jax.numpy.bfloat16) / 8 for x in jax.device_put(arrays))
    on_device, forward = jax.device_put(packing), jax.jit(function)

    @jax.jit
    def both(q: Any, k: Any, v: Any, d_out: Any, *packing: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(lambda *qkv: function(*qkv, *packing), q, k, v)
        return out, *pull_back(d_out)

    return Passes(
        lambda: forward(q, k, v, *on_device),
        lambda: both(q, k, v, d_out, *on_device),
        jax.block_until_ready,
        lambda x, heads: np.asarray(x[:, heads], np.float32),
    )


def _in_torch(function: Callable[..., Any], arrays: Arrays) -> Passes:
    import torch

    *qkv, d_out = (torch.from_numpy(x).to(_torch_device()).bfloat16() / 8 for x in arrays)
    leaves = [x.detach().requires_grad_() for x in qkv]

    def both() -> tuple[Any, ...]:
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return Passes(
        lambda: function(*(leaves if d_out.is_cuda else qkv)),  # As in training, which also spares a compilation
        both,
        lambda _: torch.cuda.synchronize() if d_out.is_cuda else None,
        lambda x, heads: x[:, heads].detach().float().cpu().numpy(),
    )


def _torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
