"""Brings a trained model's weights into device shards, in the form in which this run holds them."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array

from hotspa_jax.meshes.home import HomeTensor, Index, Value
from hotspa_jax.model.decoder import EMBEDDING, HEAD, Architecture, layer_matrices, weight_specs
from hotspa_jax.model.initial import draw_weights
from hotspa_jax.model.lora import FACTORS
from hotspa_jax.model.quantized import CODES, SCALES, Quantized, on_host

Read = Callable[[str, Index], np.ndarray]  # a box of a weight of `Architecture.as_merged`, in any floating type
SUMMED_ROWS = 4096  # at a time, so that no table is whole in memory


def load_weights(
    model: Architecture,
    read: Read,
    home: Mapping[str, HomeTensor],
    seed: int,
    vocab_size: int | None = None,
    read_adapter: Read | None = None,
) -> dict[str, Value]:
    """Each process reads only its own devices' boxes, a layer at a time.

    `vocab_size` is that of the tables that are read, if they lack some of the model's tokens. Without `read_adapter`,
    adapters are drawn from `seed`.
    """
    drawn = {name: tensor for name, tensor in home.items() if name.endswith(FACTORS) and not read_adapter}
    weights = draw_weights(model, seed, drawn)
    for name in weight_specs(model):
        if name in drawn:
            continue
        read_box: Callable[[Index], np.ndarray]
        if read_adapter and name.endswith(FACTORS):
            read_box = functools.partial(read_adapter, name)
        elif name.endswith((CODES, SCALES)):
            read_box = functools.partial(_quantized, model, read, name)
        elif name in (EMBEDDING, HEAD) and vocab_size and vocab_size < model.vocab_size:
            read_box = _grown(functools.partial(read, name), vocab_size, model.hidden_size)
        else:
            read_box = functools.partial(read, name)
        if name.startswith("layers."):
            read_box = functools.partial(_by_layers, read_box, home[name].dtype)
        weights[name] = home[name].fill(read_box)
    return weights


def _by_layers(read: Callable[[Index], np.ndarray], dtype: np.dtype, index: Index) -> np.ndarray:
    box = np.empty([part.stop - part.start for part in index], dtype)
    for n, layer in enumerate(range(index[0].start, index[0].stop)):
        box[n : n + 1] = read((slice(layer, layer + 1), *index[1:]))
    return box


def _quantized(model: Architecture, read: Read, name: str, index: Index) -> np.ndarray:
    """A box of codes or scales. Whole rows are quantized, so that no block depends on the box."""
    matrix = name.rpartition(".")[0] + ".weight"
    form = layer_matrices(model)[matrix].quantized
    assert form
    *stacked, rows, columns = index
    if name.endswith(CODES) and form.pairs_rows:
        rows = slice(2 * rows.start, min(2 * rows.stop, form.shape[0]))
    values = read(matrix, (*stacked, rows, slice(0, form.shape[1])))
    return on_host(_codes if name.endswith(CODES) else _scales, form, values)[..., columns]


@functools.partial(jax.jit, static_argnums=0)
def _codes(form: Quantized, rows: Array) -> Array:
    return form.encode(rows)[0]


@functools.partial(jax.jit, static_argnums=0)
def _scales(form: Quantized, rows: Array) -> Array:
    return form.encode(rows)[1]


def _grown(read: Callable[[Index], np.ndarray], known: int, hidden: int) -> Callable[[Index], np.ndarray]:
    """A table with more rows. A new token starts as the mean of the known ones, so its logit is their mean too."""

    @functools.cache
    def mean() -> np.ndarray:
        parts = [slice(start, min(start + SUMMED_ROWS, known)) for start in range(0, known, SUMMED_ROWS)]
        return sum(np.asarray(read((rows, slice(0, hidden))), np.float64).sum(axis=0) for rows in parts) / np.array(
            known
        )

    def read_box(index: Index) -> np.ndarray:
        rows, columns = index
        old = slice(rows.start, max(min(rows.stop, known), rows.start))
        box = np.empty((rows.stop - rows.start, columns.stop - columns.start), np.float32)
        if old.stop > old.start:
            box[: old.stop - old.start] = read((old, columns))
        if rows.stop > known:
            box[old.stop - old.start :] = mean()[columns]
        return box

    return read_box
