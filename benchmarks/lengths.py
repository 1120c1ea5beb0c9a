"""Document lengths with Wikipedia's long tail."""

from pathlib import Path

import numpy as np

# Of 100,000 Wikipedia articles, from the token counts that FlexSP publishes (PKU-DAIR/Hetu-Galvatron).
QUANTILES = {
    **{0: 17, 0.01: 39, 0.1: 87, 0.25: 145, 0.5: 345, 0.75: 856},
    **{0.9: 2097, 0.99: 10281, 0.999: 35422, 0.9999: 93761},
}


def draw(count: int, seed: int, path: str | Path | None = None) -> np.ndarray:
    """Token counts drawn from a file with one on each line or, without one, from the quantiles."""
    random = np.random.default_rng(seed)
    if path is not None:
        return random.choice(np.loadtxt(path, np.int64, ndmin=1, encoding="utf-8-sig"), count)
    # Between quantiles the tail is a power law: straight in the logarithms of length and of rarity.
    rarity = -np.log1p(-np.array(list(QUANTILES)))
    logs = np.interp(random.exponential(size=count), rarity, np.log(list(QUANTILES.values())))
    return np.exp(logs).round().astype(np.int64)
