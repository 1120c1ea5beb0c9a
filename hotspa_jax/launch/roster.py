"""Which hosts a job runs on: those of its hostfile that answer, and spares in the places of those that do not."""

import contextlib
import queue
import time
from collections.abc import Iterator, Sequence

from hotspa_jax.console import say
from hotspa_jax.errors import InputError
from hotspa_jax.launch.link import Inbox, Link, close_links
from hotspa_jax.launch.sites import Site

ANSWER_SECONDS = 300  # for a host that lets ssh in but starts no agent, as when its file system hangs


class Interrupted(Exception):
    """A signal came while no worker ran."""

    def __init__(self, number: int) -> None:
        self.number = number


class Roster:
    """A job has a place for each host that is no spare. A place whose host is left out is tried again at each start."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.listed = [site for site in sites if not site.is_spare]
        self._places = list(self.listed)
        self._spares = [site for site in sites if site.is_spare]  # a host that is replaced joins them, last
        self.silent: list[Site] = []  # at the end of the last start

    @contextlib.contextmanager
    def connected(self, inbox: Inbox, needs_all: bool) -> Iterator[list[Link]]:
        """Yield a link to each host that answers, in the order of their places. The block's end kills their workers."""
        links: dict[int, Link] = {}
        try:
            self._call(links, inbox, needs_all)
            yield [links[place] for place in sorted(links)]
        finally:
            self.silent = close_links(list(links.values()))

    def _call(self, links: dict[int, Link], inbox: Inbox, needs_all: bool) -> None:
        """Fill `links`, by place."""
        untried = list(self._spares)
        deadlines = {}

        def call(place: int) -> None:
            links[place] = Link(self._places[place], inbox, may_lead=place == 0 or not needs_all)
            deadlines[place] = time.monotonic() + ANSWER_SECONDS

        for place, site in enumerate(self._places):
            if site in self.silent and untried:  # to call it first would cost ssh's timeout
                self._replace(place, untried.pop(0), "it was lost")
                untried.append(site)
            call(place)
        while waiting := [place for place, link in links.items() if link.port is None]:
            late = min(waiting, key=deadlines.__getitem__)
            try:
                link, report = inbox.get(timeout=max(deadlines[late] - time.monotonic(), 0))
            except queue.Empty:
                link = links[late]
                report = {"ended": f"no answer in {ANSWER_SECONDS} s"}
            if link is None:
                raise Interrupted(report["signal"])
            if link not in links.values():  # of an earlier start
                continue
            if "port" in report:
                link.port = report["port"]
                continue
            place = self._places.index(link.site)
            close_links([links.pop(place)])
            if untried:
                self._replace(place, untried.pop(0), report["ended"])
                call(place)
            elif needs_all:
                raise InputError(f"cannot start on {link.site.name}: {report['ended']}")
            else:
                say(f"leaving out {link.site.name}: {report['ended']}")

    def _replace(self, place: int, spare: Site, reason: str) -> None:
        say(f"{spare.name} takes the place of {self._places[place].name}: {reason}")
        self._spares.remove(spare)
        self._spares.append(self._places[place])
        self._places[place] = spare
