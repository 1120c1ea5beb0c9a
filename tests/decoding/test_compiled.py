"""What XLA makes of decoding for H100s."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hotspa_jax.tools.absent import missing_compiler


@pytest.mark.exhaustive
def test_no_program_copies_the_cache_or_a_layers_weights():
    if missing_compiler():
        pytest.skip('needs pip install ".[check]"')
    command = [sys.executable, "-m", "tests.decoding.compile_layers"]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"} | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE)
    temporaries = json.loads(done.stdout.splitlines()[-1])
    # A device has 1 GiB of cache for each layer, and 43 MiB of each matrix of a layer's MLP.
    assert max(temporaries.values()) < 2**30
    assert temporaries["layers 16 x 1"] < 43 * 2**20
