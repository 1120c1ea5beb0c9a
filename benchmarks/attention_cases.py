"""The rows that attention is timed on, their useful work, and the right answers for some of their tokens."""

import dataclasses
from pathlib import Path

import lengths
import numpy as np


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    rows: list[np.ndarray]  # The lengths of each row's documents
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def documents(self) -> np.ndarray:
        return np.concatenate(self.rows)

    @property
    def forward_flops(self) -> float:
        """Two products, inside each document at half its square. The backward pass counts as 2.5 times this."""
        return 2 * self.heads * self.head_dim * float((self.documents**2).sum())

    def arrays(self) -> list[np.ndarray]:
        """q, k, v and d_out, each [tokens, heads, head_dim]: eighths as int8, exact in bf16 and quick to send."""
        random, tokens = np.random.default_rng(0), self.documents.sum()
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        return [random.integers(-16, 17, (tokens, n, self.head_dim), np.int8) for n in heads]


def cases(path: Path | None, toy: bool) -> list[Case]:
    """Every packed case has the same count of tokens, so that short rows also fill a GPU and sample many documents."""
    shrink, heads = (256, (2, 1, 16)) if toy else (1, (32, 8, 128))
    drawn = np.maximum(lengths.draw(100_000, 0, path) // shrink, 1)
    packed = [
        Case(f"packed {k}K", _pack(drawn, k * 1024 // shrink, 32 // k), *heads) for k in ([32] if toy else [4, 16, 32])
    ]
    return [*packed, Case("one 16K document", [np.array([16384 // shrink])], *heads)]


def _pack(documents: np.ndarray, row_tokens: int, count: int) -> list[np.ndarray]:
    """Fill rows in order from the documents that fit one, cutting each row's last document short."""
    documents, rows = documents[documents <= row_tokens], []
    if not len(documents):
        raise ValueError(f"no document fits a row of {row_tokens} tokens")
    for _ in range(count):
        taken = np.searchsorted(documents.cumsum(), row_tokens) + 1
        row, documents = documents[:taken].copy(), np.roll(documents, -taken)
        row[-1] -= row.sum() - row_tokens
        rows.append(row)
    return rows


def reference(case: Case, arrays: list[np.ndarray]) -> list[tuple[slice, list[np.ndarray]]]:
    """Some tokens, with their output, dq, dk and dv in the last group of heads.

    The tokens are the last 256 of the longest and of the last document. Only those queries see those keys.
    """
    group, ends, answers = case.heads // case.kv_heads, case.documents.cumsum(), []
    for document in (case.documents.argmax(), -1):
        end, length = ends[document], case.documents[document]
        tail = min(length, 256)
        q, d_out = (arrays[i][end - tail : end, -group:].swapaxes(0, 1) / 8 for i in (0, 3))
        k, v = (arrays[i][end - length : end, -1] / 8 for i in (1, 2))
        scores = np.where(np.tri(tail, length, length - tail, dtype=bool), q @ k.T * case.head_dim**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        out = weights @ v
        d_scores = weights * (d_out @ v.T - (out * d_out).sum(axis=2, keepdims=True)) * case.head_dim**-0.5
        dk, dv = ((a[..., -tail:].mT @ b).sum(0, keepdims=True) for a, b in ((d_scores, q), (weights, d_out)))
        answers.append((slice(end - tail, end), [x.swapaxes(0, 1) for x in (out, d_scores @ k, dk, dv)]))
    return answers
