import pickle

import pytest
from datasets import Dataset

from trials.data.tokenized_rows import TokenizedRows

KEYS = [9, 0, 4, 3, 4, 8]


@pytest.fixture
def file(tmp_path):
    """Holds ten rows in record batches of four."""

    def row(given):
        at = given["at"]
        return {
            "ids": list(range(at)),
            "score": at / 3,
            "text": "é" * at,
            "gaps": [at, None],
            "pairs": [[at]],
        }

    path = str(tmp_path / "rows.arrow")
    Dataset.from_dict({"at": list(range(10))}).map(row, cache_file_name=path, writer_batch_size=4)
    return path


def test_a_batch_has_the_values_and_types_that_datasets_gives(file):
    ours, stock = (each.from_file(file).__getitems__(KEYS) for each in (TokenizedRows, Dataset))
    assert repr(ours) == repr(stock)


def test_a_copy_follows_its_own_columns_and_format(file):
    rows = TokenizedRows.from_file(file)
    batch = rows.__getitems__(KEYS)
    assert pickle.loads(pickle.dumps(rows)).__getitems__(KEYS) == batch
    assert list(rows.remove_columns(["ids", "text", "gaps"]).__getitems__([1])[0]) == ["at", "score", "pairs"]
    assert rows.with_format(columns=["at"]).__getitems__([1]) == [{"at": 1}]
    assert rows.with_format("numpy").__getitems__([2])[0]["ids"].shape == (2,)
