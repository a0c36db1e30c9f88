import csv
import io
import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trials.data import arrow_writer
from trials.data.loading import open_split
from trials.errors import SettingError


def numbered(count):
    return "text,label\n" + "".join(f"text {index},{'abc'[index % 3]}\n" for index in range(count))


def test_columns_take_their_roles_names_and_types(data):
    loaded = data.load("id,Intent,Text Pair,q\n1,b,y,x\n2,a,w,z\n", columns={"text": "q", "label": "intent"})
    dataset = open_split(loaded.splits, "train")
    assert dataset[0] == {"text": "x", "text_pair": "y", "label": 1}
    assert dataset.data.schema.types == [pa.string(), pa.string(), pa.int64()]


def test_a_column_mapped_to_one_role_does_not_also_play_an_optional_one(data):
    assert data.load("target\nx\n", task="text", columns={"text": "target"}).rows() == [("x",)]


def test_a_test_row_of_a_growing_file_was_never_a_training_row(data):
    def texts(loaded, *splits):
        return {row[0] for split in splits for row in loaded.rows(split)}

    before = data.load_files(train=numbered(1000), test_fraction=0.1)
    searched, held_out = texts(before, "train", "validation"), texts(before, "test")
    assert 70 < len(held_out) == 1000 - len(searched) < 130
    after = data.load_files(train=numbered(3000), test_fraction=0.1, validation_fraction=0.3, seed=5)
    assert held_out < texts(after, "test") and not searched & texts(after, "test")


def test_given_test_data_is_used_whole_with_a_warning_if_training_has_it(data):
    loaded = data.load_files(train=numbered(100), test=numbered(10), test_fraction=0.5)
    assert (loaded.splits.rows["test"], sum(loaded.splits.rows.values())) == (10, 110)
    assert any("Test scores may be too good" in each for each in loaded.splits.warnings)


def test_holding_out_keeps_every_row_and_follows_the_seed(data):
    loaded = data.load_files(train=numbered(2000), validation_fraction=0.2)
    assert 350 < loaded.splits.rows["validation"] < 450
    assert len(set(loaded.rows() + loaded.rows("validation"))) == sum(loaded.splits.rows.values()) == 2000
    reseeded = data.load_files(train=numbered(2000), validation_fraction=0.2, seed=1)
    assert reseeded.rows("validation") != loaded.rows("validation")
    assert reseeded.splits.fingerprint != loaded.splits.fingerprint


def test_no_example_changes_side_when_the_file_grows(data):
    small, large = data.load_files(train=numbered(200)), data.load_files(train=numbered(400))
    for split in ("train", "validation"):
        assert set(small.rows(split)) < set(large.rows(split))


def test_rows_with_one_input_land_on_one_side_whatever_their_answers(data):
    content = "text,target\n" + "".join(f"text {index % 50},answer {index}\n" for index in range(200))
    loaded = data.load_files("text", train=content, validation_fraction=0.5)
    assert not {text for text, _ in loaded.rows()} & {text for text, _ in loaded.rows("validation")}


def test_a_label_that_is_wholly_held_out_stays_a_label_with_a_warning(data):
    text, _ = data.load_files(train=numbered(100)).rows("validation")[0]
    loaded = data.load_files(train=numbered(100) + f"{text},rare\n")
    assert loaded.splits.labels == ["a", "b", "c", "rare"]
    assert "train.csv:102: every row with a label in ['rare'] was held out" in loaded.warning()


@pytest.mark.parametrize(("fraction", "message"), [(1e-9, "no validation rows"), (1 - 1e-9, "no train rows")])
def test_an_empty_side_is_refused(data, fraction, message):
    with pytest.raises(SettingError, match=message) as caught:
        data.load_files(train=numbered(5), validation_fraction=fraction)
    assert caught.value.key == "data.validation_fraction"


def test_shared_texts_are_counted_and_shown(data):
    loaded = data.load_files(train=numbered(9), validation="text,label\nnew,a\ntext 4,a\ntext 7 ,b\n")
    (warning,) = loaded.splits.warnings
    assert "2 of these 3 rows, such as 'text 4'" in warning
    assert data.load_files(train=numbered(9), validation="text,label\nnew,a\n").splits.warnings == []


@pytest.mark.parametrize("name", ["csv", "json"])
def test_rows_are_never_all_in_memory(data, monkeypatch, name):
    monkeypatch.setattr(arrow_writer, "CHUNK_CHARACTERS", 100_000)
    rows = [{"text": f"{index} " + "x" * 10_000, "label": str(2 - index % 3)} for index in range(2000)]
    data.load(numbered(3)).rows()  # so that no import is counted
    path = data.write(f"train.{name}", saved(rows, name))
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    loaded = data.load_source(files={"train": path})
    dataset = open_split(loaded.splits, "train")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - arrow_bytes < dataset.data.nbytes / 2
    assert set(loaded.rows() + loaded.rows("validation")) == {tuple(row.values()) for row in rows}


def test_loading_files_is_light_silent_and_tidy(data):
    script = (
        "import pathlib, sys\n"
        "from trials.data.loading import load_splits, open_split\n"
        "from trials.spec import DataSource, Role\n"
        "source = DataSource('.', {'train': sys.argv[1]})\n"
        "open_split(load_splits(source, [Role('text', 'text')], pathlib.Path(sys.argv[2])), 'train')\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    arguments = [data.write("train.csv", numbered(99)), data.folder / "out"]
    environment = {"HOME": str(data.folder), "PYTHONPATH": ":".join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, env=environment)
    assert (result.stdout, result.stderr) == (b"set()\n", b"")
    assert {path.name for path in data.folder.rglob("*")} == {
        "train.csv",
        "out",
        "train.arrow",
        "validation.arrow",
    }


def saved(rows, name, delimiter=",", line_end="\n"):
    if name == "json":
        return json.dumps(rows)
    if name == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + line_end for row in rows)
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), delimiter=delimiter, lineterminator=line_end)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


TEXTS = st.text(" ab1,;|\"'\\[]{}\né€中😀\u2028", min_size=1, max_size=12).filter(str.strip)
LABELS = st.sampled_from(["NA", "007", "no", "1", "1.0", "null", "a,b", '"'])


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.tuples(TEXTS, LABELS), max_size=6),
    name=st.sampled_from(["csv", "csv", "tsv", "json", "jsonl"]),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
)
def test_any_rows_come_back_as_they_were_saved(data, rows, name, delimiter, line_end, encoding):
    rows = [*rows, ("x", "first"), ("y", "second")]
    records = [{"text": text, "label": label} for text, label in rows]
    loaded = data.load(saved(records, name, delimiter, line_end).encode(encoding), name)
    assert loaded.rows() == rows
    assert loaded.splits.fingerprint == data.load(json.dumps(records), "json").splits.fingerprint
