"""The training loop."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from hotspa_jax.checkpoint.checkpoints import Record
from hotspa_jax.checkpoint.lifecycle import RunFolder
from hotspa_jax.checkpoint.resume import count_steps, data_rules
from hotspa_jax.config import BucketConfig, Config
from hotspa_jax.console import RunConsole
from hotspa_jax.data.batches import Batches
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.decoding.completer import Completer
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.stop import stop_requests
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.evaluation import HeldOut, describe
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.devices import job_devices, memory_pool
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Decoder, Weights, assemble
from hotspa_jax.model.initial import draw_weights
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.settings import check_context
from hotspa_jax.monitor.compiles import record_compiles
from hotspa_jax.monitor.dashboards import Dashboards
from hotspa_jax.monitor.display import device_count, progress, route_table, weight_count
from hotspa_jax.monitor.divergence import Divergence
from hotspa_jax.monitor.metrics import Metrics, batch_metrics, usage
from hotspa_jax.monitor.observe import profiled
from hotspa_jax.monitor.stop_token import warn_of_unlearnable_stop
from hotspa_jax.planner.auto import Auto
from hotspa_jax.step.balance import Balance, balance_metrics
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.feed import Work, prepare
from hotspa_jax.step.hardware import Hardware, start_backend
from hotspa_jax.step.hot import hot_step
from hotspa_jax.step.kernel import kernel_of_job
from hotspa_jax.step.memory import Peaks, find_peaks, refuse_what_cannot_fit
from hotspa_jax.step.optimizer import build_update
from hotspa_jax.step.rehome import Rehome, whole_copy
from hotspa_jax.step.scaling import LossScale
from hotspa_jax.step.spec import DTYPES, StepSpec
from hotspa_jax.step.update import TrainState, Update


class Trainer:
    """Trains the model of `config`, running each bucket of every batch under that bucket's strategy.

    `optimizer` replaces the config's. It sees a flat dictionary of the trained weights, the layers' stacked on a
    leading axis, and its gradients are clipped only if the config sets `optimizer.clip_norm`. `documents` replace
    `data.files`: strings, sequences of token ids, or records as in JSON Lines, chats too.

    If `output_dir` holds a checkpoint, the run resumes from it.
    """

    _update: Update
    _is_compiled: bool
    _completer: Completer | None  # made on first use

    def __init__(
        self,
        config: Config,
        optimizer: optax.GradientTransformation | None = None,
        documents: Iterable[Any] | None = None,
    ) -> None:
        # The checks come cheapest first. Nothing compiles among them, except that `buckets: auto` tries its plans.
        self._optimizer = optimizer
        start_backend(config.cpu_devices)
        self._folder = RunFolder(config)
        self._console = RunConsole(quiet=peers.rank() > 0)
        self._divergence = Divergence(config.optimizer.max_skipped)
        with peers.together():
            self._dashboards = Dashboards(config, leads=peers.rank() == 0)
            self._architecture = model = self._folder.architecture().under_compression(config.compress)
        config = config.for_context(model.context)
        self._set_config(config)
        devices, hosts = job_devices(config.cpu_devices)
        self._timeout = config.watch.timeout_on(devices[0].platform)
        if self._timeout:
            watchdog.start()
        self._hardware = Hardware.of(config, model, devices, hosts)
        buckets = resolve_buckets(config.buckets, len(devices), model)
        check_context(model, config.max_len)

        with _own_settings(), self._folder.opening(model, reads_files=documents is None) as stored:
            self._kernel = kernel_of_job(config.attention, devices, DTYPES[config.precision], model)
            with peers.together():
                source = config.model.get("from_pretrained")
                pretrained = Pretrained(source, model) if source and not stored else None
            self._open_data(documents, stored)
            self._balance = Balance(stored.last_counts if stored else None)
            self._scale = None
            if config.precision == "fp16":
                kept = stored and stored.loss_scale
                self._scale = LossScale(**kept) if kept else LossScale.first(config.max_len)
            if buckets:
                self._use_buckets(buckets)
            else:
                self._folder.prepare_compile_cache()
                Auto(config, model, self._corpus, self._hardware).choose(self._try_buckets)
            self._open_stream()
            self._state = self._folder.restore(self._update.home) or self._first_state(pretrained)
            if model.lora and model.head not in self._update.trained:
                head = self._update.home.weights[model.head]
                warn_of_unlearnable_stop(config, self._corpus, self._state.weights[model.head], head)

    def fit(self) -> None:
        """Train to the last step. After SIGTERM or Ctrl-C, finish the step, save, and return early."""
        if self.steps_done >= self.steps:
            self.close()
            self._console.print(f"{self.config.output_dir} is already finished, at step {self.steps_done}")
            return
        with contextlib.closing(self._dashboards), self._folder.attended(), stop_requests() as told_to_stop:
            self._describe()
            if self._held_out and not self.steps_done:
                self._console.print(f"held out before training: {describe(self.evaluate())}")
            with progress(self._console, self.steps) as show:
                while self.steps_done < self.steps:
                    show(self.step())
                    with self._watching("ending the step"):
                        if told_to_stop():
                            break
            self.save()
        if self.steps_done < self.steps:
            self._console.print(f"stopped and saved at step {self.steps_done} of {self.steps}; run again to resume")

    def step(self) -> Metrics:
        """Train on the next batch, evaluate and checkpoint if they are due, and return what `metrics.jsonl` records."""
        with watchdog.watching(self.steps_done + 1, "starting the step", self._timeout):
            self._folder.reacquire()
            scale_before = self._scale
            metrics = self._train()
            try:
                if self._held_out and self._is_due(self.config.eval.every):
                    score = self.evaluate()
                    metrics |= {f"eval_{name}": score[name] for name in ("loss", "perplexity", "targets")}
            finally:  # the update is made, whatever happens now; and no checkpoint is ever ahead of the log
                self._record(metrics, scale_before)
        if self._is_due(self.config.checkpoint.every):
            self.save(wait=False)
        if self.steps_done == self.steps:
            self.close()
        return metrics

    def evaluate(self, documents: Iterable[Any] | None = None) -> dict[str, Any]:
        """The `loss`, `perplexity`, `targets` and `documents` of `eval.files`, or of these. Training is unaffected."""
        held_out = self._held_out
        if documents is not None or held_out is None:
            held_out = HeldOut(self.config, self._architecture.vocab_size, self._console, documents)
        with _own_settings(), self._watching("evaluating"):
            if not self._step.evaluation:
                with self._folder.caching(), watchdog.paused("compiling"):
                    self._step.compile(training=False, evaluation=True)
            return held_out.score(self._step, self._cast())

    def generate(
        self,
        prompts: Iterable[Any],
        max_tokens: int = 64,
        temperature: float = 1.0,
        seed: int = 0,
        top_k: int | None = None,
    ) -> list[Any]:
        """Sample a completion of each prompt from the current weights: text for a text or a chat, and ids for ids."""
        settings = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "seed": seed}
        with _own_settings(), self._watching("generating"), self._folder.caching():
            self._completer = self._completer or Completer(self.config, self._step.spec)
            return self._completer(self._cast(), prompts, step=self.steps_done, **settings)

    def save(self, wait: bool = True) -> None:
        """Checkpoint the current step, unless it has a checkpoint. Without `wait`, it is written in the background."""
        with self._watching("saving"):
            home = self._update.home
            self._folder.save(
                self._state,
                home,
                self._hardware,
                self.steps_done,
                self.steps,
                self._position,
                self._scale,
                self._balance,
            )
            if wait:
                self._folder.wait()

    def close(self) -> None:
        """Finish a save in flight and let another job have `output_dir`. The last step and `fit()` do this too."""
        try:
            with self._watching("saving"):
                self._folder.wait()
        finally:
            self._folder.release()
            self._dashboards.close()

    @property
    def model(self) -> Decoder:
        """The Flax model with a sharded copy of the weights that it computes with, which later steps leave alone."""
        with _own_settings():
            return assemble(self._architecture, whole_copy(self._step.spec, self._cast()))

    def set_buckets(self, buckets: Sequence[Mapping[str, Any]]) -> None:
        """Run the following steps under other buckets, given as in a config. The results do not change."""
        data = self.config.data.model_copy(update={"max_len": self.config.max_len})
        config = Config.parse({**dict(self.config), "data": data, "buckets": buckets}, "set_buckets")
        resolved = resolve_buckets(config.buckets, len(self._hardware.devices), self._architecture)
        if not resolved:
            raise InputError("set_buckets: takes a list of buckets; auto is for a run's start")
        peers.require_same({"buckets": config.model_dump(mode="json")["buckets"]})
        self._set_config(config)
        self._stream.close()
        before = self._update.home
        with _own_settings():
            self._use_buckets(resolved)
            self._open_stream()
            self._move_state(before)

    def _cast(self) -> Weights:
        """The weights that every pass starts from: those at home, pruned and rounded if `compress` says so."""
        return self._step.cast(self._state.weights, self.steps_done, self.steps)

    def _move_state(self, before: TrainState) -> None:
        """Move the state from the home layout `before` to the present one, freeing it as it goes."""
        structure: Any = jax.tree.structure(before)
        here, there = (dict(enumerate(jax.tree.leaves(home))) for home in (before, self._update.home))
        rehome = Rehome(here, there, self._hardware)
        values = dict(enumerate(structure.flatten_up_to(self._state)))
        del self._state
        rehome(values)
        self._state = jax.tree.unflatten(structure, [values[number] for number in there])

    def _train(self) -> Metrics:
        start = time.perf_counter()
        scale = self._scale.value if self._scale else None
        with record_compiles() as compiles, _own_settings():
            if not self._is_compiled:
                with watchdog.paused("compiling"):
                    self._compile(within=memory_pool(self._hardware.devices))
            with self._next_batch() as work, profiled(self.config, self.steps_done + 1) as profiler:
                scales = self._balance.scales(self._architecture, work, scale)
                sums = hot_step(self._step, self._cast(), work.calls, profiler, scales)
                self._state, outcome = self._update(self._state, sums.gradient, sums.loss, work.targets, scale)
                self.steps_done += 1
                self._position = work.end
                watchdog.reached("waiting for the devices")
                loss, grad_norm, applied, lr = jax.tree.map(np.ndarray.item, jax.device_get(outcome))
                auxiliary = jax.device_get(sums.auxiliary)
        seconds = time.perf_counter() - start
        self._balance = self._balance.after(auxiliary, applied)
        if self._scale:
            self._scale = self._scale.after(loss, grad_norm, applied)
        return {
            "step": self.steps_done,
            "loss": loss,
            "grad_norm": grad_norm,
            **{name: value for name, value in (("lr", lr), ("loss_scale", scale)) if value is not None},
            **balance_metrics(self._architecture, work, auxiliary),
            "skipped": not applied,
            "seconds": seconds,
            "compiles": len(compiles),
            "state_bytes": sums.state_bytes,
            **usage(self._hardware.devices, work.flops, seconds),
            **profiler.with_times(batch_metrics(work), work.assignments, self._step.spec.programs),
        }

    def _record(self, metrics: Metrics, scale: LossScale | None) -> None:
        """Raises a RunError if a save has failed or the run has diverged."""
        watchdog.reached("logging")
        self._folder.log(metrics)
        self._dashboards.write(metrics)
        if cause := self._divergence.after(metrics, scale):
            self._folder.wait()
            raise RunError(f"{cause}; {self._folder.recovery_advice()}")

    def _open_data(self, documents: Iterable[Any] | None, stored: Record | None) -> None:
        config = self.config
        vocab_size = self._architecture.vocab_size
        rules = data_rules(stored)
        with peers.together():
            self._corpus = corpus = corpus_for(config, vocab_size, self._console, documents, rules=rules)
        self._folder.check_corpus(corpus)
        self._held_out = HeldOut(config, vocab_size, self._console, rules=rules) if config.eval.files else None
        self._batches = Batches(
            corpus.lengths, config.data, seed=config.seed, epochs=config.epochs, mixture=corpus.mixture
        )
        self.steps_done = stored.step if stored else 0
        self._position = stored.position if stored else 0
        self.steps = count_steps(config, self._batches, stored)

    def _open_stream(self) -> None:
        feed = functools.partial(prepare, corpus=self._corpus, policy=self.config.dispatch, spec=self._step.spec)
        self._stream = self._batches.stream(self._position, feed)

    @contextlib.contextmanager
    def _next_batch(self) -> Iterator[Work]:
        """After an error or an interrupt, a batch that made no update is the next one again."""
        try:
            watchdog.reached("reading the batch")
            if (work := next(self._stream, None)) is None:
                raise RuntimeError(f"there is no batch left: all {self.config.epochs} epochs are done")
            watchdog.reached("running the buckets")
            yield work
        except BaseException:
            self._stream.close()
            self._open_stream()
            raise

    def _use_buckets(self, buckets: Sequence[Bucket]) -> None:
        config = self.config
        dtype = DTYPES[config.precision]
        spec = StepSpec(
            self._architecture,
            dtype,
            self._kernel,
            buckets,
            config.data,
            self._hardware,
            config.reduce_between_hosts,
            home_follows_stages=self._optimizer is None,  # the caller's own may need a whole stack of layers
        )
        self._step = CompiledStep(spec)
        self._update = build_update(config.optimizer, self.steps, spec, self._optimizer)
        self._is_compiled = False
        self._completer = None

    def _try_buckets(self, buckets: tuple[BucketConfig, ...]) -> Peaks:
        """Take up the planner's buckets, and return their compiled peaks of memory."""
        self._set_config(self.config.model_copy(update={"buckets": buckets}))
        self._use_buckets(resolve_buckets(buckets, len(self._hardware.devices), self._architecture))
        self._compile()
        return find_peaks(self._step, self._update)

    def _compile(self, within: int | None = None) -> None:
        """Refuses programs that need a pool of more than `within` bytes."""
        with self._folder.caching():
            self._update.compile()
            self._step.compile(evaluation=self._held_out is not None)
        if within:
            with peers.together():  # perhaps only one stage is too large
                refuse_what_cannot_fit(find_peaks(self._step, self._update), within)
        self._is_compiled = True

    def _first_state(self, pretrained: Pretrained | None) -> TrainState:
        home = self._update.home.weights
        seed = self.config.seed
        with self._folder.caching():
            weights = pretrained.load(home, seed) if pretrained else draw_weights(self._architecture, seed, home)
            return self._update.start(weights)

    def _describe(self) -> None:
        spec = self._step.spec
        self._console.print(f"model    {weight_count(spec.route)}, {self.config.precision}, {self._kernel} attention")
        self._console.print(f"data     {self._corpus.summary}")
        if self._held_out:
            self._console.print(f"held out {self._held_out.corpus.summary}")
        self._console.print(f"devices  {device_count(spec.hardware)}")
        if self.steps_done:
            self._console.print(f"resumes  after step {self.steps_done}")
        self._console.print(route_table(spec.route))

    def _set_config(self, config: Config) -> None:
        self.config = self._folder.config = config

    def _is_due(self, every: int) -> bool:
        return self.steps_done % every == 0 or self.steps_done == self.steps

    def _watching(self, activity: str) -> contextlib.AbstractContextManager[None]:
        return watchdog.watching(self.steps_done, activity, self._timeout)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """The caller's mesh and 64-bit types are not ours."""
    with jax.set_mesh(None), jax.enable_x64(False):
        yield
