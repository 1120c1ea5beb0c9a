"""GPTQ (Frantar et al., 2023): rounds a matrix so that its products with some sample inputs change little.

It rounds one input's column at a time, and has the columns that are left make up for the error. Each layer is
calibrated on what the rounded layers before it give.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.model.compression import Rounded, in_groups, nearest_codes, scales_for
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights, assemble, matrices_of, output_of
from hotspa_jax.model.parallel import Parallel
from hotspa_jax.pallas.grouped import grouped_outer_product

ROW_TOKENS = 2048
BLOCK = 64  # columns, after which their errors reach all later ones in one product
DAMPING = 0.01  # of the Hessian's mean diagonal
CLIPPINGS = np.linspace(1, 0.65, 8, dtype=np.float32)  # of a group's largest weight, among which its scale is chosen


class Calibration:
    """Sample documents on their way through a model, a layer at a time."""

    def __init__(self, model: Architecture, ends: Mapping[str, np.ndarray], documents: Sequence[np.ndarray]) -> None:
        """`ends` are the weights outside the layers."""
        self._model = model
        tokens = np.concatenate(documents)
        width = len(tokens) // -(-len(tokens) // min(ROW_TOKENS, model.context))
        positions = np.concatenate([np.arange(len(ids), dtype=np.int32) for ids in documents])
        embedded = assemble(model, {name: jnp.asarray(ends[name]) for name in ends if "embedded." in name}, "embedded")
        self._rows = []
        for start in range(0, len(tokens) - width + 1, width):
            own = np.minimum(positions[start : start + width], np.arange(width, dtype=np.int32))  # a cut starts anew
            x = jnp.asarray(ends[EMBEDDING][tokens[start : start + width]], jnp.float32)
            self._rows.append((x if embedded is None else embedded(x, own), own))

    def round_layer(
        self, number: int, weights: Mapping[str, np.ndarray], bits: int, groups: Mapping[str, int]
    ) -> dict[str, Rounded]:
        """Round the matrices that `groups` gives a group size. The layers must come in order."""
        run = functools.partial(_run_layer, self._model, self._model.of_layer(number), number=number)
        layer = jax.device_put(dict(weights))
        with jax.default_matmul_precision("highest"):
            hessians = dict.fromkeys(groups, jnp.zeros(()))
            for x, positions in self._rows:
                hessians = jax.tree.map(jnp.add, hessians, run(layer, x, positions, observes=True)[1])
            rounded = {name: gptq(layer[name], hessians.pop(name), bits, group) for name, group in groups.items()}
            layer |= {name: own.values for name, own in rounded.items()}
            for n, (x, positions) in enumerate(self._rows):
                self._rows[n] = run(layer, x, positions, observes=False)[0], positions
        return jax.device_get(rounded)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="observes")
def _run_layer(
    model: Architecture, own: Architecture, weights: Weights, x: Array, positions: Array, number: int, observes: bool
) -> tuple[Array | None, Weights]:
    """The layer's output or, if it `observes`, each matrix's Hessian: the sum of its inputs' outer products."""
    hessians: Weights = {}

    def observe(name: str, inputs: Array, experts_sizes: Array | None = None) -> None:
        own = (
            inputs.T @ inputs
            if experts_sizes is None
            else grouped_outer_product(inputs, inputs, experts_sizes, "portable")
        )
        hessians[name] = hessians.get(name, 0) + own

    layer = assemble(model, weights, "layers")
    for name, matrix in matrices_of(layer).items():
        matrix.observer = functools.partial(observe, name) if observes else None
    y, _ = output_of(layer(x, dataclasses.replace(own.row(positions, Parallel()), layer=number)))
    return None if observes else y, hessians


@functools.partial(jax.jit, static_argnums=(2, 3))
def gptq(matrix: Array, hessian: Array, bits: int, group: int) -> Rounded:
    """matrix: [..., outputs, inputs]; hessian: [..., inputs, inputs]. A weight that is zero stays so."""
    if matrix.ndim > 2:
        return lax.map(lambda pair: gptq(*pair, bits, group), (matrix, hessian))
    inputs = matrix.shape[1]
    damping = DAMPING * jnp.trace(hessian) / inputs
    hessian += jnp.where(damping > 0, damping, 1) * jnp.eye(inputs)  # an expert may have had no token
    scales = _best_scales(matrix, jnp.diag(hessian), bits, group)

    # The columns of the largest inputs go first, while most are left to make up for them. Groups stay as they were.
    order = jnp.argsort(-jnp.diag(hessian))
    spare = -inputs % BLOCK
    columns = jnp.pad(matrix.T[order], ((0, spare), (0, 0)))
    steps = jnp.pad(scales.T[order // group], ((0, spare), (0, 0)), constant_values=1)
    factor = jax.scipy.linalg.block_diag(_factor_of_inverse(hessian[order][:, order]), jnp.eye(spare))
    codes = _round_columns(columns, steps, factor, bits)
    return Rounded(codes[jnp.argsort(order)].T, scales)


def _best_scales(matrix: Array, importance: Array, bits: int, group: int) -> Array:
    """For each group, the scale under which plain rounding errs the least, weighed by each input's mean square."""
    groups = in_groups(matrix, matrix.shape[1] // group)

    def with_clipping(clipping: Array) -> tuple[Array, Array]:
        scales = scales_for(clipping * jnp.abs(groups).max(axis=-1, keepdims=True), bits)
        errors = (nearest_codes(groups, scales, bits) * scales - groups) ** 2
        return scales[..., 0], (errors * importance.reshape(-1, group)).sum(axis=-1)

    scales, errors = lax.map(with_clipping, CLIPPINGS)
    return jnp.take_along_axis(scales, errors.argmin(axis=0)[None], axis=0)[0]


def _factor_of_inverse(hessian: Array) -> Array:
    """The upper triangle U for which U.T @ U is the inverse. Factoring in reverse order spares forming that."""
    upper = jnp.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    return jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(hessian)), lower=False)


def _round_columns(columns: Array, steps: Array, factor: Array, bits: int) -> Array:
    """columns, steps: [inputs, outputs] -> their codes"""

    def one_block(left: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
        start, is_kept, steps, factor = block
        inside = lax.dynamic_slice_in_dim(factor, start, BLOCK, axis=1)

        def one_column(own: Array, n: Array) -> tuple[Array, tuple[Array, Array]]:
            codes = jnp.where(is_kept[n], nearest_codes(own[n], steps[n], bits), 0)
            error = (own[n] - codes * steps[n]) / inside[n, n]
            return own - inside[n, :, None] * error, (codes, error)

        _, of_columns = lax.scan(one_column, lax.dynamic_slice_in_dim(left, start, BLOCK), jnp.arange(BLOCK))
        codes, errors = of_columns
        return left - factor.T @ errors, codes

    blocks = [x.reshape(-1, BLOCK, x.shape[1]) for x in (columns != 0, steps, factor)]
    _, codes = lax.scan(one_block, columns, (jnp.arange(0, len(columns), BLOCK), *blocks))
    return codes.reshape(columns.shape)
