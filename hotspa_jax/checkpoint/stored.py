"""A run folder opened for reading. It takes no lock and writes nothing, so the run may be training."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from hotspa_jax import storage
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.array_folder import MANIFEST
from hotspa_jax.checkpoint.checkpoints import Checkpoint, Checkpoints
from hotspa_jax.checkpoint.tokenizer_copy import check_tokenizer_copy
from hotspa_jax.config import Config
from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.config.run_names import BEST, MARKER, RunName
from hotspa_jax.data.tokenizer import TokenizerFiles, run_tokenizer
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.home import HomeArray, HomeTensor
from hotspa_jax.meshes.layouts import FP32
from hotspa_jax.meshes.placement import factor_mesh
from hotspa_jax.model.decoder import Weights, weight_specs
from hotspa_jax.model.merged import held_as, merged_weight
from hotspa_jax.model.of_run import recorded_architecture
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
TRIES = 3  # at reading a checkpoint before the running job removes it
T = TypeVar("T")


class StoredRun:
    """The newest whole checkpoint of a run, or the one named. Opening it starts no back end.

    In a job, every process opens it.
    """

    def __init__(self, folder: str | Location) -> None:
        self.folder, self._wanted = RunName.parse(folder)
        require_run(self.folder)
        arrays.require_usable(self.folder)
        self.checkpoint = self._find()
        record = self.checkpoint.record
        section = record.config.get("compress")
        compress = CompressConfig.parse(section, str(self.checkpoint.path), ("compress",)) if section else None
        self.architecture = recorded_architecture(record.architecture).under_compression(compress)

    @property
    def step(self) -> int:
        return self.checkpoint.record.step

    @property
    def config(self) -> Config:
        """The config that the checkpoint was written under, but with the folder where it is now."""
        return Config.parse(self.checkpoint.record.config | {"output_dir": self.folder}, str(self.checkpoint.path))

    def tokenizer(self, name: str | None = None) -> TokenizerFiles | None:
        """The run's tokenizer, or the one named. None for a run that was given token ids and has none."""
        try:
            if not name:
                check_tokenizer_copy(self.folder)
            files = TokenizerFiles(name) if name else run_tokenizer(self.folder, self.config)
        except InputError as error:
            hint = "" if name else "; that was the run's tokenizer, and --tokenizer says where it is now"
            raise InputError(f"{error}{hint}") from None
        if files.tokenizer and files.tokenizer.end < self.architecture.vocab_size:
            named = name or self.config.data.tokenizer
            if not named and files.name == "bytes" and self.architecture.vocab_size > 256:
                log.warning(
                    "the run names no tokenizer, so bytes is taken, which has 256 of the model's %d ids; "
                    "if it was trained on input_ids, name theirs with --tokenizer",
                    self.architecture.vocab_size,
                )
            return files
        if name:
            raise InputError(f"--tokenizer: {name} has no tokenizer for the model's {self.architecture.vocab_size} ids")
        return None

    def like(self, names: Iterable[str], device: jax.Device) -> dict[str, jax.ShapeDtypeStruct]:
        """Descriptions of these weights, whole on one device."""
        specs = weight_specs(self.architecture)
        whole = jax.NamedSharding(factor_mesh([device], (1,)), jax.P())
        return {
            name: jax.ShapeDtypeStruct(specs[name].shape, specs[name].working_dtype(FP32), sharding=whole)
            for name in names
        }

    def weights(self, like: Mapping[str, jax.ShapeDtypeStruct | HomeTensor]) -> Weights:
        """The weights that `like` names, in its shardings."""
        return self.reading(lambda checkpoint: checkpoint.read({"weights": dict(like)})["weights"])

    def kept_arrays(self, name: str, like: Any) -> Any:
        """Those of `RunFolder.keep_arrays`."""
        return Checkpoints(self.folder).read_kept(name, like)

    def merged(self, checkpoint: Checkpoint, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        """The weights of `architecture.as_merged` on the host, one at a time. Use it inside `reading`."""
        for name in weight_specs(self.architecture.as_merged):
            yield name, self.merged_weight(checkpoint, name, dtype)

    def merged_weight(self, checkpoint: Checkpoint, name: str, dtype: np.dtype) -> np.ndarray:
        model = self.architecture
        like = self.like(held_as(model, name), jax.local_devices(backend="cpu")[0])
        held = jax.device_get(checkpoint.read({"weights": like})["weights"])
        share = self.pruned_share(checkpoint)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller sees what is not finite
            if list(held) == [name] and not weight_specs(model)[name].compressed:
                return held[name].astype(dtype, copy=False)
            weight = np.empty(weight_specs(model.as_merged)[name].shape, dtype)
            for layer in range(len(weight)):
                weight[layer] = merged_weight(model, name, {own: stack[layer] for own, stack in held.items()}, share)
            return weight

    def layer(self, checkpoint: Checkpoint, number: int) -> dict[str, np.ndarray]:
        """One layer's weights as the run holds them, on the host."""
        stacks = [name for name in weight_specs(self.architecture) if name.startswith("layers.")]
        home = {}
        for name, like in self.like(stacks, jax.local_devices(backend="cpu")[0]).items():
            array = HomeArray((1, *like.shape[1:]), like.dtype, like.sharding, (0,), first_layer=number)
            home[name] = HomeTensor(like.shape, like.dtype, (array,))
        return {name: np.asarray(x)[0] for name, x in checkpoint.read({"weights": home})["weights"].items()}

    def pruned_share(self, checkpoint: Checkpoint) -> float:
        compress = self.architecture.compress
        return compress.share_after(checkpoint.record.step, checkpoint.record.steps) if compress else 0.0

    def reading(self, read: Callable[[Checkpoint], T]) -> T:
        """Return `read(checkpoint)`. If the running job removes that checkpoint meanwhile, retry with its newest."""
        for _ in range(TRIES if peers.count() == 1 else 1):
            if not self.checkpoint.exists() and peers.count() == 1:
                self.checkpoint = self._find()
            try:
                result = read(self.checkpoint)
            except Exception:
                if self.checkpoint.exists():
                    raise
            else:
                if self.checkpoint.exists():
                    return result
        raise RunError(f"the job in {self.folder} removes checkpoints before they are read; raise checkpoint.keep")

    def _find(self) -> Checkpoint:
        if self._wanted is None:
            return self._newest()
        checkpoints = Checkpoints(self.folder)
        steps = peers.from_process_0(checkpoints.steps)
        step = self._wanted
        if step == BEST:
            step = next((step for step in self._newest().best.steps if step in steps), BEST)
        if isinstance(step, str):
            raise InputError(f"{self.folder} has no best checkpoint; a run keeps one under checkpoint.keep_best")
        if step not in steps:
            kept = ", ".join(map(str, reversed(steps))) or "none"
            raise InputError(f"{self.folder} has no checkpoint of step {step}; the steps that it keeps are: {kept}")
        if isinstance(found := checkpoints.open(step), str):
            raise InputError(f"the checkpoint {checkpoints.path(step)} is damaged ({found})")
        return found

    def _newest(self) -> Checkpoint:
        checkpoints = Checkpoints(self.folder)
        while True:
            steps = checkpoints.steps()
            try:
                newest, damaged = checkpoints.newest()
                break
            except InputError:
                if peers.count() > 1 or checkpoints.steps() == steps:  # otherwise they were removed, not damaged
                    raise
        if newest is None:
            raise InputError(f"{self.folder} has no checkpoint yet; a run writes one every checkpoint.every steps")
        for step, damage in damaged.items():
            path = checkpoints.path(step)
            log.warning("the checkpoint %s is damaged (%s); using step %d", path, damage, newest.record.step)
        if newest.health.unhealthy_since:
            log.warning("%s", checkpoints.unhealthy(newest.record.step, newest.health))
        return newest


def require_run(folder: Location) -> None:
    try:
        if (folder / MARKER).exists() or Checkpoints(folder).steps():
            return
        if not folder.is_dir():
            problem = "it is a file" if folder.exists() else "it does not exist"
        elif (folder / MANIFEST).exists():
            problem = "it is one checkpoint, which is read only where its run put it, in RUN/checkpoints"
        elif runs := storage.matches(folder, f"*/{MARKER}"):
            problem = f"did you mean {runs[0].parent}?"
        else:
            problem = f"it has no {MARKER}"
    except OSError as error:
        problem = error.strerror or str(error)
    raise InputError(f"{folder} is not a run's output_dir: {problem}")
