"""The peak memory of a donating `reshard`, over that of the larger layout, on 4 CPU devices.

The tree is Llama-2 7B at a quarter of its width. Its layers are stacked, so one tensor is over a fifth of it.
"""

import json
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from switch import shardings

from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.reshard import reshard

MODEL = {"preset": "llama2-7b", "hidden_size": 1024, "intermediate_size": 2752, "vocab_size": 8000}
WEIGHTS = weight_specs(resolve_architecture(MODEL))
PAIRS = [((1, 4, 1), (1, 1, 4)), ((1, 2, 2), (1, 4, 1)), ((1, 4, 1), (2, 2, 1)), ((2, 1, 2), (1, 4, 1))]


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def layout_bytes(layout: dict[str, jax.NamedSharding]) -> int:
    return 4 * sum(4 * math.prod(layout[name].shard_shape(weight.shape)) for name, weight in WEIGHTS.items())


def measure(source: tuple[int, ...], target: tuple[int, ...]) -> float:
    """From the process's own high-water mark. The first move compiles, so the second counts."""
    here, there = shardings(*source, WEIGHTS), shardings(*target, WEIGHTS)
    fill = jax.jit(lambda: {name: jnp.ones(w.shape, np.float32) for name, w in WEIGHTS.items()}, out_shardings=here)
    for _ in range(2):
        tree = jax.block_until_ready(fill())
        others = resident("VmRSS") - layout_bytes(here)
        Path("/proc/self/clear_refs").write_text("5")
        jax.block_until_ready(reshard(tree, there, donate=True))
        peak = resident("VmHWM") - others
    return peak / max(layout_bytes(here), layout_bytes(there))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps({f"{source} to {target}": round(measure(source, target), 3) for source, target in PAIRS}))
