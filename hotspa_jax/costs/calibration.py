"""Fits a node's constants to a profile, so that measured layers, and not a datasheet, price every strategy."""

import dataclasses

import numpy as np

from hotspa_jax.config import Config
from hotspa_jax.costs.layers import LayerCosts, recipe_for
from hotspa_jax.costs.machines import BETWEEN_SHARE, Link, Node
from hotspa_jax.costs.network import Network
from hotspa_jax.costs.profiles import Measurement, Profile, read_profile
from hotspa_jax.costs.shape import Shape, shape_of
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Architecture

KINDS = ("embedding", "layer", "head")
TRUST = 0.03  # in the datasheet, where a measurement has 1: it settles only what the profile leaves open


def profile_name(shape: Shape) -> str:
    """What a layer's time depends on."""
    name = f"h{shape.hidden}-f{shape.mlp_inputs}x{shape.mlp}-a{shape.heads}x{shape.head_size}-k{shape.kv_heads}"
    name += f"-v{shape.vocab}"
    if shape.window:
        name += f"-w{shape.window}"
    if shape.experts:
        name += f"-e{shape.per_token}of{shape.experts}"
    if shape.quantized_bytes:
        name += f"-q{int(8 * shape.quantized_bytes)}"
    if (shape.frozen or shape.frozen_experts) and not shape.adapters:
        name += f"-trained{shape.trained() / shape.matrices():.2f}"
    return f"{name}-lora" if shape.adapters else name


def calibrate(node: Node, profile: Profile, shape: Shape, precision: str) -> Node:
    from scipy.optimize import least_squares

    lines = profile.of_model(profile_name(shape)).on(node.gpu.name)
    for line in lines:
        if line.tokens is None or line.layer_kind not in KINDS:
            raise InputError(f"{profile.source}: each line needs tokens, and a layer_kind of {', '.join(KINDS)}")
        if line.precision not in (precision, None):
            raise InputError(f"{profile.source}: was measured in {line.precision}, but the config has {precision}")
    if len({line.tokens for line in lines if line.layer_kind == "layer"}) < 2:
        raise InputError(f"{profile.source}: needs a layer timed at two values of tokens on {node.gpu.name}")
    measured = np.array([sum(line.seconds) for line in lines])
    # An error counts by its share of the whole model's time on that row, so a small embedding decides little.
    sizes = [(line.tp, (line.tokens or 0) * line.micro_batch_size) for line in lines]
    layer = {size: own for size, own, line in zip(sizes, measured, lines, strict=True) if line.layer_kind == "layer"}
    scales = [
        max(own, 1e-9 if line.layer_kind == "layer" else shape.layers * layer.get(size, 1e-9))
        for size, own, line in zip(sizes, measured, lines, strict=True)
    ]

    def errors(logs: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        fitted = _scaled(node, np.exp(logs))
        predicted = [_seconds(fitted, shape, 4 if precision == "fp32" else 2, line) for line in lines]
        return np.concatenate([((predicted - measured) / scales)[chosen], TRUST * logs])

    # The node's own constants come first, so that they cannot make up for a misfit of the link between nodes.
    crosses = np.array([line.tp > node.gpus for line in lines])
    own_lines = ~crosses if not crosses.all() else crosses
    own = least_squares(lambda logs: errors(np.append(logs, 0), own_lines), np.zeros(5), bounds=(-12, 12)).x
    # Waiting for another node can hide other work, but no link passes its rated speed.
    most = -np.log(BETWEEN_SHARE)
    between = least_squares(lambda log: errors(np.append(own, log), crosses), np.zeros(1), bounds=(-12, most)).x
    return _scaled(node, np.exp(np.append(own, between)))


def as_profiled(node: Node, config: Config, model: Architecture) -> Node:
    if config.planner.profile is None:
        return node
    # A profile times the first layer, which has all of the window or none of it.
    timed = shape_of(model)._replace(windowed=1 if model.of_layer(0).sliding_window else 0)
    return calibrate(node, read_profile(config.planner.profile), timed, config.precision)


def _scaled(node: Node, factors: np.ndarray) -> Node:
    products, attention, streaming, bandwidth, latency, between = factors.tolist()
    gpu = dataclasses.replace(
        node.gpu,
        products=node.gpu.products * products,
        attention=node.gpu.attention * attention,
        streaming=node.gpu.streaming * streaming,
    )
    within = Link(node.within.bandwidth * bandwidth, node.within.latency * latency)
    return dataclasses.replace(
        node, gpu=gpu, within=within, between=Link(node.between.bandwidth * between, node.between.latency)
    )


def _seconds(node: Node, shape: Shape, itemsize: int, line: Measurement) -> float:
    [replica] = Network([node] * -(-line.tp // node.gpus)).replicas(np.arange(line.tp).reshape(1, 1, 1, 1, -1))
    layers = LayerCosts(shape, itemsize, recipe_for("none", [node.gpu]), line.tp)
    length = line.tokens or 0
    stage = replica.stages[0]
    tokens = length * line.micro_batch_size
    pairs = float(shape.pairs(np.array(length))) * line.micro_batch_size
    if line.layer_kind == "layer":
        return float(layers.layer(stage, tokens, pairs).sum())
    return float((layers.head if line.layer_kind == "head" else layers.embedding)(stage, tokens).sum())
