"""Copies of the metrics for TensorBoard and for Weights & Biases. Neither can stop a run."""

import importlib.util
import json
import logging
import os
import secrets
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from hotspa_jax import storage
from hotspa_jax.config import Config
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError
from hotspa_jax.monitor.metrics import Metrics
from hotspa_jax.storage.appended import PART_BYTES

log = logging.getLogger("hotspa_jax")
WANDB_SECONDS = 60  # the longest wait for its server, at the start and at the end
EVENT_FILE_BYTES = PART_BYTES // 2  # in a bucket; TensorBoard would not find a file's later parts
SECTIONS = {
    **dict.fromkeys(("seconds", "tokens_per_second", "mfu", "padding", "compiles"), "speed"),
    **dict.fromkeys(("reduce_seconds", "update_seconds", "state_bytes", "peak_memory_bytes"), "speed"),
}


class Board(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class Dashboards:
    """The dashboards that the config asks for, on the process that `leads`. Each opens at its first step."""

    def __init__(self, config: Config, leads: bool) -> None:
        self._config = config
        self._wanted: dict[str, Callable[[Config, int], Board]] = {}
        self._open: dict[str, Board] = {}
        self._has_written = False
        if leads and config.watch.tensorboard:
            self._wanted["TensorBoard"] = TensorBoard
        if leads and config.watch.wandb_project:
            if not importlib.util.find_spec("wandb"):
                raise InputError(
                    'watch.wandb_project needs the extra wandb; run pip install ".[wandb]" in a clone of hotspa-jax'
                )
            self._wanted["Weights & Biases"] = WandB

    def write(self, metrics: Metrics) -> None:
        """Send a step's metrics. Every process calls this."""
        if self._has_written:
            self._write(metrics)
            return
        self._has_written = True
        with watchdog.paused("opening the dashboards"):  # which imports their libraries, and may call a server
            self._write(metrics)
            peers.exchange()

    def _write(self, metrics: Metrics) -> None:
        step = metrics["step"]
        for name, board in list(self._wanted.items()):
            try:
                if name not in self._open:
                    self._open[name] = board(self._config, step)
                self._open[name].write(step, scalars(metrics))
            except Exception as error:
                del self._wanted[name]
                log.warning("%s failed at step %d (%s); training goes on without it", name, step, error)

    def close(self) -> None:
        while self._open:
            name, board = self._open.popitem()
            try:
                board.close()
            except Exception as error:
                log.warning("%s may lack the last steps (%s); metrics.jsonl has them all", name, error)


def scalars(metrics: Metrics) -> dict[str, float]:
    """A step's numbers under names such as `train/loss`. Both dashboards group charts by the first part."""
    values = {}
    for key, value in (metrics | {"tokens_per_second": metrics["tokens"] / metrics["seconds"]}).items():
        section = "eval" if key.startswith("eval_") else SECTIONS.get(key, "train")
        values[f"{section}/{key.removeprefix('eval_')}"] = value
    for bucket in metrics["buckets"]:
        values |= {f"bucket_{bucket['max_len']}/{key}": value for key, value in bucket.items() if key != "max_len"}
    del values["train/step"]
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}


class TensorBoard:
    """Appends to an event file directly: `SummaryWriter` blocks for ever once a full disk has ended its thread."""

    def __init__(self, config: Config, step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = config.output_dir / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        self._begin_file()
        # Readers take the files in the order of their names, and drop what earlier ones hold from a START's step on.
        self._append(step=step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        if isinstance(self._folder, storage.Address) and self._size > EVENT_FILE_BYTES:
            self._file.close()
            self._begin_file()
        self._append(step=step, summary={"value": [{"tag": name, "simple_value": x} for name, x in values.items()]})

    def close(self) -> None:
        self._file.close()

    def _begin_file(self) -> None:
        self._file = storage.appended_file(self._folder / f"events.out.tfevents.{time.time_ns()}")
        self._size = 0
        self._append(file_version="brain.Event:2")

    def _append(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._file.append(record)
        self._size += len(record)


class WandB:
    """One W&B run for all the jobs of a run. It cannot take a step back, so a step that runs again is not sent."""

    def __init__(self, config: Config, step: int) -> None:
        import wandb

        self._path = config.output_dir / "wandb" / "sent.json"
        self._is_in_bucket = isinstance(self._path, storage.Address)
        self._path.parent.mkdir(exist_ok=True)
        sent: dict[str, Any] = {"id": secrets.token_hex(8), "step": 0}
        if step > 1 and self._path.exists():
            sent = json.loads(self._path.read_bytes())
        waits = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), WANDB_SECONDS)
        self._run = wandb.init(
            project=config.watch.wandb_project,
            id=sent["id"],
            name=os.environ.get("WANDB_NAME") or config.output_dir.resolve().name,
            dir=None if self._is_in_bucket else str(config.output_dir),
            config=config.model_dump(mode="json"),
            resume="allow",
            allow_val_change=True,
            reinit="create_new",  # the caller may have a W&B run of its own
            settings=wandb.Settings(console="off", **waits),
        )
        # The server knows best what reached it, but an offline run has none to ask.
        self._sent = self._run.step - 1 if self._run.resumed else sent["step"]
        self._is_noted = False

    def write(self, step: int, values: dict[str, float]) -> None:
        if step > self._sent:
            self._run.log(values, step=step, commit=True)
            if not (self._is_in_bucket and self._is_noted):  # a request would hold up each step
                self._note(step)
            self._sent = step

    def close(self) -> None:
        self._run.finish(exit_code=int(sys.exception() is not None))
        self._note(self._sent)

    def _note(self, step: int) -> None:
        storage.replace_file(self._path, json.dumps({"id": self._run.id, "step": step}))
        self._is_noted = True
