import gzip
import random

import pytest

from trials.errors import SettingError

GOOD = 'text,label\n"two\nlines",a\n\nx,b\n'  # the next row is on line 6
GOOD_JSON = '{"text": "x", "label": "a"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "place", "message"),
    [
        ("csv", GOOD + "y, \n", ":6", "column 'label' has an empty label"),
        ("csv", "sep=,\nTitle\n" + GOOD + "y,\n", ":8", "empty label"),
        ("csv", GOOD + "y\n", ":6", "the header has 2 fields and this row has 1"),
        ("csv", GOOD + "y,z,a\n", ":6", "this row has 3"),
        ("csv", "text,label,note\nhello, world,a,\nx,b,\ny,a,z\n", ":2", "this row has 4"),
        ("csv", GOOD + '"y,a\nz,b\n', ":6", "does not close"),
        ("csv", GOOD + '"y,a\n"z",b\n', ":6", "does not close"),
        ("csv", GOOD + GOOD, ":6", "repeats the header"),
        ("csv", GOOD.encode() + "éé,a\n".encode() + b"\xe9,a\n", ":7", "not valid utf-8"),
        ("csv", GOOD.encode() + b"\xe9,a\n" + "é,a\n".encode() * 3000, ":6", "not valid utf-8"),
        ("csv", (GOOD + "é,a\n").encode() + b"\x93x\x94 \x96,a\n", ":7", "not valid utf-8"),
        ("csv", (GOOD + "\ufffd,a\n").encode() + b"\xe9,a\n", ":7", "not valid utf-8"),
        ("csv", GOOD.encode("utf-8-sig") + b"\xe9,a\n", ":6", "not valid utf-8"),
        ("csv", GOOD.encode() + b"\x81,a\n", ":6", "set data.encoding"),
        ("csv", GOOD.encode("utf-16")[:-1], ":5", "not valid utf-16"),
        ("csv", "text,label\n", "", "no rows"),
        ("csv", "\n", "", "empty"),
        ("csv", "text,label\n,a\n,b\n", "", "empty in every row"),
        ("csv", random.Random(0).randbytes(2000), "", "binary file"),
        ("csv", f"```csv\n{GOOD}```\n", "", "Markdown code fence"),
        ("xlsx", b"PK\x03\x04\x14\x00", "", "Save the sheet as CSV"),
        ("csv", b"\xd0\xcf\x11\xe0\xa1\xb1", "", "Excel workbook"),
        ("csv.gz", gzip.compress(GOOD.encode(), mtime=0)[:-10], "", "cut short"),
        ("parquet", b"PAR1 and no more", "", "cut short"),
        ("jsonl", GOOD_JSON + '{"text": "y", "label": "b"\n' + GOOD_JSON, ":3", "not valid JSON"),
        ("jsonl", GOOD_JSON + '{"text": "y', ":3", "unterminated string"),
        ("jsonl", GOOD_JSON + '{"text": "y"}', ":3", "lacks 'label'"),
        ("jsonl", GOOD_JSON + '{"text": "y", "label": "b", "text_pair": "z"}', ":3", "has 'text_pair'"),
        ("jsonl", GOOD_JSON + '{"text": "y", "label": null}', ":3", "empty label"),
        ("jsonl", GOOD_JSON + '{"text": "y", "label": ["a", "b"]}', ":3", "holds a list"),
        ("jsonl", GOOD_JSON + r'{"text": "\ud83d", "label": "b"}', ":3", "half a character"),
        ("jsonl", GOOD_JSON + '"y"', ":3", "must be an object"),
        ("json", f'[{GOOD_JSON},{{"text": y}}]', ":3 (item 2)", "not valid JSON"),
        ("json", f"[{GOOD_JSON}", ":1 (item 1)", "closing ]"),
        ("json", f"[{GOOD_JSON}]\n[{GOOD_JSON}]", ":4", "more after the array"),
        ("json", "[" * 100_000, ":1 (item 1)", "nested too deeply"),
        ("json", "[]", "", "no rows"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_file_is_named_with_its_line(data, name, content, place, message):
    error = data.refusal(content, name)
    assert f"train.{name}{place}: " in str(error)
    assert message in str(error)
    assert error.key == "data.files.train"


@pytest.mark.parametrize(
    ("content", "settings", "key", "message"),
    [
        ("Title\n\ntext;lable\nx;a\ny;b\n", {}, "data.columns.label", "csv:3: no column named 'label'"),
        ("text,lable\nx,a\n", {}, "data.columns.label", "Did you mean lable?"),
        ("id,text,intent\n1,x,a\n", {}, "data.columns.label", "Choose from: id, intent."),
        ("text,label,label\nx,a,b\n", {}, "data.columns.label", "2 columns are named"),
        ("text,label\nx,a\ny, a\n", {}, "data.columns.label", "at least 2 labels"),
        (GOOD, {"columns": {"text_pair": "other"}}, "data.columns.text_pair", "no column named 'other'"),
        (GOOD, {"encoding": "klingon"}, "data.encoding", "no text encoding named"),
        (GOOD, {"delimiter": "::"}, "data.delimiter", "one character"),
    ],
)
def test_the_key_to_blame(data, content, settings, key, message):
    error = data.refusal(content, **settings)
    assert error.key == key
    assert message in str(error)


def test_a_missing_file_gets_a_suggestion(data):
    data.write("train.csv", GOOD)
    with pytest.raises(SettingError, match=r"trian.csv: no such file. Did you mean train.csv\?"):
        data.load_source(files={"train": str(data.folder / "trian.csv")})


def test_a_label_unseen_in_training(data):
    with pytest.raises(
        SettingError, match=r"test.csv:3: .* label 'B', which the training data lacks"
    ) as caught:
        data.load_files(train=GOOD, validation=GOOD, test="text,label\nx,a\ny,B\n")
    assert caught.value.key == "data.files.test"
    assert "Did you mean b?" in str(caught.value)
    assert [path for path in (data.folder / "splits").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(("having", "lacking"), [("train", "validation"), ("validation", "train")])
def test_an_optional_role_must_be_in_every_split(data, having, lacking):
    with pytest.raises(SettingError, match=f"{lacking}.csv: no column named 'text_pair'"):
        data.load_files(**{having: "text,text_pair,label\nx,y,a\nz,w,b\n", lacking: GOOD})
