"""Quantities as people write them: `80 GiB`, `400 Gbit/s`, `312 TFLOP/s`, `36 h`. A unit is never guessed."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

_DECIMAL = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BYTES = {f"{prefix}B": factor for prefix, factor in _DECIMAL.items()}
_BYTES |= {f"{prefix}iB": 1024.0 ** (n + 1) for n, prefix in enumerate("KMGT")}
# GB/s and Gb/s differ eightfold, so case matters.
_RATES = {f"{unit}{per}": factor for unit, factor in _BYTES.items() for per in ("/s", "ps")}
_RATES |= {f"{prefix}{bits}": factor / 8 for prefix, factor in _DECIMAL.items() for bits in ("bit/s", "b/s", "bps")}
_FLOPS = {f"{prefix}{unit}": factor for prefix, factor in _DECIMAL.items() for unit in ("FLOP/s", "FLOPS", "FLOPs")}
_TIMES = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "us": 1e-6, "µs": 1e-6, "ms": 1e-3}
_TIMES |= {
    f"{word}{plural}": seconds
    for word, seconds in [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86400), ("week", 604800)]
    for plural in ("", "s")
}


def _parser(units: dict[str, float], examples: str) -> Callable[[Any], float]:
    """Make a function that reads a number and one of `units`, and returns their product."""

    def parse(value: Any) -> float:
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?\s*(\S*)\s*", str(value))
        number, exponent, unit = match.groups("") if match else ("0", "", "")
        if match and not unit:
            raise ValueError(f"{value} needs a unit, as in {examples}")
        if unit not in units or not float(number):
            raise ValueError(f"should be a number above 0 and a unit, as in {examples}, but is {value!r}")
        return float(number + exponent) * units[unit]

    return parse


def parse_duration(text: str) -> float:
    """Read a duration, in seconds. It may have several terms, as `1h30min` does."""
    terms = re.split(r"(?<=[a-df-z])\s*(?=\d)", text)  # an e belongs to its number
    return sum(map(_parser(_TIMES, "90 min, 36 h or 3 d"), terms))


parse_bytes = _parser(_BYTES, "80 GiB or 24 GB")
Bytes = Annotated[float, BeforeValidator(parse_bytes)]
Rate = Annotated[float, BeforeValidator(_parser(_RATES, "300 GB/s or 400 Gbit/s"))]
Flops = Annotated[float, BeforeValidator(_parser(_FLOPS, "312 TFLOP/s"))]
Latency = Annotated[float, BeforeValidator(_parser(_TIMES, "20 us or 1 ms"))]


def show_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def show_duration(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds >= 2 * _TIMES[unit]), "s")
    return f"{seconds / _TIMES[unit]:,.1f} {unit}"


def exact_duration(seconds: float) -> str:
    """Write a duration as a config would give it, such as `30min`."""
    for unit in ("h", "min"):
        if seconds % _TIMES[unit] == 0:
            return f"{seconds / _TIMES[unit]:g}{unit}"
    return f"{seconds:g}s"
