"""The training loop."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from hotspa_jax.config import Config
from hotspa_jax.data.batches import Batches
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.meshes.devices import configure_backend, job_devices
from hotspa_jax.meshes.strategy import Bucket, resolve_buckets
from hotspa_jax.model.decoder import Decoder, assemble, random_weights, weight_specs
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.pallas.kernels import choose_kernel
from hotspa_jax.reshard import reshard
from hotspa_jax.run.attention import agree_on_kernel
from hotspa_jax.run.compiles import record_compiles
from hotspa_jax.run.display import RunConsole, progress, route_table
from hotspa_jax.run.lifecycle import Run
from hotspa_jax.run.metrics import Metrics
from hotspa_jax.run.observe import memory_pool, profiled, usage
from hotspa_jax.run.peers import require_same, together
from hotspa_jax.run.resume import count_steps
from hotspa_jax.run.stop import stop_requests
from hotspa_jax.step.feed import Work
from hotspa_jax.step.hot import DTYPES, HotStep
from hotspa_jax.step.memory import find_peaks, refuse_what_cannot_fit
from hotspa_jax.step.optimizer import build_optimizer
from hotspa_jax.step.update import TrainState, Update

log = logging.getLogger("hotspa_jax")


class Trainer:
    """Trains the model of `config`, running each bucket of every batch under that bucket's strategy.

    `optimizer` replaces the config's. It sees a flat dictionary of weights, the layers' stacked on a leading
    axis, and its gradients are clipped only if the config sets `optimizer.clip_norm`. `documents` replace
    `data.files`: strings, sequences of token ids, or records as in JSON Lines.

    If `output_dir` holds a checkpoint, the run resumes from it.
    """

    def __init__(
        self,
        config: Config,
        optimizer: optax.GradientTransformation | None = None,
        documents: Iterable[Any] | None = None,
    ) -> None:
        # Check everything before anything compiles, the cheapest first.
        self.config = config
        configure_backend(config.cpu_devices)
        self._run = Run(config)
        with together():
            self._architecture = model = resolve_architecture(config.model)
        self._devices, self._hosts = job_devices(config.cpu_devices)
        self._console = RunConsole(quiet=jax.process_index() > 0)
        buckets = resolve_buckets(config.buckets, len(self._devices), model)
        if config.max_len > model.context:
            log.warning(
                "documents of up to %d tokens pass the model's context of %d; model.rope_scaling extends it",
                *(config.max_len, model.context),
            )

        with jax.set_mesh(None), self._run.opening(model, documents is None) as stored:  # the caller's mesh is not ours
            local = next(device for device in self._devices if device.process_index == jax.process_index())
            case = local, DTYPES[config.precision], model.num_attention_heads, model.kv_heads, model.head_size
            self._kernel = agree_on_kernel(config.attention, lambda name: choose_kernel(name, *case))
            with together():
                source = config.model.get("from_pretrained")
                pretrained = Pretrained(source, model) if source and not stored else None
                self._corpus = corpus_for(config, model.vocab_size, self._console, documents)
            self._run.check_corpus(self._corpus.digest)
            self._batches = Batches(self._corpus.lengths, config.data, seed=config.seed, epochs=config.epochs)
            self.steps_done, self._position = (stored.step, stored.position) if stored else (0, 0)
            self.steps = count_steps(config, self._batches, stored)

            clips = optimizer is None or "clip_norm" in config.optimizer.model_fields_set
            self._clip_norm = config.optimizer.clip_norm if clips else None
            self._optimizer = optimizer or build_optimizer(config.optimizer, self.steps, weight_specs(model))
            self._plan(buckets)
            self._state = self._run.begin(self._update.like) or self._first_state(pretrained)

    def fit(self) -> None:
        """Train to the last step. After SIGTERM or Ctrl-C, finish the step, save, and return early."""
        if self.steps_done >= self.steps:
            self.close()
            self._console.print(f"{self.config.output_dir} is already finished, at step {self.steps_done}")
            return
        with self._run.attended(), stop_requests() as told_to_stop:
            self._describe()
            with progress(self._console, self.steps) as show:
                while self.steps_done < self.steps:
                    show(self.step())
                    if told_to_stop():
                        break
            self.save()
        if self.steps_done < self.steps:
            self._console.print(f"stopped and saved at step {self.steps_done} of {self.steps}; run again to resume")

    def step(self) -> Metrics:
        """Train on the next batch, log it, checkpoint if one is due, and return what `metrics.jsonl` records."""
        start = time.perf_counter()
        self._run.hold()
        with record_compiles() as compiles, jax.set_mesh(None):
            if not self._compiled:
                self._compile()
            with self._next_batch() as work, profiled(self.config, self.steps_done + 1) as watch:
                sums = self._hot(self._state.weights, work.calls, watch)
                self._state, outcome = self._update(self._state, sums.gradient, sums.loss, work.targets)
                self.steps_done, self._position = self.steps_done + 1, work.end
                loss, grad_norm, applied = (x.item() for x in jax.device_get(outcome))  # the step's one wait
        seconds = time.perf_counter() - start
        metrics = {
            "step": self.steps_done,
            "loss": loss,
            "grad_norm": grad_norm,
            "skipped": not applied,
            "seconds": seconds,
            "compiles": len(compiles),
            "state_bytes": sums.state_bytes,
            **usage(self._devices, work.flops, seconds),
            **work.metrics(),
        }
        self._run.log(metrics)  # first, so that no checkpoint is ever ahead of the log
        if self.steps_done % self.config.checkpoint.every == 0 or self.steps_done == self.steps:
            self.save(wait=False)
        if self.steps_done == self.steps:
            self.close()
        return metrics

    def save(self, wait: bool = True) -> None:
        """Checkpoint the current step, unless it has a checkpoint. Without `wait`, it is written in the background."""
        self._run.save(self._state, self.steps_done, self.steps, self._position)
        if wait:
            self._run.wait()

    def close(self) -> None:
        """Finish a save in flight and let another job have `output_dir`. The last step and `fit()` do this too."""
        try:
            self._run.wait()
        finally:
            self._run.release()

    @property
    def model(self) -> Decoder:
        """The Flax model with a sharded copy of the current fp32 weights, which later steps leave alone."""
        with jax.set_mesh(None):
            return assemble(self._architecture, jax.tree.map(jnp.copy, self._state.weights))

    def set_buckets(self, buckets: Sequence[Mapping[str, Any]]) -> None:
        """Run the following steps under other buckets, given as in a config. The results do not change."""
        data = self.config.data.model_copy(update={"max_len": self.config.max_len})
        config = Config.parse({**dict(self.config), "data": data, "buckets": buckets}, "set_buckets")
        resolved = resolve_buckets(config.buckets, len(self._devices), self._architecture)
        require_same({"buckets": config.model_dump(mode="json")["buckets"]})
        self.config = self._run.config = config
        self._stream.close()
        with jax.set_mesh(None):
            self._plan(resolved)
        self._state = reshard(self._state, self._update.shardings, donate=True)

    def _plan(self, buckets: Sequence[Bucket]) -> None:
        dtype, data = DTYPES[self.config.precision], self.config.data
        self._hot = HotStep(self._architecture, dtype, self._kernel, buckets, data, self._devices, self._hosts)
        self._update = Update(self._optimizer, self._clip_norm, self._hot.home, self._hot.mesh)
        self._compiled = False
        self._open_stream()

    def _open_stream(self) -> None:
        feed = functools.partial(self._hot.prepare, corpus=self._corpus, policy=self.config.dispatch)
        self._stream = self._batches.stream(self._position, feed)

    @contextlib.contextmanager
    def _next_batch(self) -> Iterator[Work]:
        """After an error or an interrupt, a batch that made no update is the next one again."""
        try:
            if (work := next(self._stream, None)) is None:
                raise RuntimeError(f"there is no batch left: all {self.config.epochs} epochs are done")
            yield work
        except BaseException:
            self._stream.close()
            self._open_stream()
            raise

    def _compile(self) -> None:
        with self._run.caching():
            self._update.compile()
            self._hot.compile()
        if pool := memory_pool(self._devices):
            refuse_what_cannot_fit(find_peaks(self._hot, self._update), pool)
        self._compiled = True

    def _first_state(self, pretrained: Pretrained | None) -> TrainState:
        home: Any = self._update.shardings.weights
        initial = jax.jit(random_weights, static_argnums=0, out_shardings=home)
        with self._run.caching():
            weights = pretrained.load(home) if pretrained else initial(self._architecture, self.config.seed)
            return self._update.start(weights)

    def _describe(self) -> None:
        weights = sum(math.prod(weight.shape) for weight in self._state.weights.values())
        devices = f"{len(self._devices)} x {self._devices[0].device_kind}"
        self._console.print(f"model    {weights:,} weights, {self.config.precision}, {self._kernel} attention")
        self._console.print(f"data     {self._corpus.summary}")
        self._console.print(f"devices  {devices} on {max(self._hosts) + 1} host{'s' * any(self._hosts)}")
        if self.steps_done:
            self._console.print(f"resumes  after step {self.steps_done}")
        self._console.print(route_table(self._hot.route))
