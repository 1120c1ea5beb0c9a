"""A packed row: documents laid end to end, then padding. It is one micro-batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

NO_TARGET = -1
PLACE = "place"  # the one extra of a row that is only scored: each target's place in its batch, from 1, as int32


class PackedRow(NamedTuple):
    """Each array is [..., tokens]. A slot of padding is a document of one token, with no target."""

    tokens: Any  # int32, as are the next two
    targets: Any  # the next token, or NO_TARGET where none is trained
    positions: Any  # from 0 in each document
    extras: Mapping[str, Any] = {}  # more numbers about the targets, by name

    def at(self, index: Any) -> "PackedRow":
        """Index every array, as to pick one row from a stack of them."""
        return jax.tree.map(lambda field: field[index], self)
