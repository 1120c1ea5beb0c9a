"""Reads a run's folder, which a job may be writing, into columns."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from hotspa_jax import storage
from hotspa_jax.checkpoint.array_folder import FORMAT, MANIFEST
from hotspa_jax.checkpoint.metrics_log import METRICS, MetricsLog
from hotspa_jax.errors import InputError
from hotspa_jax.model.quantized import weights_in
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
BLOCK_BYTES = 2**24
NOT_FINITE = re.compile(rb": ?(NaN|-?Infinity)\b")  # as Python's json writes them, though a run writes null
STEP_FIELDS = (
    *("step", "loss", "grad_norm", "lr", "loss_scale", "eval_loss", "eval_targets", "tokens", "targets", "padding"),
    *("seconds", "reduce_seconds", "update_seconds", "compiles", "state_bytes", "mfu", "peak_memory_bytes"),
    *("aux_loss", "expert_load", "reward", "eval_reward", "kl", "judge/unreadable"),
    *("rewards/margins", "rewards/accuracies", "eval_rewards/margins", "eval_rewards/accuracies"),
    *("completions/mean_length", "completions/clipped_ratio", "time"),
)
BUCKET_FIELDS = ("max_len", "documents", "seconds", "switch_seconds", "idle")
BUCKET = pa.struct([*((name, pa.float64()) for name in BUCKET_FIELDS), ("strategy", pa.string())])
SCHEMA = pa.schema(
    [*((name, pa.float64()) for name in STEP_FIELDS), ("skipped", pa.bool_()), ("buckets", pa.list_(BUCKET))]
)

Columns = dict[str, np.ndarray]  # NaN where a value is absent or not finite


@dataclasses.dataclass(frozen=True)
class History:
    steps: Columns  # an entry for each step, in order
    buckets: Columns  # an entry for each bucket of each step; `step_index` and `strategy` index the other two fields
    strategies: list[str]


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a checkpoint says of its run."""

    step: int
    steps: int
    weights: int
    config: dict[str, Any]
    architecture: dict[str, Any]


def read_history(folder: Location) -> History:
    path = folder / METRICS
    try:
        table = _read(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; RUN_DIR is a run's output_dir") from None
    if not len(table):
        raise InputError(f"{path} holds no step yet")
    step = _numbers(table["step"])
    if (np.diff(step) <= 0).any():  # a job resumed while we read, so each step's last line counts
        table = table.take(len(step) - 1 - np.unique(step[::-1], return_index=True)[1])
    entries = pc.list_flatten(table["buckets"])
    strategies = pc.struct_field(entries, "strategy").combine_chunks().dictionary_encode()
    buckets = {name: _numbers(pc.struct_field(entries, name)) for name in BUCKET_FIELDS}
    buckets["step_index"] = pc.list_parent_indices(table["buckets"]).to_numpy()
    buckets["strategy"] = _numbers(strategies.indices)
    steps = {name: _numbers(table[name]) for name in (*STEP_FIELDS, "skipped")}
    return History(steps, buckets, strategies.dictionary.to_pylist())


def read_steps(folder: Location, numbers: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Read the whole records of a few timed steps. The columns leave out their timelines, which are large."""
    wanted = re.compile(rf'"step": ?({"|".join(map(str, numbers))})\b'.encode())
    records = {}
    with contextlib.suppress(OSError), storage.appended_file(folder / METRICS).open() as file:
        for line in file:
            if b'"timeline"' in line and (found := wanted.search(line)):
                with contextlib.suppress(ValueError):  # the job is writing it
                    records[int(found[1])] = json.loads(line)
    return records


def read_setup(folder: Location) -> Setup | None:
    """Read the run's setup from the newest checkpoint that can be read, and check the metrics against it.

    The job may remove a checkpoint at any moment.
    """
    for path in reversed(storage.matches(folder, f"checkpoints/step-*[0-9]/{MANIFEST}")):
        try:
            record = json.loads(path.read_bytes())
            storage.check_format(record["format"], FORMAT, path)
            if not storage.is_intact(record):
                log.warning("%s fails its checksum, so the setup that the report shows may be wrong", path)
            MetricsLog(folder).check(record["step"], record.get("metrics"))
            arrays = {name: text.split("[") for name, text in record["arrays"].items() if name.startswith("weights.")}
            weights = sum(weights_in(name, json.loads(f"[{shape}"), dtype) for name, (dtype, shape) in arrays.items())
            return Setup(record["step"], record["steps"], weights, record["config"], record["architecture"])
        except InputError:
            raise
        except FileNotFoundError:
            continue
        except (OSError, ValueError, LookupError, TypeError):
            log.warning("%s is damaged, and is passed over", path)
    return None


def _read(path: Location) -> pa.Table:
    tables = [SCHEMA.empty_table()]
    number = 1
    with storage.appended_file(path).open() as file:
        while lines := file.readlines(BLOCK_BYTES):
            unfinished = [] if lines[-1].endswith(b"\n") else [lines.pop()]
            tables += _parse(lines, path, number)
            number += len(lines)
            if unfinished:
                with contextlib.suppress(InputError):
                    tables += _parse(unfinished, path, number)
                break
    return pa.concat_tables(tables)


def _parse(lines: list[bytes], path: Location, number: int) -> list[pa.Table]:
    """Parse `lines`, which start at line `number`. Arrow does not say where an error is, so halving finds it."""
    text = b"".join(lines).removeprefix(b"\xef\xbb\xbf").strip()
    if not text:
        return []
    options = pyarrow.json.ParseOptions(explicit_schema=SCHEMA, unexpected_field_behavior="ignore")
    problem = "it does not start with {"
    try:
        if text.startswith(b"{"):
            table = pyarrow.json.read_json(pa.BufferReader(text), parse_options=options)
            table.validate(full=True)
            if not np.isnan(_numbers(table["step"])).any():
                return [table]
            problem = "it has no step"
    except pa.ArrowInvalid as error:
        if NOT_FINITE.search(text):
            return _parse([NOT_FINITE.sub(b": null", line) for line in lines], path, number)
        problem = str(error).removesuffix(" in row 0")
    if len(lines) == 1:
        raise InputError(f"{path}, line {number}: not a step's metrics ({problem}): {text!r:.60}")
    half = len(lines) // 2
    return _parse(lines[:half], path, number) + _parse(lines[half:], path, number + half)


def _numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)
