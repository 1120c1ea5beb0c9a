"""What `hotspa launch` and its workers tell each other about restarts: exit statuses one way, variables the other."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

BAD_INPUT = 2
DIVERGED = 70
STOPPED = 75  # on a signal, before the last step

FAILURES = "HOTSPA_FAILURES"
OTHER_HOSTS = "HOTSPA_OTHER_HOSTS"
MOST_PASSED = 100  # failures, since a variable's size is limited
CAUSE_LENGTH = 300


class Failure(NamedTuple):
    time: float  # since 1970, by the launcher's clock
    cause: str


def variables(failures: Sequence[Failure], other_hosts: bool) -> dict[str, str]:
    newest = [(time, cause[:CAUSE_LENGTH]) for time, cause in failures[-MOST_PASSED:]]
    return {FAILURES: json.dumps(newest, ensure_ascii=False), OTHER_HOSTS: "1" if other_hosts else ""}


def earlier_failures() -> list[Failure]:
    """Those after which the launcher has started this job again, oldest first."""
    return [Failure(*failure) for failure in json.loads(os.environ.get(FAILURES) or "[]")]


def has_other_hosts() -> bool:
    """Whether a host has been left out or replaced, so that the config's buckets were written for other devices."""
    return bool(os.environ.get(OTHER_HOSTS))
