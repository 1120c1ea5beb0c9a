"""Each answer's log-probability under DPO's reference. They are computed once, and stored in the run folder."""

import io
import logging
import zipfile
from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console

from hotspa_jax import storage
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.distributed import peers
from hotspa_jax.errors import RunError
from hotspa_jax.objectives.policy import Policy

log = logging.getLogger("hotspa_jax")
FILE = "reference.npz"  # `format`, and for each corpus's digest [documents] of fp64, with NaN where none is known
FORMAT = 1


def summed_logprobs(policy: Policy, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
    return np.array([own.sum(dtype=np.float64) for own in policy.logprobs(corpus, documents)])


class ReferenceSums:
    def __init__(self, folder: storage.Location) -> None:
        self._path = folder / FILE
        self._tables: dict[str, np.ndarray] = {}

    def of(self, policy: Policy, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        """Those that `fill` did not expect, as in a batch of the caller's own, are computed now."""
        table = self._tables.get(corpus.digest)
        if table is None or np.isnan(table[documents]).any():
            return summed_logprobs(policy.reference(), corpus, documents)
        return table[documents]

    def fill(self, policy: Policy, expected: Sequence[tuple[Corpus, Iterable[Batch]]], console: Console) -> None:
        """Compute what is missing in the batches that will run, so that a first step's margins are exactly 0."""
        resumes = policy.steps_done > 0  # or else a file is that of an earlier start, perhaps from other weights
        with peers.together():
            stored = self._read() if resumes else {}
        tables = {corpus.digest: np.full(len(corpus.lengths), np.nan) for corpus, _ in expected} | stored
        reference = None
        for corpus, batches in expected:
            table = tables[corpus.digest]
            unknown = int(np.isnan(table).sum())
            for batch in batches:
                if not unknown:
                    break
                documents = corpus.documents_of(np.array(list(dict.fromkeys(batch.numbers))))
                documents = documents[np.isnan(table[documents])]
                if len(documents):
                    if reference is None:
                        console.print(f"Scoring the run's pairs with the reference into {self._path}")
                        reference = policy.reference()
                    table[documents] = summed_logprobs(reference, corpus, documents)
                    unknown -= len(documents)
        self._tables = tables
        if reference or not resumes:
            peers.from_process_0(self._write)
        policy.start.forget()

    def _read(self) -> dict[str, np.ndarray]:
        try:
            with np.load(io.BytesIO(self._path.read_bytes())) as file:
                tables = dict(file)
            version = int(tables.pop("format"))
        except FileNotFoundError:
            return {}
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:  # the archive has checksums
            log.warning("%s is damaged (%s), so it is computed again from the reference's weights", self._path, error)
            return {}
        storage.check_format(version, FORMAT, self._path)
        return tables

    def _write(self) -> None:
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, format=np.array(FORMAT), **self._tables)
        try:
            storage.replace_file(self._path, content.getvalue())
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}") from None
