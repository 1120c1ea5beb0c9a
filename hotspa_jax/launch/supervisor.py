"""Starts a job's processes through an agent on each host, sees that they end together, and starts them again."""

import contextlib
import itertools
import queue
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hotspa_jax.console import say
from hotspa_jax.distributed import hangs
from hotspa_jax.distributed.addresses import Address
from hotspa_jax.distributed.restarts import BAD_INPUT, DIVERGED, STOPPED, Failure, variables
from hotspa_jax.errors import RunError
from hotspa_jax.launch.link import Inbox, Link, describe_status
from hotspa_jax.launch.roster import Interrupted, Roster
from hotspa_jax.launch.sites import Site
from hotspa_jax.launch.transcript import Transcript

STOP_SECONDS = 900  # to finish a step and save
# An error that comes again soon may be an outage, which restarts at full speed would not outlast.
PAUSE_SECONDS = (0, 5, 15, 45, 120, 300)
SOON_SECONDS = 600


class Ending(NamedTuple):
    """How one start of the job ended."""

    status: int
    cause: str | None = None  # of a failure that a restart may get past
    is_error: bool = False  # and not a kill, a hang or the loss of a host


def supervise(
    sites: Sequence[Site],
    arguments: Sequence[str],
    host: str | None = None,
    port: int | None = None,
    restarts: int = 0,
) -> int:
    """Run `python ARGUMENTS` as every process of a job, and again after each of at most `restarts` failures.

    The coordinator is at `port`, and at `host` while the first site leads. Returns 0, or the status of the first
    process that failed in the last start.
    """
    inbox: Inbox = queue.SimpleQueue()
    roster = Roster(sites)
    failures: list[Failure] = []
    errors_in_a_row = 0
    with _signals_into(inbox):
        try:
            while True:
                began = time.monotonic()
                with roster.connected(inbox, needs_all=not failures) as links:
                    if links:
                        first = links[0]
                        leads = first.site is roster.listed[0]
                        coordinator = Address(host if host and leads else first.site.address, port or first.port or 0)
                        has_other_hosts = [link.site for link in links] != roster.listed
                        _start(links, arguments, coordinator, variables(failures, has_other_hosts))
                        ending = _watch(links, inbox, may_restart=restarts > 0)
                    else:
                        ending = Ending(1, "no host answers", is_error=True)
                    ended = time.time()
                ending = _blaming(roster.silent, ending)
                if not (ending.cause and restarts):
                    return ending.status
                if len(failures) == restarts:
                    say(f"error: giving up after {restarts} restart{'s' * (restarts > 1)}: {ending.cause}")
                    return ending.status or 1
                failures.append(Failure(ended, ending.cause))
                if not ending.is_error or time.monotonic() - began > SOON_SECONDS:
                    errors_in_a_row = 0
                pause = PAUSE_SECONDS[min(errors_in_a_row, len(PAUSE_SECONDS) - 1)]
                errors_in_a_row += ending.is_error
                say(f"restart {len(failures)} of {restarts}" + (f", in {pause} s" if pause else ""))
                _pause(inbox, pause)
        except Interrupted as interruption:
            return 128 + signal.SIGINT if interruption.number == signal.SIGINT else 0


def _blaming(silent: Sequence[Site], ending: Ending) -> Ending:
    """A lost host's peers may fail before its link does. Their error is then only a symptom."""
    if not (silent and ending.is_error and ending.cause):
        return ending
    return Ending(ending.status, f"lost {', '.join(site.name for site in silent)}, and {ending.cause}")


def _start(links: Sequence[Link], arguments: Sequence[str], coordinator: Address, shared: Mapping[str, str]) -> None:
    processes = sum(link.site.processes for link in links)
    job = {**shared, "HOTSPA_COORDINATOR": str(coordinator), "HOTSPA_PROCESSES": str(processes)}
    numbers = map(str, itertools.count())
    for link in links:
        own = list(itertools.islice(numbers, link.site.processes))
        link.send(start=arguments, workers={n: {**link.site.variables, **job, "HOTSPA_PROCESS_ID": n} for n in own})


def _watch(links: Sequence[Link], inbox: Inbox, may_restart: bool) -> Ending:
    """Follow the agents' reports until all processes have ended or one fails."""
    running = sum(link.site.processes for link in links)
    transcript = Transcript()
    errors: dict[int, str] = {}  # each process's last message of one
    is_asked = False  # to stop, by a signal to the launcher itself
    stopped = None  # the cause of a stop that came from elsewhere
    deadline = None

    def stop() -> float:
        for link in links:
            link.send(stop=True)
        return time.monotonic() + STOP_SECONDS

    def failure(status: int, cause: str, is_error: bool = False) -> Ending:
        return Ending(status, None if is_asked else cause, is_error)

    while running:
        try:
            link, report = inbox.get(timeout=0.5)
        except queue.Empty:
            link = None
            report = {}
        if link and link not in links:  # of an earlier start
            continue
        where = f"process {report.get('process')} on {link.site.name}" if link else ""
        match report:
            case {"line": line} if hangs.OPENING in line:  # it names the stuck process, which the first to exit is not
                transcript.show(age=0)
                say(line)
                return failure(1, line.removeprefix("error: ").removesuffix(hangs.CLOSING))
            case {"process": process, "line": line}:
                transcript.add(process, line)
                if line.startswith("error: "):
                    errors[process] = line.removeprefix("error: ")
            case {"status": 0}:
                running -= 1
            # A worker dies of SIGTERM only in its first moments, before it can answer one.
            case {"status": status} if status == STOPPED or (status == -signal.SIGTERM and deadline):
                running -= 1
                stopped = "a signal to one of its processes stopped the job"
                deadline = deadline or stop()  # the others may still be waiting for it to join
            case {"process": process, "status": status} if status in (BAD_INPUT, DIVERGED):
                transcript.end_with(process)
                if len(links) > 1:  # it came with its message, and where from matters only if there is a choice
                    say(f"{where} ends the job")
                return Ending(BAD_INPUT if status == BAD_INPUT else 1)
            case {"process": process, "status": status}:
                transcript.end_with(process)
                cause = f"{where} {describe_status(status)}"
                say(f"{cause}, which ends the job")
                if status < 0:
                    return failure(128 - status, cause)
                return failure(status, f"{where}: {errors[process]}" if process in errors else cause, is_error=True)
            case {"frozen": seconds} if may_restart:
                say(f"{where} has been frozen for {seconds} s, which ends the job")
                return failure(1, f"{where} was frozen")
            case {"ended": reason} if link:
                say(f"error: lost {link.site.name}, which ends the job: {reason}")
                return failure(1, f"lost {link.site.name}: {reason}")
            case {"signal": _} if not is_asked:
                is_asked = True
                deadline = deadline or stop()
                say("stopping once this step is saved; Ctrl-C now ends the job without saving")
            case {"signal": signal.SIGINT}:
                return Ending(128 + signal.SIGINT)
        if deadline is not None and time.monotonic() > deadline:
            if is_asked or not may_restart:
                raise RunError(f"the job had not stopped after {STOP_SECONDS} s, and was killed")
            break
        transcript.show()
    transcript.show(age=0)
    return failure(0, stopped) if stopped else Ending(0)


def _pause(inbox: Inbox, seconds: float) -> None:
    """Wait, and heed a signal that has come since the job ended."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(queue.Empty):
        while True:
            link, report = inbox.get(timeout=max(deadline - time.monotonic(), 0))
            if link is None:
                raise Interrupted(report["signal"])


@contextlib.contextmanager
def _signals_into(inbox: Inbox) -> Iterator[None]:
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as undo:
        for number in numbers:
            earlier = signal.signal(number, lambda number, _: inbox.put((None, {"signal": number})))
            undo.callback(signal.signal, number, earlier)
        yield
