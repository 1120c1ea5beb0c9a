"""Compiles decoding for 2 absent H100s under tp 2, and prints each program's temporary bytes as JSON."""

import json

import jax
import jax.numpy as jnp

from hotspa_jax.decoding.layout import one_replica
from hotspa_jax.decoding.programs import DecodingPrograms, Working
from hotspa_jax.decoding.sizes import GPU
from hotspa_jax.meshes.layouts import working_layout
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.reshard.buffers import abstract_buffers
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.tools.absent import absent_gpus

model = resolve_architecture({"preset": "llama2-7b"})
devices = absent_gpus("h100", 1, 2)
layout = one_replica(model, 2)
programs = DecodingPrograms(model, "portable", Hardware.by_datasheet(devices, (0, 0)), layout, GPU, 4096)
ends, stacks = {}, {}
for name, spec in weight_specs(model).items():
    shape = working_layout(spec, layout.placement).buffer_shape
    (ends if spec.ends else stacks)[name] = abstract_buffers(shape, jnp.bfloat16, programs.mesh)
with jax.default_device(devices[0]):
    programs.compile(Working(ends, [stacks], []), places=2**17)
compiled = {"layers": programs.layers, "draw": programs.draw}
report = {
    f"{name} {shape.pieces} x {shape.width}": program.memory_analysis().temp_size_in_bytes
    for name, own in compiled.items()
    for shape, program in own.items()
}
print(json.dumps(report))
