"""The listed order of allocations, against the buffers that a real run holds as it starts each program."""

import gc

import jax
import numpy as np
import pytest

from hotspa_jax.config import BucketConfig
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.step import compiled
from hotspa_jax.step.launches import evaluation, every_series, start_up, training_step
from hotspa_jax.step.memory import Peaks, refuse_what_cannot_fit
from tests.step.test_exact import trainer_for

MODEL = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
BUCKETS = [{"max_len": 8}, {"max_len": 16, "tp": 2}, {"max_len": 32, "fsdp": 2}]
# Three documents a batch, to fill each set of buckets in turn.
BATCHES = [(8, 8, 8), (16, 16, 16), (32, 32, 32), (8, 8, 16), (8, 8, 32), (16, 32, 32), (8, 16, 32)]


def buffers():
    """The size of each buffer on the first device, by its address."""
    found = {}
    for array in jax.live_arrays():
        # `addressable_shards` would cache views, and so change what is held.
        for part in array._arrays if not array.is_deleted() else ():
            if part.device == jax.devices()[0] and part.nbytes:
                found[part.unsafe_buffer_pointer()] = part.nbytes
    return found


class Watched:
    """A compiled program that notes what is held before it runs."""

    def __init__(self, program, note):
        self._program = program
        self._note = note

    def __getattr__(self, name):
        return getattr(self._program, name)

    def __call__(self, *arguments):
        self._note()
        return self._program(*arguments)


def watch(step, update, note):
    for programs in step.zeros, step.stacks, step.residuals, step.scores, step.edges, step.training, step.evaluation:
        programs |= {bucket: Watched(program, note) for bucket, program in programs.items()}
    for switch in step.switches.values():
        switch.parts = [(keys, Watched(program, note)) for keys, program in switch.parts]
    update.program = Watched(update.program, note)


def listed(launches):
    """The sizes held before each program, and at the end. Of the launches, only programs have temporaries."""
    held, moments = {}, []
    for launch in launches:
        if launch.temporaries:
            moments.append(sorted(held.values()))
        held |= launch.outputs
        for buffer in launch.frees:
            del held[buffer]
    return [*moments, sorted(held.values())]


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora", [{}, pytest.param({"lora": {"rank": 2}}, marks=pytest.mark.exhaustive)], ids=["all", "lora"]
)
def test_a_run_holds_what_is_listed_before_every_program(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(compiled, "MIN_PART_BYTES", 2**13)
    documents = [np.arange(length) for batch in [BATCHES[-1], *BATCHES, BATCHES[0]] for length in batch]
    gc.collect()
    before = buffers()
    data = {"batch_documents": 3, "shuffle": False}
    trainer = trainer_for(tmp_path, 2, BUCKETS, documents, model=MODEL | lora, data=data)
    held_out = documents[:3]
    trainer.step()
    trainer.evaluate(held_out)
    step, update, moments = trainer._step, trainer._update, []

    def note():
        moments.append(sorted(size for address, size in buffers().items() if address not in before))

    def observed(action):
        moments.clear()
        result = action()
        note()
        return result, list(moments)

    watch(step, update, note)
    paths = set()
    for _ in BATCHES:
        metrics, real = observed(trainer.step)
        path = [
            bucket
            for bucket in step.spec.route.placements
            if bucket.max_len in {b["max_len"] for b in metrics["buckets"]}
        ]
        assert real == listed(start_up(update) + training_step(step, update, path))
        paths.add(tuple(path))
    assert len(paths) == 7 and (lora or max(len(switch.parts) for switch in step.switches.values()) > 2)

    _, real = observed(lambda: trainer.evaluate(held_out))
    by_length = sorted(step.spec.route.placements, key=lambda b: b.max_len)
    assert real == listed(start_up(update) + evaluation(step, by_length))
    assert len(list(every_series(step, update))) == 7 + 3


@pytest.mark.exhaustive
def test_a_step_with_edge_rounds_holds_what_is_listed(tmp_path):
    gc.collect()
    before = buffers()
    trainer = trainer_for(tmp_path, 2, [{"max_len": 8, "overlap_home": True}], 6 * [np.arange(8)], model=MODEL)
    trainer.step()
    step, update, moments = trainer._step, trainer._update, []

    def note():
        moments.append(sorted(size for address, size in buffers().items() if address not in before))

    watch(step, update, note)
    trainer.step()
    note()
    path = list(step.spec.route.placements)
    assert moments == listed(start_up(update) + training_step(step, update, path, gathers=True, reduces=True))
    assert len(list(every_series(step, update))) == 4


def test_a_run_is_refused_for_its_holes_and_told_of_its_largest_part():
    short, long = resolve_buckets([BucketConfig(max_len=8), BucketConfig(max_len=16)], 1, resolve_architecture(MODEL))
    peaks = Peaks(0, {short: 67 << 30, long: 68 << 30}, switches=0, update=0, fragmentation=5 << 30)
    refuse_what_cannot_fit(peaks, 73 << 30)
    with pytest.raises(RunError, match=r"max_len 16 .* a pool of 73.0 GiB on a device that offers 71.0"):
        refuse_what_cannot_fit(peaks, 71 << 30)
    with pytest.raises(RunError, match=r"the switches and the update need a pool of 75\.0"):
        refuse_what_cannot_fit(peaks._replace(switches=70 << 30), 74 << 30)
