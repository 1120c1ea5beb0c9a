"""A job's hold on its run folder, from the checks at the start to the last checkpoint."""

import contextlib
import dataclasses
import functools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from hotspa_jax import storage
from hotspa_jax.checkpoint import arrays, compile_cache, resume
from hotspa_jax.checkpoint.array_folder import Draft
from hotspa_jax.checkpoint.best import Best
from hotspa_jax.checkpoint.checkpoints import FROZEN, Checkpoint, Checkpoints, Record
from hotspa_jax.checkpoint.first_state import EarlierRun
from hotspa_jax.checkpoint.folder import FolderLock
from hotspa_jax.checkpoint.health import Health
from hotspa_jax.checkpoint.metrics_log import MetricsLog
from hotspa_jax.checkpoint.origin import Origin, resolve_model
from hotspa_jax.checkpoint.saving import FINISHES_AT_EXIT, Contents, Save, finish_saves
from hotspa_jax.checkpoint.starts import Start, add_start
from hotspa_jax.checkpoint.tokenizer_copy import write_tokenizer_copy
from hotspa_jax.config import Config
from hotspa_jax.config.run_names import MARKER
from hotspa_jax.data.corpus import Corpus, cache_dir_of, written_by
from hotspa_jax.data.sources import find_sources
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.restarts import earlier_failures
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.model.generation_config import generation_settings
from hotspa_jax.step.balance import Balance
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.scaling import LossScale
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
POLL_SECONDS = 0.5  # for news of a save that failed on another process
LOCK_SECONDS = 180  # that a restart waits for the lock: a host that is cut off keeps it 25 s, and NFS then 90 s more


class RunFolder:
    """The output folder of a training job: its lock, its checkpoints, its log of metrics and its compile cache.

    Every process makes the same calls, and gets the same errors. Process 0 holds the lock and writes the log.

    A start calls `model`, and inside `opening` calls `check_corpus` and `restore`. Each step calls `reacquire`
    and `log`, and some `save`. `wait` and `release` end the job's hold, and a later step takes it again.
    """

    _architecture: dict[str, Any]  # from `opening`, as are the next two
    _frozen_names: set[str]  # of the arrays that training does not change
    _damaged: dict[int, str]  # the faults of the checkpoints that are newer than `stored`, by step
    _digest: str  # from `check_corpus`, as is the next
    _data_rules: int
    _stamp_at_release: object  # of the log, to tell whether another job has written to it since

    def __init__(self, config: Config) -> None:
        self.config = config
        self._folder = config.output_dir
        self._is_process_0 = peers.rank() == 0
        self._began: float | None = time.time()  # until the first step has recorded it
        self.stored: Checkpoint | None = None  # the one to resume from
        self.earlier: EarlierRun | None = None  # the run to start from, where there is none to resume
        self._origin: Origin | None = None
        self._checkpoints = Checkpoints(self._folder)
        self._log = MetricsLog(self._folder)
        self._cache = compile_cache.cache_folder(config.compile_cache or self._folder / "compiled")
        self._lock: FolderLock | None = None
        self._saving: Save | None = None
        self._saving_step = 0
        self._removal: threading.Thread | None = None
        self._last_save_time = time.monotonic()
        self._generation: dict[str, Any] | None = None
        self._held = False
        self._attended = False
        self._saved_step = 0  # the newest checkpoint's step
        self._is_finished = False  # whether that is the run's last step
        self._health = Health()
        self._best = Best()
        self._best_when_saved = Best()  # a step that is better since has no checkpoint yet
        self._frozen_id = ""  # of the folder of frozen weights
        self._has_frozen = False  # whether that is written
        self._may_hold_extra = False  # a checkpoint past `keep`, which was the last healthy one
        if not self._is_process_0:
            log.addFilter(_only_errors)
        shared = config.model_dump(mode="json", exclude={"compile_cache": True, "data": {"cache_dir"}})
        peers.require_same(shared | {"output_dir": str(self._folder.resolve())})
        if peers.count() > 1 and (config.cpu_devices or jax.default_backend() == "cpu"):
            compile_cache.disable_cache()  # only process 0 would find its entries, and the job would hang
        elif peers.count() > 1 and len({device.device_kind for device in jax.devices()}) > 1:
            compile_cache.disable_cache()  # a key may name only process 0's kind of GPU, whose code another would load
        else:  # only process 0 writes entries, so the others must read its folder
            peers.require_same({"compile_cache": self._cache if jax.config.jax_enable_compilation_cache else None})

    def model(self) -> tuple[Config, Architecture]:
        """The model to train, and the config with the tokenizer that comes with an earlier run."""
        self.config, architecture, self._origin = resolve_model(self.config, self._checkpoints.manifests())
        return self.config, architecture

    @contextlib.contextmanager
    def opening(self, architecture: Architecture, reads_files: bool) -> Iterator[Record | None]:
        """Take the folder and yield its checkpoint's record. If the block fails, a stored run is left as it was."""
        self._architecture = architecture.model_dump(mode="json")
        self._frozen_names = {
            f"weights.{name}" for name, spec in weight_specs(architecture).items() if not spec.trained
        }
        with peers.together():  # sizes tell of most differences now, and the digest only after tokenizing
            sizes = self._file_sizes() if reads_files and peers.count() > 1 else None
        peers.require_same({"model": self._architecture, "the size of data.files": sizes})
        with peers.together():
            arrays.require_usable(self._folder)
        self._acquire()
        before = self._token_files() if self._is_process_0 else set()
        try:
            with peers.together():
                if not (self._folder / MARKER).exists():
                    raise InputError(f"output_dir: {self._folder} must be on a file system that all hosts share")
                storage.require_tensor_access(self._folder / MARKER)
            self.stored, self._damaged = self._checkpoints.newest()
            if self.stored:
                resume.check_settings(self.stored, self._settings(), self._architecture)
                self._generation = self.stored.record.generation
            elif self._origin:
                self.earlier = EarlierRun(self._origin, self.config, architecture)
                self._generation = self.earlier.record.generation or {}
            elif source := self.config.model.get("from_pretrained"):
                with peers.together():
                    self._generation = generation_settings(source)
            yield self.stored.record if self.stored else None
        except BaseException as error:
            if self.stored and self._is_process_0 and isinstance(error, InputError):
                for path in self._token_files() - before:
                    _remove(path)
            self._unlock()
            if isinstance(error, InputError):  # all have it, and the first to exit would end the clearing up
                peers.exchange()
            raise

    @property
    def origin(self) -> Origin | None:
        return self.earlier.origin if self.earlier else self._origin

    def check_corpus(self, corpus: Corpus | None) -> None:
        """With None the caller passes documents to each step, and a later job may go on with the stored data."""
        if corpus is None:
            self._digest = self.stored.record.digest if self.stored else ""
            self._data_rules = resume.data_rules(self.stored.record if self.stored else None)
            return
        self._digest = corpus.digest
        self._data_rules = corpus.rules
        peers.require_same({"the digest of the data": corpus.digest})
        if self.stored:
            resume.check_corpus(self.stored, self._settings(), corpus)

    def restore(self, like: Any) -> Any:
        """Return the stored state, if any, laid out as `like`. Only then clear away what a crash left."""
        peers.require_same(arrays.describe(like))
        state = None
        if self.stored:
            resume.check_arrays(self.stored, arrays.describe(like), self._frozen_names)
            with peers.together():
                state = self.stored.read(like)
            self._saved_step = self.stored.record.step
            for step, damage in self._damaged.items():
                path = self._checkpoints.path(step)
                log.warning("the checkpoint %s is damaged (%s); resuming from step %d", path, damage, self._saved_step)
            resume.note_changes(self.stored, self._settings())
            self._health = self.stored.health
            self._best = self.stored.best
            self._has_frozen = bool(self.stored.frozen)
            self._warn_if_unhealthy(self._saved_step)
        with peers.together():
            if self._is_process_0:
                self._tidy()
        self._frozen_id = (self.stored and self.stored.record.frozen) or _shared_token()
        self._last_save_time = time.monotonic()
        return state

    def keep_arrays(self, name: str, values: Any, home: Any, hardware: Hardware) -> None:
        """Write a tree of arrays that no step changes, in place of any of that name. `home` describes them."""
        self.wait()
        self.reacquire()
        tensors = arrays.named(home)
        draft = Draft(self._checkpoints.folder / name, _shared_token())
        contents = Contents(draft, tensors, {"arrays": arrays.describe(tensors)})
        self._start_save([contents], values, home, hardware, self._saved_step)
        self.wait()

    def kept_arrays(self, name: str, like: Any) -> Any:
        return self._checkpoints.read_kept(name, like)

    def prepare_compile_cache(self) -> None:
        """Make the compile cache safe to use before `restore`, which reports it if that fails."""
        with peers.together(), contextlib.suppress(OSError):
            if self._is_process_0:
                self._tidy_cache()

    def caching(self, same_on_all: bool = False) -> contextlib.AbstractContextManager[None]:
        return compile_cache.caching(self._cache, same_on_all)

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Mark a block whose caller waits for its own saves, and release the folder after it."""
        self._attended = True
        try:
            yield
        finally:
            self._attended = False
            self.release()

    def log(self, metrics: Mapping[str, Any], devices: int) -> None:
        """Record a step. Raises a RunError if a save has failed."""
        with peers.together():
            if self._is_process_0:
                self._log.write({**metrics, "time": round(time.time(), 3)})
                if self._began:
                    failures = tuple(earlier_failures())
                    add_start(self._folder, Start(self._began, metrics["step"], time.time(), devices, failures))
                    self._began = None
            if self._lock:
                self._lock.raise_if_lost()
        self._health.after(metrics)
        self._best = self._best.after(metrics, self.config.checkpoint.keep_best)
        self._check_save(0)
        if self._health.healthy_checkpoint == self._saved_step:
            self._remove_extra()

    def is_save_due(self, step: int) -> bool:
        """By `checkpoint.every`, or because the step is among the best. For a time, process 0's clock decides."""
        settings = self.config.checkpoint
        if isinstance(settings.every, int):
            is_due = step % settings.every == 0
        else:
            elapsed = time.monotonic() - self._last_save_time
            is_due = peers.from_process_0(lambda: elapsed >= settings.every_seconds)
        return is_due or step in self._best.steps

    def recovery_advice(self) -> str:
        """How to return to the last healthy checkpoint."""
        return self._checkpoints.recovery_advice(self._health)

    def save(
        self,
        state: Any,
        home: Any,
        hardware: Hardware,
        step: int,
        steps: int,
        position: int,
        scale: LossScale | None,
        balance: Balance,
    ) -> None:
        """Start a checkpoint, unless this step has one. An earlier save ends first. `home` describes `state`."""
        self.wait()
        if step == self._saved_step:
            return
        self.reacquire()
        health = self._health
        health.untried_checkpoint = step
        self._is_finished = step >= steps
        if self._is_finished or health.turned_unhealthy_between(self._saved_step, step):
            self._warn_if_unhealthy(step)
        tensors = arrays.named(home)
        frozen = {name: tensors.pop(name) for name in list(tensors) if name in self._frozen_names}
        record = Record(
            step=step,
            steps=steps,
            position=position,
            digest=self._digest,
            config=self._settings(),
            architecture=self._architecture,
            arrays=arrays.describe(home),
            loss_scale=dataclasses.asdict(scale) if scale else None,
            health=dataclasses.asdict(health),
            metrics=self._log.checksum,
            generation=self._generation,
            data_rules=self._data_rules,
            last_counts=balance.counts,
            best=dataclasses.asdict(self._best) if self._best.steps else None,
            origin=dataclasses.asdict(origin) if (origin := self.origin) else None,
            frozen=self._frozen_id if frozen else None,
        )
        checkpoints = self._checkpoints
        token = _shared_token()
        folders = [Contents(Draft(checkpoints.path(step), token), tensors, dataclasses.asdict(record))]
        if frozen and not self._has_frozen:
            manifest = {"id": self._frozen_id, "arrays": arrays.describe(frozen)}
            folders.insert(0, Contents(Draft(checkpoints.folder / FROZEN, token), frozen, manifest))
        self._best_when_saved = self._best
        spared = {health.healthy_checkpoint, *self._best.steps}
        remove_old = functools.partial(checkpoints.remove_old, self.config.checkpoint.keep, spared)
        self._last_save_time = time.monotonic()
        self._start_save(folders, state, home, hardware, step, remove_old)
        self._may_hold_extra = True
        if not (self._attended or FINISHES_AT_EXIT):
            self.wait()

    def wait(self) -> None:
        self._finish_removal()
        while self._saving:
            self._check_save(POLL_SECONDS)
            watchdog.reached("saving")  # all processes have answered, and a slow disk is no hang

    def release(self) -> None:
        """Let another job have the folder, as soon as no save is in flight. This waits for no other process."""
        if self._held:
            if self._is_finished and not self._health.unhealthy_since:  # no later step will try the newest checkpoint
                self._remove_extra()
            self._finish_removal()
            self._close_log()
            self._unlock()

    def reacquire(self) -> None:
        """Take the folder back after `release`."""
        if self._held:
            return
        self.wait()
        self._acquire()
        changed = self._is_process_0 and self._log.file.stamp() != self._stamp_at_release
        if peers.exchange(changed or None):
            self._unlock()
            raise InputError(f"output_dir: another job has used {self._folder} since this Trainer let go of it")

    def _acquire(self) -> None:
        finish_saves()
        patience = LOCK_SECONDS if earlier_failures() else 0
        with peers.together():
            self._lock = FolderLock(self._folder, patience) if self._is_process_0 else None
        self._held = True

    def _unlock(self) -> None:
        if self._lock and not self._saving:
            self._lock.release()
        self._held = False
        self._lock = None

    def _start_save(
        self,
        folders: list[Contents],
        state: Any,
        home: Any,
        hardware: Hardware,
        step: int,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        structure: Any
        paths, structure = jax.tree.flatten_with_path(home)
        names = [arrays.name_of(keys) for keys, _ in paths]
        values = dict(zip(names, structure.flatten_up_to(state), strict=True))
        room = self.config.checkpoint.host_bytes
        size = sum(math.prod(x.shape) * x.dtype.itemsize for folder in folders for x in folder.tensors.values())
        outlook = (
            f"; the run will resume from step {self._saved_step}" if self._saved_step else "; there is no earlier one"
        )
        sync_log = self._log.file.sync  # so that even a power cut leaves no checkpoint ahead of it
        # It may wait for the disk, and a slow disk is no hang.
        pause = watchdog.paused("saving") if size > room else contextlib.nullcontext()
        with pause, jax.set_mesh(None), self.caching():  # it may compile moves that cut tensors anew
            self._saving = Save(folders, values, hardware, room, self._lock, sync_log, after, outlook)
        self._saving_step = step

    def _check_save(self, seconds: float) -> None:
        save = self._saving
        if not save:
            return
        self._saving = None  # one that has failed is forgotten, so it can be tried again
        try:
            is_done = save.done(seconds)
        except RunError:
            if self._is_process_0 and isinstance(self._folder, Path):  # to free a full disk; a store may not answer
                self._checkpoints.remove_partial()
            raise
        if not is_done:
            self._saving = save
        elif self._saving_step != self._saved_step:
            self._saved_step = self._saving_step
            self._has_frozen = True

    def _remove_extra(self) -> None:
        """Remove the checkpoint that was kept as the last healthy one, now that a newer one serves."""
        if self._may_hold_extra and self._is_process_0 and not self._saving:
            self._may_hold_extra = False
            settings = self.config.checkpoint.keep, self._best_when_saved.steps
            if isinstance(self._folder, Path):
                self._checkpoints.remove_old(*settings)
            else:  # a dozen requests, which should not hold up a step
                self._removal = threading.Thread(target=self._checkpoints.remove_old, args=settings, daemon=True)
                self._removal.start()

    def _finish_removal(self) -> None:
        """It would take a new save for the remains of an old one."""
        if self._removal:
            self._removal.join()
        self._removal = None

    def _close_log(self) -> None:
        self._stamp_at_release = None
        if not self._is_process_0:
            return
        try:
            self._log.file.close()
            self._stamp_at_release = self._log.file.stamp()
        except (OSError, RunError) as error:
            log.warning("%s may lack the steps since the last checkpoint: %s", self._log.path, error)

    def _warn_if_unhealthy(self, step: int) -> None:
        if self._health.unhealthy_since:
            log.warning("%s", self._checkpoints.unhealthy(step, self._health))

    def _tidy(self) -> None:
        """Clear away what a crash left, and cut the log back to the checkpoint that the run resumes from."""
        try:
            self._checkpoints.remove_partial()
            self._checkpoints.set_aside(self._damaged)
            if not self.stored and (aside := self._log.set_aside()):
                log.warning(
                    "%s holds no checkpoint, so the run starts over; its earlier metrics are now in %s",
                    self._checkpoints.folder,
                    aside,
                )
            self._log.rewind(self._saved_step, self.stored.record.metrics if self.stored else None)
            write_tokenizer_copy(self.config)
            self._tidy_cache()
        except OSError as error:
            raise InputError(f"cannot write {error.filename or self._folder}: {error.strerror}") from None

    def _tidy_cache(self) -> None:
        if jax.config.jax_enable_compilation_cache and not storage.is_address(self._cache):
            Path(self._cache).mkdir(parents=True, exist_ok=True)
            compile_cache.remove_torn_entries(self._cache)

    def _token_files(self) -> set[Location]:
        patterns = "tokens", "tokens/*", "tokens/*/index-*"
        return {path for pattern in patterns for path in storage.matches(self._folder, pattern)}

    def _file_sizes(self) -> list[int]:
        sources, _ = find_sources(self.config.data.files, cache_dir_of(self.config), written_by(self.config))
        return [source.size for source in sources]

    def _settings(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")


def _only_errors(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING


def _shared_token() -> str:
    """A random name, the same on every process."""
    return peers.from_process_0(lambda: secrets.token_hex(6))


def _remove(path: Location) -> None:
    if path.is_dir():
        storage.remove_folder(path)
    else:
        path.unlink(missing_ok=True)
