"""Finds a token that ends the answers, but that a frozen head cannot tell from other tokens.

A base model never saw its chat tokens, so their rows of the head are all alike. Whatever LoRA does to the layers, those
tokens get the same logit: the model cannot learn to write the one that stops it.
"""

import collections
import logging

import jax
import jax.numpy as jnp
import numpy as np

from hotspa_jax.config import Config
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.tokenizer import TokenizerFiles, tokenizer_name
from hotspa_jax.distributed import peers
from hotspa_jax.meshes.home import HomeTensor, Value

log = logging.getLogger("hotspa_jax")
_DOCUMENTS = 256  # sampled
_CANDIDATES = 4
_ALIKE = 0.05  # of the mean distance between the token's row and the others


def warn_of_unlearnable_stop(config: Config, corpus: Corpus, head: Value, home: HomeTensor) -> None:
    """`head` is the frozen [vocab, hidden] table. Every process calls this, though only one stage may keep it."""
    for token in _ending_tokens(corpus):
        counts = [int(_count_twins(table, token, home.shape[0])) for _, table in home.local(head)]
        if twins := max(peers.exchange(sum(counts)).values()):
            tokenizer = TokenizerFiles(tokenizer_name(config)).tokenizer
            name = tokenizer.spell([token]) if tokenizer and token < tokenizer.size else "the token"
            log.warning(
                "%s (id %d) ends the answers, but its row of the model's head is like that of %d other tokens, as in "
                "a base model that never saw it. LoRA freezes the head, so the model cannot learn to stop; start from "
                "the instruction-tuned model, use a template that ends turns with the model's own end token, "
                "or train the tables too, with model.lora.train",
                name,
                token,
                twins,
            )


def _ending_tokens(corpus: Corpus) -> list[int]:
    """The commonest among the last two targets of a document, since a line end may follow the stop token."""
    total = len(corpus.lengths)
    numbers = np.unique(np.arange(_DOCUMENTS) * total // _DOCUMENTS)
    counts: collections.Counter[int] = collections.Counter()
    for ids, trained in zip(corpus.read(numbers), corpus.trained(numbers), strict=True):
        targets = ids[1:] if trained is None else ids[1:][trained[1:]]
        counts.update(set(targets[-2:].tolist()))
    return [token for token, count in counts.most_common(_CANDIDATES) if count >= len(numbers) / 20]


@jax.jit
def _count_twins(head: jax.Array, token: int, vocab: int) -> jax.Array:
    """The rows from `vocab` on are padding."""
    rows = head.astype(jnp.float32)
    # By a mask and not by an index, which works however the rows are split over devices.
    own = jnp.sum(rows * (jnp.arange(len(rows)) == token)[:, None], axis=0)
    distances = jnp.linalg.norm(rows - own, axis=1)
    is_token = jnp.arange(len(rows)) < vocab
    return jnp.sum(distances <= _ALIKE * jnp.mean(distances, where=is_token), where=is_token) - 1
