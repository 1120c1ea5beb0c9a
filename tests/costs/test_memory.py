import math

import jax
import pytest

from hotspa_jax.config import BucketConfig, DataConfig
from hotspa_jax.costs.memory import MemoryModel
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.costs.stage_memory import memory_by_program
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.spec import DTYPES, StepSpec


def bytes_on_a_device(like):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(like))


@pytest.mark.parametrize(("kv_heads", "schedule"), [(32, "1f1b"), (8, "zero_bubble")])
def test_each_stage_is_charged_the_arrays_that_its_programs_are_traced_with(kv_heads, schedule):
    model = resolve_architecture({"preset": "llama2-7b", "num_key_value_heads": kv_heads})
    stages = [
        {"devices": 2, "layers": 6, "tp": 2, "remat": "selective"},
        {"devices": 2, "layers": 10, "cp": 2},
        {"devices": 4, "layers": 16, "fsdp": 2, "remat": "full"},
    ]
    [bucket] = resolve_buckets([BucketConfig(max_len=2048, stages=stages, schedule=schedule)], 8, model)
    data, hardware = DataConfig(batch_documents=64), Hardware.by_datasheet(jax.devices()[:8], (0,) * 8)
    spec = StepSpec(model, DTYPES["bf16"], "portable", [bucket], data, hardware)
    predicted = memory_by_program(MemoryModel(shape_of(model), 2, "adamw", data, 8), bucket, spec.route.home)
    for (devices, memory), program in zip(predicted, spec.programs[bucket].stages, strict=True):
        weights, gradient, kept, *_ = program.arguments_like
        assert devices == program.placed.devices
        assert memory.working == pytest.approx(bytes_on_a_device([weights, gradient]), rel=0.01)
        assert memory.kept == pytest.approx(bytes_on_a_device([kept, [program.box_like] * 4]), rel=0.05)


@pytest.mark.parametrize(
    "fields",
    [
        {"lora": {"train": "lm_head"}},
        {"lora": {"targets": "q_proj"}, "quantize": "nf4", "model_type": "mixtral"},
        {"lora": {}, "quantize": "int8", "tie_word_embeddings": True},
        {"freeze": ["embed_tokens", "up_proj", "self_attn"]},
        {"freeze": ["experts"], "model_type": "mixtral"},
    ],
)
def test_frozen_and_quantized_weights_are_charged_the_arrays_that_hold_them(fields):
    model = resolve_architecture({"preset": "llama2-7b", **fields})
    at_home = working = 0
    for weight in weight_specs(model).values():
        size = math.prod(weight.shape)
        held = size * (2 if weight.dtype is None else weight.dtype.itemsize)
        at_home += 12 * size if weight.trained else held
        working += held + 4 * size * weight.trained
    [bucket] = resolve_buckets([BucketConfig(max_len=64)], 2, model)
    predicted = MemoryModel(shape_of(model), 2, "adamw", DataConfig(batch_documents=8), 2).of(bucket)
    assert (predicted.resident, predicted.working) == pytest.approx((at_home / 2, working), rel=1e-3)
