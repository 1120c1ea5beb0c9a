"""`hotspa eval`: the held-out loss of a stored run."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.checkpoint.tokenizer_copy import check_tokenizer_copy
from hotspa_jax.config import BucketConfig, Config
from hotspa_jax.config.loading import with_overrides
from hotspa_jax.console import RunConsole
from hotspa_jax.data.tokenizer import TokenizerFiles, run_tokenizer, tokenizer_name
from hotspa_jax.decoding.completer import Completer
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError
from hotspa_jax.evaluation import HeldOut
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.devices import job_devices
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.objectives.choice import objective_for
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.objectives.reference import Reference
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.hardware import Hardware, start_backend
from hotspa_jax.step.kernel import kernel_of_job
from hotspa_jax.step.spec import DTYPES, StepSpec
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")


def evaluate_run(folder: str | Location, overrides: Iterable[str]) -> dict[str, Any]:
    """The score of a run's newest checkpoint. Nothing is locked or written in its folder, so it may be training."""
    start_backend(None)  # to join the job; only the checkpoint can say which devices it takes
    run = StoredRun(folder)
    config = with_overrides(run.config, overrides, f"the config of {run.folder}")
    model = run.architecture.under_compression(config.compress)
    for key, before, now in peers.differences(run.config.model, config.model):
        raise InputError(f"model.{key}: is {before} in the checkpoint, and cannot be changed to {now}")
    if not config.buckets:
        raise InputError("buckets: auto is for a run's start; leave it out, and the run's own buckets serve")
    peers.require_same(
        config.model_dump(mode="json", include={"buckets", "dispatch", "eval", "precision", "compress", "objective"})
    )
    start_backend(config.cpu_devices)
    devices, hosts = job_devices(config.cpu_devices)
    hardware = Hardware.of(config, model, devices, hosts)
    buckets = _buckets(config, run, len(devices))
    dtype = DTYPES[config.precision]
    kernel = kernel_of_job(config.attention, devices, dtype, model)
    with tempfile.TemporaryDirectory() as scratch:
        own: dict[str, Any] = {"cache_dir": config.data.cache_dir or Path(scratch)}
        if tokenizer_name(config) == tokenizer_name(run.config):  # the run's copy serves wherever the original is now
            check_tokenizer_copy(run.folder)
            own["tokenizer"] = run_tokenizer(run.folder, config).name
        data = config.data.model_copy(update=own)
        config = config.model_copy(update={"data": data})
        objective = objective_for(config)
        held_out = HeldOut(config, objective, model.vocab_size, RunConsole(quiet=True))
        step = CompiledStep(StepSpec(model, dtype, kernel, buckets, config.step_data, hardware, loss=objective.loss))
        with peers.together():
            weights = run.weights(step.spec.home_tensors)
        step.compile(training=False, evaluation=True)
        completer = Completer(config, step.spec, TokenizerFiles(tokenizer_name(config)))
        reference = Reference(run.kept_arrays)
        policy = Policy(config, step, completer, reference, weights, run.step, run.checkpoint.record.steps)
        with watchdog.watching(run.step, "evaluating", config.watch.timeout_on(hardware.platform)):
            return {"step": run.step, **held_out.score(policy), "data": held_out.corpus.summary}


def _buckets(config: Config, run: StoredRun, devices: int) -> tuple[Bucket, ...]:
    """Resolve the config's buckets. If they were made for other devices, keep their lengths and use FSDP."""
    try:
        return resolve_buckets(config.buckets, devices, run.architecture)
    except InputError as error:
        if config.buckets != run.config.buckets:
            raise
        log.warning("using fsdp %d, with the same result, because the run's strategies do not fit: %s", devices, error)
        sharded = [BucketConfig(max_len=bucket.max_len, fsdp=devices) for bucket in config.buckets]
        return resolve_buckets(sharded, devices, run.architecture)
