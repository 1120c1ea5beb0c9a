"""What to say of a hung job, from what each of its processes last reported."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from hotspa_jax.config.units import exact_duration

OPENING = "error: the job hangs"  # by which `hotspa launch` knows the message
CLOSING = ". Run it again to resume from its last checkpoint"
NAMED = 4  # processes in one message


class Report(NamedTuple):
    host: str
    step: int
    activity: str | None  # such as "evaluating"; None outside the Trainer's calls
    progress: int  # counts the places that it has reached, which are the same for all processes
    expired: float | None = None  # the timeout, once it has waited that long in one place


def describe_hang(reports: Mapping[int, Report], silent: Collection[int], processes: int) -> str:
    """Word the error. `reports` are by rank, and may lack some; `silent` processes' reports have stopped coming."""
    expired = next((report for report in reports.values() if report.expired), None)
    answering = [report for process, report in reports.items() if process not in silent]
    waiting = expired or max(answering, key=lambda report: report.progress)
    parts = []
    if waiting.expired:
        parts.append(f"no progress for {exact_duration(waiting.expired)} (watch.step_timeout) {_place(waiting)}")
    if processes > 1:
        parts.append(_blame(reports, silent, processes))
    return f"{OPENING} at step {waiting.step}: {'; '.join(parts)}{CLOSING}"


def _blame(reports: Mapping[int, Report], silent: Collection[int], processes: int) -> str:
    if silent:
        return f"no answer from {_names(silent, reports)}, which may be frozen, killed or cut off"
    least = min(report.progress for report in reports.values())
    behind = [process for process, report in reports.items() if report.progress == least]
    if len(behind) < len(reports):
        return f"the others wait for {_names(behind, reports)}, stuck {_place(reports[behind[0]])}"
    if len(reports) < processes:
        return "it is not known which process is stuck"
    return "all processes wait at the same place, so suspect a device or the network"


def _place(report: Report) -> str:
    return f"while {report.activity}" if report.activity else "outside the Trainer's calls"


def _names(processes: Collection[int], reports: Mapping[int, Report]) -> str:
    names = [f"process {process} on {reports[process].host}" for process in sorted(processes)]
    if len(names) > NAMED:
        return f"{', '.join(names[:NAMED])} and {len(names) - NAMED} more"
    return ", ".join(names)
