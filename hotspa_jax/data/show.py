"""Prints documents as they are trained, for `hotspa data --show`."""

import itertools
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.framing import Tokenizer

OPEN = "[["
CLOSE = "]]"


def shown_documents(corpus: Corpus, tokenizer: Tokenizer | None, count: int) -> Iterator[Text]:
    """The first documents in file order, each with a heading. A mixture's sources take turns."""
    numbers = corpus.mixture.numbers(0, min(count, len(corpus.lengths)), seed=None)
    for number in numbers:
        (ids,) = corpus.read([number])
        (trained,) = corpus.trained([number])
        targets = np.ones(len(ids), bool) if trained is None else trained.copy()
        targets[0] = False
        if corpus.columns:  # of a prompt, only the completions are trained
            targets[:] = False
        yield Text(f"\n{corpus.place(number)} (length {len(ids):,}, {targets.sum():,} trained)", "bold")
        yield _marked(ids, targets, tokenizer)


def _marked(ids: np.ndarray, targets: np.ndarray, tokenizer: Tokenizer | None) -> Text:
    """Ids that the tokenizer cannot spell are shown as numbers."""
    text = Text()
    edges = [0, *(np.flatnonzero(np.diff(targets)) + 1), len(ids)]
    for start, stop in itertools.pairwise(edges):
        if tokenizer and ids.max() < tokenizer.size:
            # A token's text may depend on the one before it, as its leading space does.
            context = max(start - 1, 0)
            words = tokenizer.spell(ids[context:stop])
            words = words.removeprefix(tokenizer.spell(ids[context:start]))
        else:
            words = (" " if start else "") + " ".join(map(str, ids[start:stop]))
        words = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in words)
        if targets[start]:
            text.append(f"{OPEN}{words}{CLOSE}", "green")
        else:
            text.append(words)
    return text
