import jax
import numpy as np

from hotspa_jax.decoding import programs, sizes
from hotspa_jax.decoding.request import Request
from hotspa_jax.decoding.session import Session
from hotspa_jax.decoding.stream import Stream
from tests.decoding.engines import SETTINGS, STACKED, assert_greedy
from tests.decoding.test_engine import MODEL, PROMPTS, WEIGHTS


def test_a_stream_computes_only_what_its_last_sequence_lacks(monkeypatch):
    monkeypatch.setattr(sizes, "CPU", STACKED)
    monkeypatch.setattr(programs, "SMALLEST_CACHE", 24 * 32)  # 32 places
    stream = Stream(MODEL, WEIGHTS.items(), jax.devices("cpu")[:5], context=64)  # tp 4
    forward = Session._forward
    prefilled = []

    def counted(self, pieces, shape):
        prefilled[-1] += sum(len(tokens) for _, tokens in pieces[0]) if shape.width > 1 else 0
        return forward(self, pieces, shape)

    monkeypatch.setattr(Session, "_forward", counted)
    prompts, groups = [], []

    def continued(prompt):
        prefilled.append(0)
        prompts.append(prompt)
        groups.append([list(stream(Request([np.array(prompt)], **SETTINGS | {"max_tokens": 5})))])
        return [*prompt, *groups[-1][0]]

    first = continued(PROMPTS[3])
    second = continued([*first, 7, 8, 9])  # a chat's next turn
    continued([*second[:15], 100, 100, 100])  # one that a template has rewritten partway
    continued(second[:4])
    continued([*second, *PROMPTS[3]])  # for which the cache grows
    assert prefilled == [12, 3, 2, 0, 38]
    assert_greedy(MODEL, WEIGHTS, prompts, groups)
