from trials.batching.microbatch.length_buckets import CostModel, bucket_by_length


def buckets(short):
    """Splits 64 rows of 16 tokens and 64 shorter ones, where a pass costs as much as 50 tokens."""
    lengths, cost = [(16,), (short,)] * 64, CostModel(fixed=50, per_token=1, per_pair=0)
    return bucket_by_length([range(128)], [(16,)] * 128, lengths, lambda _: 128, cost)


def test_uneven_rows_are_split_by_length():
    assert buckets(short=8) == [list(range(0, 128, 2)), list(range(1, 128, 2))]


def test_a_saving_of_a_tenth_is_not_worth_new_shapes():
    assert buckets(short=12) is None
