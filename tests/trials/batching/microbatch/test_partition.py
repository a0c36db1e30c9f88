import math

from hypothesis import given, settings
from hypothesis import strategies as st

from trials.batching.microbatch.partition import (
    Capacity,
    is_collapse,
    largest_that_fits,
    padded_length,
    partition_rows,
    shard_rows,
)

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.integers(0, 5000), st.integers(1, 4096))
def test_the_search_finds_the_largest_size_in_few_tries(most, upper):
    tried = []
    assert largest_that_fits(lambda size: tried.append(size) or size <= most, upper) == min(most, upper)
    assert len(tried) <= math.ceil(math.log2(upper)) + 1


@seeded
@given(st.integers(0, 300), st.integers(1, 256), st.integers(0, 300))
def test_a_guess_changes_only_the_number_of_tries(most, upper, guess):
    tried = []
    found = largest_that_fits(lambda size: tried.append(size) or size <= most, upper, guess)
    assert found == min(most, upper)
    assert len(tried) <= (2 if guess == most else math.ceil(math.log2(upper)) + 3)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 40)), min_size=1, max_size=80),
    st.integers(1, 64),
    st.integers(1, 300),
)
def test_a_plan_holds_each_row_once_in_micro_batches_that_fit(lengths, rows, length):
    capacity = Capacity.tight(rows, length)
    groups = partition_rows(lengths, capacity.rows_at)
    assert sorted(row for each in groups for row in each) == list(range(len(lengths)))
    assert all(
        len(each) <= capacity.rows_at(padded_length([lengths[row] for row in each])) for each in groups
    )


@seeded
@given(st.lists(st.tuples(st.integers(1, 300)), min_size=1, max_size=80), st.integers(1, 8))
def test_sharding_gives_each_row_to_one_rank_and_balances_them(lengths, ranks):
    shards = shard_rows(lengths, ranks)
    counts, tokens = (
        [len(shard) for shard in shards],
        [sum(lengths[row][0] for row in shard) for shard in shards],
    )
    assert sorted(row for shard in shards for row in shard) == list(range(len(lengths)))
    assert max(counts) - min(counts) <= 1 <= counts[0]
    assert max(tokens) - min(tokens) <= max(lengths)[0]


def test_micro_batches_are_even():
    assert [len(each) for each in partition_rows([(5,)] * 64, lambda length: 20)] == [16] * 4


def test_longer_rows_go_in_smaller_micro_batches():
    capacity = Capacity.tight(20, 50)
    assert [capacity.rows_at(length) for length in (10, 50, 100, 1000)] == [20, 20, 5, 1]
    assert capacity.after_oom(5, 100).rows_at(100) == 2


def test_a_collapse_is_under_both_the_floor_and_the_batch():
    assert [is_collapse(3, 4, 64), is_collapse(4, 4, 64), is_collapse(2, 4, 2)] == [True, False, False]
