"""Weights and a cache on the devices, and the two things that are done with them: prefill, and a step of decoding."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from hotspa_jax.decoding.programs import DecodingPrograms, Shape, Working, upload
from hotspa_jax.decoding.request import Request
from hotspa_jax.decoding.sampling import NOT_FINITE, Sampling, draw_key
from hotspa_jax.decoding.scheduler import Piece, Sample
from hotspa_jax.decoding.shard import FIELDS
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import RunError

HIGHEST_TEMPERATURE = 1e30  # fp32 holds it, and none higher would draw differently


class Session:
    """Its cache has at least `places`. Its methods take a list for each replica."""

    def __init__(self, programs: DecodingPrograms, weights: Working, places: int) -> None:
        programs.compile(weights, places)
        self._programs = programs
        self._weights = weights
        self._caches = [programs.empty_cache() for _ in weights.blocks]

    def prefill(self, samples: Sequence[Sequence[Sample]], start: int = 0) -> None:
        """Put these samples' prompts in the cache, from the position `start` on."""
        shape = self._programs.prefill
        pieces = [[piece for sample in own for piece in sample.prompt_pieces(start, shape.width)] for own in samples]
        for first in range(0, max(map(len, pieces)), shape.pieces):
            self._forward([own[first : first + shape.pieces] for own in pieces], shape).block_until_ready()
            watchdog.reached("generating")  # the timeout is for one call, however many follow

    def decode(self, samples: Sequence[Sequence[Sample]], request: Request) -> None:
        """Add a token to each sample."""
        programs = self._programs
        shape = Shape(programs.batch_for(max(map(len, samples))), width=1)
        x = self._forward([[sample.next_piece() for sample in own] for own in samples], shape)

        keys = np.zeros((len(samples), shape.pieces, 2), np.int32)
        for replica, own in enumerate(samples):
            for number, sample in enumerate(own):
                keys[replica, number] = draw_key(sample.key, len(sample.tokens))
        sampling = Sampling(
            temperature=upload(np.float32(min(request.temperature, HIGHEST_TEMPERATURE)), programs.replicated),
            top_k=upload(np.int32(min(request.top_k or 0, programs.model.vocab_size)), programs.replicated),
        )
        drawn = programs.draw[shape](self._weights.ends, x, upload(keys, programs.by_replica), sampling)

        for own, tokens in zip(samples, np.asarray(drawn).tolist(), strict=True):
            if NOT_FINITE in tokens[: len(own)]:  # the rest are padding's
                raise RunError("the model's logits are not finite; its weights are damaged or overflow its precision")
            for sample, token in zip(own, tokens, strict=False):
                sample.tokens.append(token)
        watchdog.reached("generating")

    def _forward(self, pieces: Sequence[Sequence[Piece]], shape: Shape) -> Array:
        """Run the pieces through the layers, which put their keys and values in the cache."""
        laid = np.zeros((len(pieces), shape.pieces, FIELDS + shape.width), np.int32)  # one array, for one upload
        for replica, own in enumerate(pieces):
            for number, (piece, tokens) in enumerate(own):
                laid[replica, number, : FIELDS + len(tokens)] = *piece, *tokens
        table = upload(laid, self._programs.by_replica)

        weights = self._weights
        x = self._programs.embed[shape](weights.ends, table)
        for n, (block, first_layer) in enumerate(zip(weights.blocks, weights.first_layers, strict=True)):
            x, self._caches[n] = self._programs.layers[shape](x, self._caches[n], block, first_layer, table)
        return x
