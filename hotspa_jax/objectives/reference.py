"""The weights that a run started from, against which DPO and the KL term measure. They stay off the devices."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from hotspa_jax.distributed import peers
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.spec import StepSpec

NAME = "reference"  # in the run folder

Read = Callable[[str, Mapping[str, Any]], Weights]  # the arrays that a run keeps under a name, laid out as described


def trained_home(spec: StepSpec) -> dict[str, Any]:
    """All that the reference has of its own, since it shares the frozen weights. Under LoRA that is very little."""
    return {name: spec.home_tensors[name] for name in spec.route.trained}


class Reference:
    """They are read from the run folder on first use. Each process then keeps its shards in the host's memory."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._parked: Any = None

    def weights(self, spec: StepSpec) -> Weights:
        if self._parked is None:
            with peers.together():
                self._parked = jax.tree.map(_Parked, self._read(NAME, trained_home(spec)))
        return jax.tree.map(_Parked.on_devices, self._parked)

    def forget(self) -> None:
        """Free the host's memory. A change of the home layout needs this too."""
        self._parked = None


class _Parked:
    def __init__(self, array: jax.Array) -> None:
        self._shape = array.shape
        self._sharding = array.sharding
        self._shards = {shard.device: np.array(shard.data) for shard in array.addressable_shards}

    def on_devices(self) -> jax.Array:
        shards = [jax.device_put(shard, device) for device, shard in self._shards.items()]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards)
