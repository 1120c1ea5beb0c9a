"""`starts.json`: each job that has trained in a run's folder, and the failures before it. Only the report needs it."""

import dataclasses
import json
import logging

from hotspa_jax import storage
from hotspa_jax.distributed.restarts import Failure
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
STARTS = "starts.json"
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Start:
    """Times are in seconds since 1970."""

    began: float
    first_step: int
    first_step_ended: float
    devices: int
    failures: tuple[Failure, ...]  # since the start before; all but the first ended a job that made no step


def read_starts(folder: Location) -> list[Start]:
    path = folder / STARTS
    try:
        stored = json.loads(path.read_bytes())
        storage.check_format(stored["format"], FORMAT, path)
        if storage.is_intact(stored):
            return [
                Start(**start | {"failures": tuple(map(Failure._make, start["failures"]))})
                for start in stored["starts"]
            ]
    except FileNotFoundError:
        return []
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        pass
    log.warning("%s is damaged, so the report lacks the restarts up to now", path)
    return []


def add_start(folder: Location, start: Start) -> None:
    """`start` has all the failures that its launcher has seen, of which earlier starts have recorded some."""
    try:
        starts_over = start.first_step == 1 and not start.failures
        starts = [] if starts_over else read_starts(folder)
        known = {failure for earlier in starts for failure in earlier.failures}
        starts.append(dataclasses.replace(start, failures=tuple(x for x in start.failures if x not in known)))
        content = {"format": FORMAT, "starts": [dataclasses.asdict(each) for each in starts]}
        storage.replace_file(folder / STARTS, storage.sealed(content))
    except (OSError, InputError, RunError) as error:
        log.warning("the report will lack this start, which cannot be added to %s: %s", folder / STARTS, error)
