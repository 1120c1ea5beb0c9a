"""The supervisor's end of the exchange that `agent.py` describes."""

import contextlib
import json
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from hotspa_jax.errors import InputError
from hotspa_jax.launch.agent import HEARTBEAT_SECONDS
from hotspa_jax.launch.sites import Site

HANG_UP_SECONDS = 10  # for the agents to kill their workers and exit

Inbox = queue.SimpleQueue[tuple["Link | None", dict[str, Any]]]  # a link's reports, and signals from none


class Link:
    """Reports go to `inbox`; the last is `ended`. Without `may_lead` the site's standard output is dropped."""

    port: int | None = None  # a free one, once the agent has answered

    def __init__(self, site: Site, inbox: Inbox, may_lead: bool) -> None:
        self.site = site
        self._sending = threading.Lock()
        try:
            self._agent = subprocess.Popen(
                site.command,
                stdin=subprocess.PIPE,
                stdout=None if may_lead else subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C would end ssh, and the workers with it, before they had saved
            )
        except OSError as error:
            raise InputError(f"cannot run {site.command[0]} to reach {site.name}: {error.strerror}") from None
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, **order: Any) -> None:
        assert self._agent.stdin is not None
        with self._sending, contextlib.suppress(OSError, ValueError):  # `ended` follows
            self._agent.stdin.write(json.dumps(order).encode() + b"\n")
            self._agent.stdin.flush()

    def hang_up(self) -> None:
        """Make the agent kill its workers and exit."""
        assert self._agent.stdin is not None
        with self._sending, contextlib.suppress(OSError):
            self._agent.stdin.close()

    def reap(self, deadline: float) -> bool:
        """Return whether the agent has ended in good order."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._agent.wait(deadline - time.monotonic())
        self._agent.kill()
        return self._agent.wait() == 0

    def _send_heartbeats(self) -> None:
        while self._agent.poll() is None:
            self.send()
            time.sleep(HEARTBEAT_SECONDS)

    def _listen(self, inbox: Inbox) -> None:
        assert self._agent.stderr is not None
        others = []  # from ssh, a login script or Python itself
        with self._agent.stderr as lines:
            for line in lines:
                try:
                    inbox.put((self, json.loads(line[line.index(b'{"p') :])))
                except ValueError:
                    others.append(line.decode(errors="replace").strip())
        status = self._agent.wait()
        inbox.put((self, {"ended": " ".join(others[-3:]) or f"its agent {describe_status(status)}"}))


def close_links(links: Sequence[Link]) -> list[Site]:
    """End the agents with their workers, and return the sites that did not confirm it."""
    for link in links:
        link.hang_up()
    deadline = time.monotonic() + HANG_UP_SECONDS
    return [link.site for link in links if not link.reap(deadline)]


def describe_status(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"
