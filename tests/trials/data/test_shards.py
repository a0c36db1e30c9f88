import gzip

import pytest
from datasets import ClassLabel, Dataset, Features, Value

from trials.errors import SettingError

ROWS = [("one", "a"), ("two", "b"), ("ten", "a")]


@pytest.fixture
def load(data):
    """Loads names under a folder of three shards, whose own name looks like a glob."""
    data.write("[1]/day-1/part-1.csv", "text,label\none,a\n")
    data.write("[1]/day-1/part-2.jsonl", '{"label": "b", "text": "two"}\n')
    data.write("[1]/day-1/part-10.csv.gz", gzip.compress(b"Label;Text\na;ten\n"))
    data.write("[1]/day-2/part-0.csv", "text,label\n")
    for name in ("_SUCCESS", ".part-1.csv.crc", "README.md", "state.json", "_temporary/part-1.csv"):
        data.write(f"[1]/{name}", "no data")

    def load(*names):
        paths = [str(data.folder / "[1]" / name) for name in names]
        return data.load_source(
            files=dict.fromkeys(("train", "validation"), paths if paths[1:] else paths[0])
        )

    return load


@pytest.mark.parametrize(
    "names", [[""], ["day-1"], ["*"], ["**"], ["**/part-*"], ["day-1/part-?.*", "*/*.gz"]]
)
def test_shards_give_what_one_file_does(data, load, names):
    loaded = load(*names)
    assert (loaded.rows(), loaded.warnings()) == (ROWS, [])
    assert loaded.splits.fingerprint == data.load("text,label\none,a\ntwo,b\nten,a\n").splits.fingerprint


def test_a_list_keeps_its_order(load):
    assert load("day-1/part-2.jsonl", "day-1/part-1.csv").rows() == [ROWS[1], ROWS[0]]


def test_a_linked_folder_is_followed(data, load):
    data.write("elsewhere/more.csv", "text,label\nmore,b\n")
    (data.folder / "[1]" / "day-3").symlink_to(data.folder / "elsewhere")
    assert load("").rows() == [*ROWS, ("more", "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nx,a\ny,\n", "day-2/part-0.csv:3: column 'label' has an empty label"),
        ("text,lable\nx,a\n", "day-2/part-0.csv:1: no column named 'label'"),
        ("Where is it?,a\n", "day-2/part-0.csv:1: the file seems to have no header"),
        ("text,text_pair,label\nx,y,a\n", "part-1.csv: no column named 'text_pair', which .*part-0.csv has"),
    ],
)
def test_an_error_names_the_shard_and_its_line(data, load, content, message):
    data.write("[1]/day-2/part-0.csv", content)
    with pytest.raises(SettingError, match=message):
        load("")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["", "day-1/part-1.csv"], "part-1.csv: this file would be read twice"),
        (["*.tsv"], "no data file here"),
    ],
)
def test_a_file_twice_or_none_is_refused(load, names, message):
    with pytest.raises(SettingError, match=message):
        load(*names)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"notes.txt": "x", "cut.csv": ""},
            "not read, being empty or of another format: ['cut.csv', 'notes.txt']",
        ),
        ({"train.csv": "text,label\n", "test.csv": "text,label\n"}, "files named for train and test"),
        ({"day-1/part-1.tsv": "text\tlabel\none\ta\n"}, "differ only in their extension"),
    ],
)
def test_files_that_may_not_be_meant_are_named(data, load, files, message):
    for name, content in files.items():
        data.write(f"[1]/{name}", content)
    assert {message in warning for warning in load("").warnings()} == {True}


def test_shards_that_number_their_classes_differently_are_refused(data):
    for number, names in enumerate([["a", "b"], ["b", "a"]]):
        features = Features(text=Value("string"), label=ClassLabel(names=names))
        Dataset.from_dict({"text": ["x"], "label": [0]}, features).to_parquet(
            data.folder / f"{number}.parquet"
        )
    with pytest.raises(SettingError, match=r"1.parquet: its class names are not those of .*0.parquet"):
        data.load_source(files={"train": str(data.folder / "*.parquet")})
