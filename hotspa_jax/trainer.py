"""The training loop."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from hotspa_jax.checkpoint import compile_cache
from hotspa_jax.checkpoint.checkpoints import Record
from hotspa_jax.checkpoint.lifecycle import RunFolder
from hotspa_jax.checkpoint.resume import data_rules
from hotspa_jax.config import BucketConfig, Config
from hotspa_jax.config.data import missing_files
from hotspa_jax.console import RunConsole
from hotspa_jax.data.corpus import Corpus, corpus_for, whole_documents
from hotspa_jax.data.tokenizer import TokenizerFiles, tokenizer_name
from hotspa_jax.decoding.completer import Completer
from hotspa_jax.distributed import peers, restarts
from hotspa_jax.distributed.stop import stop_requests
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import DivergenceError, InputError
from hotspa_jax.evaluation import HeldOut
from hotspa_jax.lessons import Lessons
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.devices import job_devices, memory_pool
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Decoder, Weights, assemble
from hotspa_jax.model.initial import draw_weights
from hotspa_jax.model.loss import LossFunction
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.settings import check_context
from hotspa_jax.monitor.compiles import record_compiles
from hotspa_jax.monitor.dashboards import Dashboards
from hotspa_jax.monitor.display import describe, device_count, progress, route_table, weight_count
from hotspa_jax.monitor.divergence import Divergence
from hotspa_jax.monitor.idle_keys import Setting, warn_of_idle_keys
from hotspa_jax.monitor.metrics import Metrics, batch_metrics, usage
from hotspa_jax.monitor.observe import profiled
from hotspa_jax.monitor.stop_token import warn_of_unlearnable_stop
from hotspa_jax.objectives import reference
from hotspa_jax.objectives.choice import objective_for
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.objectives.rollouts import RewardError
from hotspa_jax.planner.auto import Auto
from hotspa_jax.step.balance import Balance, balance_metrics
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.feed import Work
from hotspa_jax.step.hardware import Hardware, start_backend
from hotspa_jax.step.hot import UNOBSERVED, Observer, Sums, hot_step
from hotspa_jax.step.kernel import kernel_of_job
from hotspa_jax.step.memory import Peaks, find_peaks, refuse_what_cannot_fit
from hotspa_jax.step.optimizer import build_update
from hotspa_jax.step.rehome import Rehome, whole_copy
from hotspa_jax.step.scaling import LossScale
from hotspa_jax.step.spec import DTYPES, StepSpec
from hotspa_jax.step.update import Outcome, TrainState, Update


class Trainer:
    """Trains the model of `config`, running each bucket of every batch under that bucket's strategy.

    `optimizer` replaces the config's. It sees a flat dictionary of the trained weights, the layers' stacked on a
    leading axis, and its gradients are clipped only if the config sets `optimizer.clip_norm`. `documents` replace
    `data.files`: strings, sequences of token ids, or records as in JSON Lines, chats too.

    `loss(logprob, extras)` replaces the config's objective. It returns a value for each target, from that target's
    log-probability and its record's `extras`, and the step takes the mean of those.

    If `output_dir` holds a checkpoint, the run resumes from it.
    """

    _update: Update
    _is_compiled: bool
    _has_begun = False  # whether the objective has

    def __init__(
        self,
        config: Config,
        optimizer: optax.GradientTransformation | None = None,
        documents: Iterable[Any] | None = None,
        loss: LossFunction | None = None,
    ) -> None:
        # The checks come cheapest first. Nothing compiles among them, except that `buckets: auto` tries its plans.
        self._optimizer = optimizer
        start_backend(config.cpu_devices)
        self._folder = RunFolder(config)
        self._console = RunConsole(quiet=peers.rank() > 0)
        self._divergence = Divergence(config.optimizer.max_skipped)
        with peers.together():
            self._dashboards = Dashboards(config, leads=peers.rank() == 0)
            config, model = self._folder.model()
            self._architecture = model = model.under_compression(config.compress)
        config = config.for_context(model.context)
        self._set_config(config)
        devices, hosts = job_devices(config.cpu_devices)
        self._timeout = config.watch.timeout_on(devices[0].platform)
        if self._timeout:
            watchdog.start()
        self._hardware = Hardware.of(config, model, devices, hosts)
        # On other hosts than the config was written for, the planner first sees whether its buckets still fit.
        buckets = () if restarts.has_other_hosts() else resolve_buckets(config.buckets, len(devices), model)
        check_context(model, config.max_len)
        self._objective = objective_for(config, loss)
        setting = Setting(
            hosts=len(set(self._hardware.hosts)),
            caches_elsewhere=compile_cache.is_off_or_elsewhere(),
            own_optimizer=optimizer is not None,
            own_documents=documents is not None,
        )
        warn_of_idle_keys(config, model, setting)

        with _own_settings(), self._folder.opening(model, reads_files=documents is None) as stored:
            with self._folder.caching(same_on_all=True):  # on GPUs it tries the kernels
                self._kernel = kernel_of_job(config.attention, devices, DTYPES[config.precision], model)
            earlier = self._folder.earlier
            with peers.together():
                source = config.model.get("from_pretrained")
                pretrained = Pretrained(source, model) if source and not (stored or earlier) else None
            self._open_data(documents, stored)
            previous = earlier.record if earlier and config.continue_from else stored
            self._balance = Balance(previous.last_counts if previous else None)
            self._scale = None
            if config.precision == "fp16":
                kept = previous and previous.loss_scale
                self._scale = LossScale(**kept) if kept else LossScale.first(config.max_len)
            if buckets:
                self._use_buckets(buckets)
            else:
                self._folder.prepare_compile_cache()
                assert self._lessons.corpus
                Auto(config, model, self._lessons.corpus, self._hardware).choose(self._try_buckets)
            self._state = self._folder.restore(self._update.home) or self._first_state(pretrained)
            if self._objective.needs_reference and not stored:
                self._keep_reference()
            corpus = self._lessons.corpus
            if model.lora and model.head not in self._update.trained and corpus and not corpus.columns:
                head = self._update.home.weights[model.head]
                with self._folder.caching():
                    warn_of_unlearnable_stop(config, corpus, self._state.weights[model.head], head)

    def fit(self) -> None:
        """Train to the last step. After SIGTERM or Ctrl-C, finish the step, save, and return early."""
        if self._lessons.corpus is None:
            raise missing_files()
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

    def step(self, documents: Iterable[Any] | None = None) -> Metrics:
        """Train on the next batch or on these, evaluate and checkpoint if they are due, and return the step's metrics.

        Every process passes the same `documents`. They leave the run's place in its own data as it is.
        """
        with watchdog.watching(self.steps_done + 1, "starting the step", self._timeout), self._saving_if_rewards_fail():
            own = None if documents is None else self._own_batch(documents)
            self._folder.reacquire()
            scale_before = self._scale
            metrics = self._train(own)
            try:
                if self._held_out and self._is_due(self.config.eval.every):
                    score = self.evaluate()
                    metrics |= {f"eval_{name}": value for name, value in score.items() if name != "documents"}
            finally:  # the update is made, whatever happens now; and no checkpoint is ever ahead of the log
                self._record(metrics, scale_before)
        if self._folder.is_save_due(self.steps_done) or self.steps_done == self.steps:
            self.save(wait=False)
        if self.steps_done == self.steps:
            self.close()
        return metrics

    def evaluate(self, documents: Iterable[Any] | None = None) -> dict[str, Any]:
        """The objective's score of `eval.files`, or of these. It has a `loss`. Training is unaffected."""
        held_out = self._held_out
        if documents is not None or held_out is None:
            held_out = HeldOut(self.config, self._objective, self._architecture.vocab_size, self._console, documents)
        with _own_settings(), self._watching("evaluating"):
            self._begin()
            return held_out.score(self._policy())

    def logprobs(self, documents: Iterable[Any]) -> list[np.ndarray]:
        """For each document, in the order given, the log-probability of each of its tokens but the first."""
        with peers.together():
            corpus = whole_documents(self.config, self._architecture.vocab_size, documents, self._tokenizer)
        if corpus is None:
            return []
        peers.require_same({"the digest of the documents": corpus.digest})
        with _own_settings(), self._watching("evaluating"):
            return self._policy().logprobs(corpus, np.arange(corpus.examples))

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
                self._lessons.position,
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
        before = self._update.home
        with _own_settings():
            self._use_buckets(resolved)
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

    def _policy(self) -> Policy:
        now = self._state.weights, self.steps_done, self.steps
        return Policy(self.config, self._step, self._completer, self._reference, *now, self._folder.caching)

    def _begin(self) -> None:
        """Show the objective, once, the batches that are to come."""
        if not self._has_begun:
            held_out = [(self._held_out.corpus, self._held_out.batches())] if self._held_out else []
            coming = self._lessons.coming(self.steps - self.steps_done)
            self._objective.begin(self._policy(), [*coming, *held_out], self._console)
            self._has_begun = True

    def _train(self, own: Corpus | None) -> Metrics:
        start = time.perf_counter()
        with record_compiles() as compiles, _own_settings(), self._lessons.attempt():
            if not self._is_compiled:
                with watchdog.paused("compiling"):
                    self._compile(within=memory_pool(self._hardware.devices))
            self._begin()
            work, of_objective = self._lessons.next(self._policy(), own)
            for _ in range(self._objective.updates - 1):
                self._await_update(work, *self._launch_update(work))
            with profiled(self.config, self.steps_done + 1) as profiler:
                sums, outcome = self._launch_update(work, profiler)
                self.steps_done += 1
                self._lessons.position = work.end
                of_update = self._await_update(work, sums, outcome)
        seconds = time.perf_counter() - start
        return {
            "step": self.steps_done,
            **of_update,
            **of_objective,
            "seconds": seconds,
            "compiles": len(compiles),
            "state_bytes": sums.state_bytes,
            **usage(self._hardware.devices, work.flops * self._objective.updates, seconds),
            **profiler.with_times(batch_metrics(work), work.assignments, self._step.spec.programs),
        }

    def _launch_update(self, work: Work, observer: Observer = UNOBSERVED) -> tuple[Sums, Outcome]:
        watchdog.reached("running the buckets")
        scale = self._scale.value if self._scale else None
        scales = self._balance.scales(self._architecture, work, scale)
        sums = hot_step(self._step, self._cast(), work.calls, observer, scales)
        self._state, outcome = self._update(self._state, sums.gradient, sums.loss, work.targets, scale)
        return sums, outcome

    def _await_update(self, work: Work, sums: Sums, outcome: Outcome) -> Metrics:
        watchdog.reached("waiting for the devices")
        loss, grad_norm, applied, lr = jax.tree.map(np.ndarray.item, jax.device_get(outcome))
        auxiliary = jax.device_get(sums.auxiliary)
        scale = self._scale.value if self._scale else None
        self._balance = self._balance.after(auxiliary, applied)
        if self._scale:
            self._scale = self._scale.after(loss, grad_norm, applied)
        return {
            "loss": loss,
            "grad_norm": grad_norm,
            **{name: value for name, value in (("lr", lr), ("loss_scale", scale)) if value is not None},
            **balance_metrics(self._architecture, work, auxiliary),
            "skipped": not applied,
        }

    @contextlib.contextmanager
    def _saving_if_rewards_fail(self) -> Iterator[None]:
        try:
            yield
        except RewardError:
            self.save()
            raise

    def _record(self, metrics: Metrics, scale: LossScale | None) -> None:
        """Raises a RunError if a save has failed or the run has diverged."""
        watchdog.reached("logging")
        self._folder.log(metrics, len(self._hardware.devices))
        self._dashboards.write(metrics)
        if cause := self._divergence.after(metrics, scale):
            self._folder.wait()
            raise DivergenceError(f"{cause}; {self._folder.recovery_advice()}")

    def _open_data(self, documents: Iterable[Any] | None, stored: Record | None) -> None:
        config = self.config
        self._rules = data_rules(stored)
        with peers.together():
            self._tokenizer = TokenizerFiles(tokenizer_name(config))
        corpus = self._read(documents) if config.data.files or documents is not None else None
        self._folder.check_corpus(corpus)
        self._lessons = Lessons(config, self._objective, corpus, stored)
        self._held_out = None
        if config.eval.files:
            vocab_size = self._architecture.vocab_size
            self._held_out = HeldOut(config, self._objective, vocab_size, self._console, rules=self._rules)
        self.steps_done = stored.step if stored else 0
        self.steps = self._lessons.steps

    def _own_batch(self, documents: Iterable[Any]) -> Corpus:
        corpus = self._read(documents)
        peers.require_same({"the digest of the documents": corpus.digest})
        return corpus

    def _read(self, documents: Iterable[Any] | None) -> Corpus:
        """Examples to train on: the caller's, or else those of `data.files`."""
        settings: dict[str, Any] = {"wants_extras": self._objective.takes_extras, "tokenizer": self._tokenizer}
        with peers.together():
            vocab_size = self._architecture.vocab_size
            corpus = corpus_for(self.config, vocab_size, self._console, documents, rules=self._rules, **settings)
            self._objective.check(corpus)
        return corpus

    def _use_buckets(self, buckets: Sequence[Bucket]) -> None:
        config = self.config
        dtype = DTYPES[config.precision]
        spec = StepSpec(
            self._architecture,
            dtype,
            self._kernel,
            buckets,
            config.step_data,
            self._hardware,
            config.reduce_between_hosts,
            home_follows_stages=self._optimizer is None,  # the caller's own may need a whole stack of layers
            loss=self._objective.loss,
        )
        self._step = CompiledStep(spec)
        self._update = build_update(config.optimizer, self.steps * self._objective.updates, spec, self._optimizer)
        self._is_compiled = False
        self._completer = Completer(config, spec, self._tokenizer)
        self._reference = reference.Reference(self._folder.kept_arrays)
        self._lessons.use(spec)

    def _try_buckets(self, buckets: tuple[BucketConfig, ...]) -> Peaks:
        """Take up the planner's buckets, and return their compiled peaks of memory."""
        self._set_config(self.config.with_buckets(buckets))
        self._use_buckets(resolve_buckets(buckets, len(self._hardware.devices), self._architecture))
        self._compile()
        return find_peaks(self._step, self._update)

    def _compile(self, within: int | None = None) -> None:
        """Refuses programs that need a pool of more than `within` bytes."""
        with self._folder.caching():
            self._update.compile()
            self._step.spec.use_loss(self._objective.loss)
            self._step.compile(evaluation=self._held_out is not None or self._objective.scores)
        if within:
            with peers.together():  # perhaps only one stage is too large
                refuse_what_cannot_fit(find_peaks(self._step, self._update), within)
        self._is_compiled = True

    def _first_state(self, pretrained: Pretrained | None) -> TrainState:
        home = self._update.home.weights
        seed = self.config.seed
        with self._folder.caching():
            if self._folder.earlier:
                return self._folder.earlier.first_state(self._update)
            weights = pretrained.load(home, seed) if pretrained else draw_weights(self._architecture, seed, home)
            return self._update.start(weights)

    def _keep_reference(self) -> None:
        home = reference.trained_home(self._step.spec)
        self._folder.keep_arrays(
            reference.NAME, {name: self._state.weights[name] for name in home}, home, self._hardware
        )

    def _describe(self) -> None:
        spec = self._step.spec
        self._console.print(f"model    {weight_count(spec.route)}, {self.config.precision}, {self._kernel} attention")
        if self._lessons.corpus:
            self._console.print(f"data     {self._lessons.corpus.summary}")
        if self._held_out:
            self._console.print(f"held out {self._held_out.corpus.summary}")
        self._console.print(f"devices  {device_count(spec.hardware)}")
        if origin := self._folder.origin:
            self._console.print(f"from     step {origin.step} of {origin.run}")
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
