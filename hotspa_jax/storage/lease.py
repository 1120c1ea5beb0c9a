"""A lock for a folder in a bucket, where nothing dies with a process.

Holders are numbered, and each claims its number by creating the file of that name, which a store lets only one writer
do. The highest number holds the lease. It rewrites its file every few seconds, and one that has stopped doing so for
`EXPIRY_SECONDS` may be replaced. No two clocks are compared.

A holder that was only frozen or cut off must not write once it is replaced. So when its last renewal is too old to
rule that out, each write under the folder first renews, and raises if there is a higher number.
"""

import contextlib
import json
import os
import secrets
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

from hotspa_jax.errors import RunError
from hotspa_jax.storage.address import Address, fences
from hotspa_jax.storage.files import check_format, try_lock

FORMAT = 1
RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
WATCH_SECONDS = 0.5  # between two looks at a holder that may be dead
STAMP_SECONDS = 1.0  # to which a store rounds the time of a write


class Lease:
    """Held from `take` until `release`. Its files lie in `claims`, and it guards the writes under `guarded`."""

    def __init__(self, claims: Address, guarded: Address, number: int) -> None:
        self.number = number
        self._claims = claims
        self._guarded = guarded
        self._token = secrets.token_hex(16)
        self._renewals = 0
        self._renewed = time.monotonic()  # when the last renewal that succeeded began
        self._is_lost = False
        self._renewing = threading.Lock()
        self._released = threading.Event()
        # The system unlocks this file when the process dies, which tells a successor on this host at once.
        self._sign_of_life = os.open(_sign_of_life(self._token), os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # then a successor cannot lock it either, and waits
            try_lock(self._sign_of_life)

    @classmethod
    def take(cls, claims: Address, guarded: Address) -> Self | None:
        """None if it has a live holder. Telling a dead one on another host takes up to `EXPIRY_SECONDS`."""
        number = _highest(claims)
        before = _claim(claims, number)
        last_words = _read(before) if number else b""
        if last_words and not _has_ended(before, last_words):
            return None
        lease = cls(claims, guarded, number + 1)
        is_ours = False
        try:
            if _claim(claims, lease.number).create(lease._state()):
                # The last holder may have renewed just before, or a later one may have removed this number's file.
                is_ours = _read(before) == last_words and _highest(claims) == lease.number
                for stale in _others(claims, lease.number) if is_ours else [_claim(claims, lease.number)]:
                    stale.unlink(missing_ok=True)
        except BaseException:
            lease._end_life()
            raise
        if not is_ours:
            lease._end_life()
            return None
        fences[guarded] = lease.check
        threading.Thread(target=lease._keep_renewing, daemon=True).start()
        return lease

    def check(self) -> None:
        """Raise a RunError unless the lease is still held."""
        if not self._is_lost and time.monotonic() - self._renewed > EXPIRY_SECONDS - RENEW_SECONDS:
            self._renew()
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """As far as is known, without asking the store."""
        if self._is_lost:
            raise RunError(
                f"another job has taken {self._guarded}, after this one was frozen or cut off from the store for "
                f"{EXPIRY_SECONDS:g} s; this one writes no more"
            )

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._end_life()
        # The garbage collector may call this in any thread, so it must not wait long for one.
        if not self._is_lost and self._renewing.acquire(timeout=RENEW_SECONDS):
            with contextlib.suppress(OSError, RunError):  # then it expires
                self._write()
            self._renewing.release()
        if fences.get(self._guarded) == self.check:
            del fences[self._guarded]

    def _keep_renewing(self) -> None:
        while not (self._released.wait(RENEW_SECONDS) or self._is_lost):
            with contextlib.suppress(OSError, RunError):  # `check` reports it, if it lasts until a write
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            start = time.monotonic()
            self._renewals += 1
            self._write()
            self._is_lost |= _highest(self._claims) != self.number
            self._renewed = start

    def _write(self) -> None:
        _claim(self._claims, self.number).write_past_fences(self._state())

    def _state(self) -> bytes:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        state = {"format": FORMAT, **holder, "renewals": self._renewals, "released": self._released.is_set()}
        return json.dumps(state).encode()

    def _end_life(self) -> None:
        _sign_of_life(self._token).unlink(missing_ok=True)
        os.close(self._sign_of_life)


def _has_ended(claim: Address, last_words: bytes) -> bool:
    """Whether a holder has released its lease, has died, or lets it expire."""
    state = _parse(last_words)
    check_format(state.get("format", FORMAT), FORMAT, claim)
    if state.get("released") or (state.get("host") == socket.gethostname() and _has_died(str(state.get("token")))):
        return True
    clock = claim.with_name("clock")
    clock.write_past_fences(b"")
    with contextlib.suppress(FileNotFoundError):  # another has taken over, and tidied up
        silent_for = max(clock.modified() - claim.modified() - STAMP_SECONDS, 0)
        deadline = time.monotonic() + EXPIRY_SECONDS - silent_for
        while _read(claim) == last_words:
            if time.monotonic() >= deadline:
                return True
            time.sleep(WATCH_SECONDS)
    return False


def _has_died(token: str) -> bool:
    with contextlib.suppress(OSError), _sign_of_life(token).open("r+b") as file:
        if try_lock(file.fileno()):
            _sign_of_life(token).unlink()
            return True
    return False


def _sign_of_life(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"hotspa-lease-{Path(token).name}")


def _claim(claims: Address, number: int) -> Address:
    return claims / f"{number:08}"


def _highest(claims: Address) -> int:
    return max((int(claim.name) for claim in claims.iterdir() if claim.name.isdigit()), default=0)


def _others(claims: Address, number: int) -> list[Address]:
    return [claim for claim in claims.iterdir() if claim.name.isdigit() and int(claim.name) < number]


def _read(claim: Address) -> bytes:
    try:
        return claim.read_bytes()
    except FileNotFoundError:
        return b""


def _parse(text: bytes) -> dict[str, Any]:
    """A damaged claim says nothing, so it expires."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(text))
    return {}
