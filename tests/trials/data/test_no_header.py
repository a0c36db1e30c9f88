import pytest

from orchestrator.predicting.inputs import Input, ReadOptions
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions

ROWS = [("note, number 0", "spam"), ("note 1", "ham"), ("note 2", "spam")]
TSV = "".join(f"{label}\t{text}\n" for text, label in ROWS)
BY_NUMBER = {"header": False, "columns": {"text": "2", "label": "1"}}


@pytest.mark.parametrize("content", [TSV, "0\tgood\n1\tbad\n", "a\tWhere is my card?\nb\tHello\n"])
def test_the_error_says_so_and_offers_no_cell_as_a_name(data, content):
    error = str(data.refusal(content, "tsv"))
    assert "train.tsv:1: the file seems to have no header" in error
    assert "set data.header to false" in error and "Choose from" not in error


def test_numbers_alone_get_the_advice_to_say_that_there_is_no_header(data):
    error = data.refusal("0\tgood\n1\tbad\n", "tsv", columns=BY_NUMBER["columns"])
    assert "seems to have no header" in str(error)


def test_cells_given_as_names_are_pointed_out(data):
    loaded = data.load(TSV, "tsv", columns={"text": "note, number 0", "label": "spam"})
    assert "train.tsv:1: this line is taken for the file's header, but looks like a row" in loaded.warning()


def test_the_numbers_that_pandas_writes_stay_names(data):
    loaded = data.load("0\t1\n" + TSV, "tsv", columns={"text": "1", "label": "0"})
    assert (loaded.rows(), loaded.warnings()) == (ROWS, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tsv", TSV),
        ("txt", "\n" + TSV),
        ("csv", TSV),
        ("csv", "sep=;\n" + TSV.replace("\t", ";")),
        ("csv", 'spam,"note, number 0",\nham,note 1,x\nspam,note 2,y\n'),
        ("csv", 'spam, "note, number 0"\nham, note 1\nspam, note 2\n'),
    ],
)
def test_columns_by_position_lose_no_row(data, name, content):
    loaded = data.load(content, name, **BY_NUMBER)
    assert (loaded.rows(), loaded.warnings()) == (ROWS, [])


def test_a_row_like_the_first_is_no_repeated_header(data):
    assert data.load(TSV * 2, "tsv", **BY_NUMBER).rows() == ROWS * 2


def test_plain_text_is_read_line_by_line(data):
    lines = ['["Well, yes"]', '"No," he said', "a, b"]
    assert data.load("\n".join(lines), "txt", "text", header=False).rows() == [(line,) for line in lines]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (TSV, {}, "tsv:1: the columns have no names. They count from 1 to 2"),
        (TSV, {"text": "1", "label": "0"}, "there is no column 0"),
        (TSV, {"text": "2", "label": "2"}, "column 2 is given for two roles"),
        ("label\ttext\n" + TSV, BY_NUMBER["columns"], "tsv:1: this line looks like a header"),
        (TSV * 2 + "ham\n", BY_NUMBER["columns"], "tsv:7: the first rows have 2 fields and this row has 1"),
    ],
)
def test_bad_positions(data, content, columns, message):
    assert message in str(data.refusal(content, "tsv", header=False, columns=columns))


def test_swapped_positions_are_pointed_out(data):
    content = "".join(f"note {number}\t{number % 2}\n" for number in range(6))
    assert "column 1 gives 6 classes for 6 rows" in data.load(content, "tsv", **BY_NUMBER).warning()


def test_sentences_of_one_length_are_not_taken_for_conll_columns(data):
    rows = data.load(
        "Ada left\tB-PER O\n" * 3, "tsv", "tags", header=False, columns={"tokens": "1", "tags": "2"}
    ).rows()
    assert rows == [(["Ada", "left"], ["B-PER", "O"])] * 3
    given = to_predict(data, "in.txt", "Ada left\n\nHi there\n", "token-classification", header=False)
    assert [row["tokens"] for row in given.rows()] == [["Ada", "left"], ["Hi", "there"]]


def test_a_header_read_as_a_row_is_pointed_out(data):
    assert (
        "is read as a row, but looks like a header"
        in data.load("kind\tsms\n" + TSV, "tsv", **BY_NUMBER).warning()
    )


def to_predict(data, name, content, task="text-classification", **reading):
    options = InferenceOptions(task, columns={"text": "body"} if task == "text-classification" else {})
    return Input(data.write(name, content), options, ReadOptions(**reading))


def test_predict_reads_by_position(data):
    given = to_predict(data, "in.tsv", TSV, header=False, columns={"text": "2"}, keep=["1"])
    assert [(row["text"], row["kept 1"]) for row in given.rows()] == ROWS
    assert given.columns == {"kept 1": "column_1", "text": "text"}
    assert list(to_predict(data, "in.txt", "a, b\nc\n", header=False).rows()) == [
        {"text": "a, b"},
        {"text": "c"},
    ]


@pytest.mark.parametrize(
    ("header", "message"),
    [(True, "seems to have no header.*give --no-header"), (False, "Give --column text=NUMBER")],
)
def test_predict_names_its_own_flags(data, header, message):
    with pytest.raises(InputError, match=message):
        to_predict(data, "in.tsv", TSV, header=header)


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("Ada\nleft\n\nHi\nthere\nyou\n", True),
        ("tokens\nAda\nleft\n\nHi\nthere\nyou\n", True),
        ("Ada B-PER\nleft O\n\nHi O\nthere O\nyou O\n", True),
        ("tokens\nAda left\n\nHi there you\n", True),
        ("Ada left\n\nHi there you\n", False),
    ],
)
def test_predict_reads_words_as_sentences(data, content, header):
    given = to_predict(data, "in.txt", content, "token-classification", header=header)
    assert list(given.rows()) == [{"tokens": ["Ada", "left"]}, {"tokens": ["Hi", "there", "you"]}]
