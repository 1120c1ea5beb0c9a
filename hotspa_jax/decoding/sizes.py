"""The shapes of decoding's programs. They follow from the platform, so that no prompt compiles anything."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Each is for one replica."""

    batches: tuple[int, ...]  # the sequences of a decoding step: it takes the smallest that holds those still running
    pieces: int  # of prompts, in one call of the prefill
    piece_tokens: int
    keys_per_turn: int  # of attention's loop over the cache
    # XLA's CPU back end would copy each layer's weights out of their stack for every token, and widen them to fp32.
    # So there that is done once, and each layer is a call of one program.
    unstacked: bool
    weight_first: bool  # in a decoding step's products; see `Matrix`


CPU = Sizes(batches=(4, 16, 32), pieces=16, piece_tokens=16, keys_per_turn=32, unstacked=True, weight_first=True)
GPU = Sizes(batches=(16, 64, 256), pieces=16, piece_tokens=128, keys_per_turn=256, unstacked=False, weight_first=False)


def sizes_for(platform: str) -> Sizes:
    return CPU if platform == "cpu" else GPU
