"""gs://, against a stand-in. The job is a process of its own, because the clients read their variables only once."""

import json
import os
import subprocess
import sys
import threading

import pytest

from tests.storage.gcs_stand_in import StandIn

JOB = """if True:
    import sys
    import pytest
    from hotspa_jax import InputError, Trainer, storage
    from tests import tiny

    (storage.locate("gs://bucket/data") / "part.jsonl").write_bytes(tiny.DOCUMENTS.read_bytes())
    for steps in 4, 8:
        changes = {"steps": steps, "data.files": ["gs://bucket/d*/*.jsonl"], "compile_cache": sys.argv[1]}
        trainer = Trainer(tiny.config("gs://bucket/run", changes))
        with pytest.raises(InputError, match="in use by another job"):
            Trainer(tiny.config("gs://bucket/run", changes))
        assert trainer.steps_done == steps - 4
        trainer.fit()
"""


@pytest.mark.slow
def test_a_run_resumes_in_a_stand_in_for_the_store(fresh, unbroken):
    with StandIn() as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GOOGLE_")}
        command = [sys.executable, "-c", JOB, str(fresh / "compiled")]
        done = subprocess.run(command, env=variables | store.variables, capture_output=True, text=True, timeout=200)
        store.shutdown()
    assert done.returncode == 0 and all("TOKEN_FOR_TESTING" in line for line in done.stderr.splitlines()), done.stderr
    steps = map(json.loads, store.files["run/metrics.jsonl"][0].splitlines())
    assert [(step["step"], step["loss"], step["grad_norm"]) for step in steps] == unbroken
    kept = {name.split("/")[2] for name in store.files if name.startswith("run/checkpoints/")}
    assert kept == {"step-00000006", "step-00000008"}
