"""A `Decoding` and its master weights without a Trainer, and the greedy tokens of the plain model."""

import dataclasses

import jax
import numpy as np

from hotspa_jax.config import BucketConfig, DataConfig
from hotspa_jax.decoding import engine, layout, sizes
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.decoder import assemble
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.spec import DTYPES, StepSpec

# Small enough that prompts take several calls, attention several turns, and samples wait for places.
SMALL = dataclasses.replace(sizes.CPU, batches=(4,), pieces=3, piece_tokens=4, keys_per_turn=8)
STACKED = dataclasses.replace(sizes.GPU, batches=(4,), pieces=3, piece_tokens=4, keys_per_turn=8)
SETTINGS = {"group": 1, "max_tokens": 8, "temperature": 0.0, "top_k": None, "stop_ids": (), "seed": 0, "step": 0}


def spec_of(model, devices, bucket=None, precision="fp32"):
    hardware = Hardware.by_datasheet(jax.devices("cpu")[:devices], (0,) * devices)
    buckets = resolve_buckets([BucketConfig(max_len=16, **(bucket or {}))], devices, model)
    return StepSpec(model, DTYPES[precision], "portable", buckets, DataConfig(batch_documents=4), hardware)


def sampler(monkeypatch, spec, weights, shapes=SMALL, strategy=None):
    """`Decoding.sample` on these weights, under the strategy of that name. It gives lists of tokens."""
    with monkeypatch.context() as patch:
        patch.setattr(sizes, "CPU", shapes)
        if strategy:
            chosen = {str(s): s for s in layout.strategies(spec.model, len(spec.hardware.devices))}[strategy]
            patch.setattr(layout, "strategies", lambda *_: [chosen])
        decoding = engine.Decoding(spec)
    master = {name: tensor.fill(np.asarray(weights[name]).__getitem__) for name, tensor in spec.home_tensors.items()}

    def sample(prompts, **settings):
        groups = decoding.sample(master, prompts, **SETTINGS | settings)
        return [[completion.tokens.tolist() for completion in group] for group in groups]

    sample.decoding = decoding
    sample.master = master
    return sample


def assert_greedy(model, weights, prompts, groups, tolerance=1e-4):
    """Each token must have the largest logit when the whole sequence runs with no cache."""
    pairs = [(prompt, tokens) for prompt, group in zip(prompts, groups, strict=True) for tokens in group]
    longest = max(len(prompt) + len(tokens) for prompt, tokens in pairs)
    whole = np.array([np.pad([*prompt, *tokens], (0, longest - len(prompt) - len(tokens))) for prompt, tokens in pairs])
    logits = np.asarray(jax.jit(lambda weights, whole: assemble(model, weights)(whole))(weights, whole))
    for own, (prompt, tokens) in zip(logits, pairs, strict=True):
        before = own[len(prompt) - 1 :][: len(tokens)]
        np.testing.assert_allclose(before[range(len(tokens)), tokens], before.max(axis=1), atol=tolerance)
