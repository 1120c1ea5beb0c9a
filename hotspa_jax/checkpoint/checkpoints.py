"""A run's checkpoints: which there are, whether one is whole, and how one goes at once."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from hotspa_jax import storage
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.array_folder import MANIFEST, STATE, inspect, reader_of
from hotspa_jax.checkpoint.best import Best
from hotspa_jax.checkpoint.health import Health
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.home import Index
from hotspa_jax.storage import Address, Location

log = logging.getLogger("hotspa_jax")
FROZEN = "frozen"  # the folder, beside the checkpoints, of the weights that are not trained
DAMAGED_MANIFEST = "checkpoint.damaged"  # in a bucket, where a folder cannot be renamed


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint holds beside its arrays."""

    step: int
    steps: int  # of the whole run
    position: int  # in the stream of documents
    digest: str  # of the corpus
    config: dict[str, Any]
    architecture: dict[str, Any]
    arrays: dict[str, str]
    loss_scale: dict[str, Any] | None = None  # in fp16
    health: dict[str, Any] | None = None
    metrics: list[int] | None = None  # the bytes and CRC-32 of metrics.jsonl, up to this step
    generation: dict[str, Any] | None = None  # the settings of model.from_pretrained, for an export
    data_rules: int | None = None  # by which the run reads its data; None in a checkpoint of the first release
    last_counts: list[list[float]] | None = None  # of the layers, such as the tokens that chose each expert
    best: dict[str, Any] | None = None  # under checkpoint.keep_best
    origin: dict[str, Any] | None = None  # the earlier run that this one began from
    frozen: str | None = None  # the `id` of the folder of frozen weights, where they are not in this one
    state: str = STATE  # the subfolder of its arrays

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Record":
        return cls(**{field.name: manifest[field.name] for field in dataclasses.fields(cls) if field.name in manifest})


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Location
    record: Record
    frozen: Mapping[str, arrays.Reader] = dataclasses.field(default_factory=dict)  # by the name of each such array

    def read(self, like: Any) -> Any:
        """Read any part of the state, such as `{"weights": ...}`, given as ShapeDtypeStructs or HomeTensors."""
        return arrays.read(like, self._reader, self.frozen)

    def box(self, name: str, index: Index) -> np.ndarray:
        """A part of one array on the host, in its stored type."""
        return self.frozen.get(name, self._reader).box(name, index)

    @functools.cached_property
    def _reader(self) -> arrays.Reader:
        return arrays.Reader(self.path / self.record.state)

    def exists(self) -> bool:
        """A running job removes its old checkpoints."""
        return (self.path / MANIFEST).exists()

    @property
    def best(self) -> Best:
        return Best(**self.record.best or {})

    @property
    def health(self) -> Health:
        """An older version stored none."""
        return Health(**self.record.health or {"untried_checkpoint": self.record.step})


class Checkpoints:
    def __init__(self, output_dir: Location) -> None:
        self.folder = output_dir / "checkpoints"
        self._unremovable: set[int] = set()

    def path(self, step: int) -> Location:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, newest first."""
        return [step for step in self._folders() if not self._is_in_bucket or (self.path(step) / MANIFEST).exists()]

    def manifests(self) -> list[dict[str, Any]]:
        """Those that can be read, newest first. This is cheap, and checks no other file; `newest` does."""
        found = []
        for step in self.steps():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if storage.is_intact(manifest := json.loads((self.path(step) / MANIFEST).read_bytes())):
                    found.append(manifest)
        return found

    def newest(self) -> tuple[Checkpoint | None, dict[int, str]]:
        """The newest whole checkpoint, and what is wrong with each newer one. Every process calls this."""
        damaged: dict[int, str] = {}
        for step in peers.from_process_0(self.steps):
            found = self.open(step)
            if isinstance(found, Checkpoint):
                return found, damaged
            damaged[step] = found
        if damaged:
            raise InputError(
                f"every checkpoint in {self.folder} is damaged; restore one, or choose another output_dir to start "
                f"over ({'; '.join(f'{self.path(step).name}: {damage}' for step, damage in damaged.items())})"
            )
        return None, damaged

    def open(self, step: int) -> Checkpoint | str:
        """The checkpoint, or what is wrong with it. Every process calls this."""
        manifest, damage = inspect(self.path(step))
        if damage:
            return damage
        if manifest.get("step") != step:
            return f"{MANIFEST} has changed"
        record = Record.of(manifest)
        if not record.frozen:
            return Checkpoint(self.path(step), record)
        frozen, damage = inspect(self.folder / FROZEN)
        if damage or frozen["id"] != record.frozen:
            return f"its frozen weights, in {self.folder / FROZEN}: {damage or 'they are those of another run'}"
        reader = reader_of(self.folder / FROZEN, frozen)
        return Checkpoint(self.path(step), record, dict.fromkeys(frozen["arrays"], reader))

    def read_kept(self, name: str, like: Any) -> Any:
        """Arrays that the run wrote once, under this name. Every process calls this."""
        manifest, damage = inspect(self.folder / name)
        if damage:
            raise InputError(f"{self.folder / name} is missing or damaged ({damage}); restore it")
        with peers.together():
            return arrays.read(like, reader_of(self.folder / name, manifest))

    def remove_old(self, keep: int, spared: Collection[int | None]) -> None:
        """Leave the newest `keep`, and the steps `spared`. No save may be in flight."""
        with contextlib.suppress(RunError):  # the store is out of reach, and the next save tries again
            for step in self.steps()[keep:]:
                if step in spared or step in self._unremovable:
                    continue
                try:
                    self._withdraw(self.path(step))
                except OSError as error:
                    self._unremovable.add(step)
                    log.warning("cannot remove the old checkpoint %s: %s", self.path(step), error.strerror)
            self.remove_partial()

    def unhealthy(self, step: int, health: Health) -> str:
        """The warning for a checkpoint that follows unhealthy steps."""
        return (
            f"the checkpoint of step {step} may have diverged: since step {health.unhealthy_since} the loss has been "
            f"far above its usual level, or the gradient not finite; {self.recovery_advice(health)}"
        )

    def recovery_advice(self, health: Health) -> str:
        """Tell the owner of a run that is not healthy what to do."""
        step = health.healthy_checkpoint
        if step is None or step not in self.steps():
            return "no checkpoint is known to be healthy, so to start over choose another output_dir"
        return (
            f"the last healthy checkpoint, {self.path(step)}, is kept; to go back to it, remove the later ones "
            "from that folder and run again, perhaps with a lower optimizer.lr"
        )

    def remove_partial(self) -> None:
        """Remove what is left of saves and removals that did not end."""
        if not self._is_in_bucket:
            partial = storage.matches(self.folder, "*.partial*")
        else:
            folders = map(self.path, self._folders())
            partial = [path for path in folders if not any((path / x).exists() for x in (MANIFEST, DAMAGED_MANIFEST))]
        for path in partial:
            storage.remove_folder(path)

    def set_aside(self, steps: Iterable[int]) -> None:
        """Free these steps' names, but keep the files: the fault may have been the file system's."""
        for path in map(self.path, steps):
            if self._is_in_bucket:
                storage.rename(path / MANIFEST, path / DAMAGED_MANIFEST)
            else:
                storage.remove_folder(path.with_suffix(".damaged"))
                storage.rename(path, path.with_suffix(".damaged"))

    def _withdraw(self, path: Location) -> None:
        """Make a checkpoint a partial one, so that a crash leaves no half of it that counts."""
        if self._is_in_bucket:
            (path / DAMAGED_MANIFEST).unlink(missing_ok=True)
            (path / MANIFEST).unlink()
        else:
            storage.rename(path, storage.staging(path))

    def _folders(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in storage.matches(self.folder, "step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    @property
    def _is_in_bucket(self) -> bool:
        return isinstance(self.folder, Address)
