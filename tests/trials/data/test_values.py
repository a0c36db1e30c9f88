import pytest

from trials.data.loading import open_split


def numbers(*cells, delimiter=";"):
    return f"text{delimiter}label\n" + "".join(f'row{delimiter}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (numbers("1.5", "-2", "1e3", ".25", delimiter=","), {}, [1.5, -2, 1000, 0.25]),
        (numbers("1,5", "\N{MINUS SIGN}2,25", " 3 "), {}, [1.5, -2.25, 3]),
        (numbers("1,125", "0,5"), {}, [1.125, 0.5]),
        (numbers("1,125", "0.5"), {}, [1125, 0.5]),
        (numbers("1.125", "1.234,5", "1\u00a0234,5"), {}, [1125, 1234.5, 1234.5]),
        (numbers("1.125", "2", delimiter=","), {}, [1.125, 2]),
        (numbers("0,125"), {}, [0.125]),
        (numbers("1", "2"), {}, [1, 2]),
        (numbers("1,125"), {"decimal": ","}, [1.125]),
        (numbers("1,125"), {"decimal": "."}, [1125]),
    ],
)
def test_numbers(data, content, settings, expected):
    assert [label for _, label in data.load(content, task="number", **settings).rows()] == expected


def test_json_numbers_do_not_follow_the_decimal_mark(data):
    content = '{"text": "a", "label": 1.125}\n{"text": "b", "label": "0,5"}\n'
    loaded = data.load(content, "jsonl", "number")
    assert (
        loaded.splits.fingerprint
        == data.load("text;label\na;1,125\nb;0,5\n", task="number").splits.fingerprint
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (numbers("2", "1,234", delimiter=","), "may mean 1234 or 1.234. Set data.decimal"),
        (numbers("2", "1.234"), "may mean 1.234 or 1234"),
        (numbers("0.5", "0,5"), "read with a decimal point"),
        (numbers("2", ""), "has no number"),
        (numbers("2", "nan"), "not a finite number"),
        (numbers("2", "1_0"), "not a finite number"),
        (numbers("2", "1e39"), "too large"),
    ],
)
def test_bad_numbers(data, content, message):
    error = str(data.refusal(content, task="number"))
    assert "train.csv:3: column 'label'" in error
    assert message in error


def test_a_totals_row_is_pointed_out(data):
    loaded = data.load("text,label\na,1\nb,2\nTotal,3\n", task="number")
    assert "train.csv:4: this last row looks like a total" in loaded.splits.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("jsonl", """{"tokens": ["[", "Ann", "'s"], "tags": ["O", "B", "O"]}"""),
        ("csv", "tokens,tags\n[ Ann 's,O  B O\n"),
        ("tsv", """tokens\ttags\n["[", "Ann", "'s"]\t["O","B","O"]\n"""),
        ("tsv", """tokens\ttags\n['[', 'Ann', "'s"]\t['O', 'B', 'O']\n"""),
        ("tsv", """tokens\ttags\n['[' 'Ann' "'s"]\t['O' 'B' 'O']\n"""),
    ],
)
def test_words_and_tags(data, name, content):
    loaded = data.load(content, name, "tags")
    assert open_split(loaded.splits, "train").to_list() == [{"tokens": ["[", "Ann", "'s"], "tags": [1, 0, 1]}]
    assert loaded.splits.labels == ["B", "O"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a b\tO", "2 in 'tokens' and 1 in 'tags'"),
        ("['a', 'b'\tO O", "broken list"),
        ("[a, b]\t[O, O]", "broken list"),
        ('a b\t["O", ""]', "empty label"),
    ],
)
def test_bad_words_and_tags(data, row, message):
    error = str(data.refusal(f"tokens\ttags\nx y\tB O\n{row}\n", "tsv", "tags"))
    assert "train.tsv:3: " in error
    assert message in error


def test_labels_sort_with_numbers_first_and_by_value(data):
    loaded = data.load(
        "text,label\n" + "".join(f"x,{label}\n" for label in ["b", "10", "2", "-1", "A", "2.5"])
    )
    assert loaded.splits.labels == ["-1", "2", "2.5", "10", "A", "b"]


def test_a_json_number_label_keeps_its_spelling(data):
    loaded = data.load('{"text": "a", "label": 1.10}\n{"text": "b", "label": 1.1}', "jsonl")
    assert loaded.splits.labels == ["1.1", "1.10"]


@pytest.mark.parametrize(("first", "second"), [("card", "Card"), ("card", "card."), ("1", "1.0")])
def test_lookalike_labels_stay_apart_with_a_warning(data, first, second):
    loaded = data.load(f"text,label\na,{first}\nb,{second}\n")
    assert len(loaded.splits.labels) == 2
    assert f"train.csv:3: the label {second!r} looks like {first!r}" in loaded.warning()


def test_empty_texts_are_kept_with_a_warning(data):
    train = '{"text": "x", "label": "a"}\n{"text": null, "label": "b"}\n{"text": "", "label": "a"}\n'
    loaded = data.load_files(name="jsonl", train=train, validation='{"text": "y", "label": "a"}')
    assert loaded.rows() == [("x", "a"), ("", "b"), ("", "a")]
    assert "train.jsonl:2: column 'text' is empty in 2 of 3 rows" in loaded.warning()
