import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import lengths as wikipedia
from hotspa_jax.config import BucketConfig
from hotspa_jax.costs.machines import NODES
from hotspa_jax.costs.model import CostModel, RouteCosts
from hotspa_jax.costs.network import Network
from hotspa_jax.costs.shape import useful_flops
from hotspa_jax.dispatch.packing import Unpacked, split_rows, write_row
from hotspa_jax.dispatch.policies import POLICIES, by_cost, by_length, predicted_seconds
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.settings import resolve_architecture

MODEL = resolve_architecture({"preset": "llama2-7b"})
CHAINS = {
    "hotspa": [{"max_len": 4096}, {"max_len": 16384, "tp": 2, "pp": 2}, {"max_len": 32768, "tp": 4, "pp": 2}],
    "mixed": [{"max_len": 1024, "fsdp": 4, "row_tokens": 4096}, {"max_len": 32768, "cp": 4, "replica_shares": [3, 1]}],
    "groups": [
        {"max_len": 2048, "cp": 2, "min_cp": 1, "fsdp": 2, "replica_shares": [3, 1]},
        {"max_len": 32768, "cp": 4, "min_cp": 1, "pp": 2},
    ],
    "static": [{"max_len": 32768, "tp": 4}],
    "shares": [{"max_len": 4096, "tp": 4, "replica_shares": [3, 1]}],
}


@functools.cache
def costs_of(chain):
    buckets = resolve_buckets([BucketConfig(**bucket) for bucket in CHAINS[chain]], 8, MODEL)
    cost_model = CostModel(MODEL, np.dtype("float16"), Network([NODES["H100"]]))
    return RouteCosts(cost_model, buckets)


def rows_of(parts, lengths):
    """By max_len: for each replica its rows, as lengths."""
    return {
        bucket.max_len: [[lengths[row.documents].tolist() for row in rows] for rows in part.lanes]
        for bucket, part in parts.items()
    }


def test_a_row_restarts_positions_and_has_no_target_across_a_boundary():
    extras = [{"weight": np.array([2.0, 3.0])}, {"weight": np.array(4.0)}]
    row = write_row([np.array([5, 6, 7]), np.array([8, 9])], 7, extras=extras)
    ids, targets, positions = (field.tolist() for field in row[:3])
    assert row.extras["weight"].tolist() == [2, 3, 0, 4, 0, 0, 0]
    assert ids == [5, 6, 7, 8, 9, 0, 0]
    assert targets == [6, 7, -1, 9, -1, -1, -1]
    assert positions == [0, 1, 2, 0, 1, 0, 0]


@given(
    st.lists(
        st.integers(1, 600) | st.integers(1, 32768) | st.sampled_from([1024, 4096, 4097]), min_size=1, max_size=80
    ),
    st.sampled_from(["hotspa", "mixed", "groups"]),
    st.sampled_from(sorted(POLICIES)),
)
def test_every_document_runs_once_where_it_fits(lengths, chain, policy):
    lengths, costs, placed = np.array(lengths), costs_of(chain), []
    for bucket, part in POLICIES[policy](lengths, costs).items():
        strategy, rows = bucket.strategy, [row.documents for row in part.rows]
        members = [index for row in rows for index in row]
        placed += members
        assert all(lengths[row.documents].sum() <= row.shape.tokens <= bucket.row_tokens for row in part.rows)
        assert lengths[members].max() <= bucket.max_len
        if policy == "by_length":
            assert not any(lengths[members].min() <= other.max_len < bucket.max_len for other in costs.rows)
        # Whatever shares a collective runs the same shapes in the same order, or the step would hang.
        width = strategy.lanes // strategy.replicas
        for lane, own in enumerate(part.lanes):
            leader = lane - lane // width % strategy.fsdp * width
            assert [row.shape for row in own] == [row.shape for row in part.lanes[leader]]
            for place, row in enumerate(own):
                first = lane - lane % row.shape.lanes
                assert all(other[place] is row for other in part.lanes[first : first + row.shape.lanes])
    assert sorted(placed) == list(range(len(lengths)))


@pytest.mark.parametrize("policy", sorted(POLICIES))
def test_few_documents_still_keep_every_replica_busy(policy):
    [part] = POLICIES[policy](np.full(9, 10), costs_of("mixed")).values()
    assert [[len(row.documents) > 0 for row in rows] for rows in part.lanes] == [[True]] * 8


def test_short_documents_fill_the_gaps_of_a_long_row():
    lengths = np.array([20000] + [4000] * 83)
    rows = rows_of(by_cost(lengths, costs_of("hotspa")), lengths)
    assert rows == {4096: [[[4000]] * 10] * 8, 32768: [[[20000, 4000, 4000, 4000]]]}


def test_a_bucket_that_does_not_repay_its_switch_joins_a_longer_one():
    lengths, costs = np.array([16000] * 2 + [500] * 2), costs_of("hotspa")
    assert list(rows_of(by_length(lengths, costs), lengths)) == [4096, 16384]
    assert list(rows_of(by_cost(lengths, costs), lengths)) == [16384]
    # Here the longer rows have no gaps, so joining takes new rows. Under the same weights they are the cheaper way.
    lengths, costs = np.array([32768] * 3 + [1000]), costs_of("mixed")
    assert list(rows_of(by_cost(lengths, costs), lengths)) == [32768]


def test_rows_are_dealt_by_time_and_not_by_count():
    lengths = np.array([32768] * 2 + [512] * 64 * 3)
    [replicas] = rows_of(by_cost(lengths, costs_of("static")), lengths).values()
    assert sorted(sum(row == [32768] for row in rows) for rows in replicas) == [1, 1]
    lengths = np.array([32768] + [512] * 64 * 2)
    [replicas] = rows_of(by_cost(lengths, costs_of("static")), lengths).values()
    assert [[32768]] in replicas


def test_a_faster_replica_takes_its_share():
    [part] = by_cost(np.full(40, 4096), costs_of("shares")).values()
    assert [len(rows) for rows in part.lanes] == [30, 10]


def test_a_pipelines_rows_rise_in_cost_and_fall_again():
    lengths = np.array([17000, 32000, 25000, 20000, 29000])
    [[rows]] = rows_of(by_cost(lengths, costs_of("hotspa")), lengths).values()
    assert rows == [[17000], [25000], [32000], [29000], [20000]]


def test_wikipedia_lengths_pack_tightly_and_run_faster_by_cost():
    costs, gains = costs_of("hotspa"), []
    for seed in range(10):
        lengths = np.minimum(wikipedia.draw(512, seed), 32768)
        parts = by_cost(lengths, costs)
        assert lengths.sum() > 0.97 * sum(row.shape.tokens for part in parts.values() for row in part.rows)
        gains.append(predicted_seconds(by_length(lengths, costs), costs) / predicted_seconds(parts, costs))
    assert min(gains) > 0.99 and np.mean(gains) > 1.02


def test_useful_flops_are_six_a_weight_and_half_of_attentions_square():
    matrices = 6_738_415_616 - 32000 * 4096 - 65 * 4096
    assert useful_flops(MODEL, np.array([4096])) == 4096 * (6 * matrices + 6 * 32 * 4096 * 4096)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.integers(12, 30), st.integers(1, 5))
def test_rows_taken_several_at_once_are_those_of_first_fit_decreasing(lengths, row_tokens, most):
    expected = []
    for length in sorted(lengths, reverse=True):
        row = next((row for row in expected if sum(row) + length <= row_tokens), None)
        if row is None:
            expected.append([length])
        else:
            row.append(length)
    unpacked, rows = Unpacked(np.array(lengths)), []
    while unpacked.longest:
        taken = unpacked.take_rows(row_tokens, most)
        assert len(taken) <= most
        rows += map(list, taken)
    assert rows == expected


def test_the_fullest_rows_are_halved_first():
    assert split_rows([(9,), (2, 1), (4, 3, 1)], 5) == [(9,), (2, 1), (3,), (4,), (1,)]
    assert sorted(split_rows([(9,), (2, 1)], 8)) == [(1,), (2,), (9,)]


def test_a_document_past_every_row_is_an_error_and_no_endless_loop():
    with pytest.raises(ValueError, match="5000 tokens does not fit a row of 4096"):
        by_cost(np.array([5000, 3]), costs_of("shares"))
