import shutil

import pytest

from hotspa_jax import Trainer
from tests.run import tiny


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A copy of a run's folder at step 4, and the results of that run, unbroken, at step 8."""
    root = tmp_path_factory.mktemp("trained")
    trainer = Trainer(tiny.config(root / "run", {"steps": 8}))
    for _ in range(4):
        trainer.step()
    trainer.save()
    shutil.copytree(root / "run", root / "at4")
    trainer.fit()
    return root / "at4", tiny.results(root / "run")


@pytest.fixture
def stored(trained, tmp_path):
    """A run with checkpoints of steps 2 and 4, which is in its second epoch."""
    return shutil.copytree(trained[0], tmp_path / "run")


@pytest.fixture
def unbroken(trained):
    return trained[1]


@pytest.fixture
def fresh(trained, tmp_path):
    """A run folder with nothing but compiled programs, which spare the test some seconds."""
    return shutil.copytree(trained[0] / "compiled", tmp_path / "run/compiled").parent
