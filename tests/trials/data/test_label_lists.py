"""A row's classes are read from lists, joined names, ids, vectors or a column for each."""

import csv
import io
import json

import datasets
import pytest

from trials.data.loading import open_split
from trials.errors import SettingError

NAMES = ["sad", "good news", "angry"]
EXPECTED = [["angry", "sad"], ["good news"], [], ["angry", "good news", "sad"]]


def table(*cells):
    text = io.StringIO()
    csv.writer(text).writerows([("text", "labels"), *((f"t{at}", cell) for at, cell in enumerate(cells))])
    return text.getvalue()


def classes(loaded, split="train"):
    return [sorted(row[1]) for row in loaded.rows(split)]


@pytest.mark.parametrize(
    "cells",
    [
        ("sad|angry|sad", "good news", "", "angry | good news | sad|"),
        ("sad, angry", "good news", " ", "angry,good news,sad"),
        ("sad;angry", "good news", "", "angry; good news; sad"),
        ("sad\nangry", "good news", "", "angry\ngood news\nsad"),
        ('["sad", "angry"]', '["good news"]', "[]", '["angry","good news","sad"]'),
        ("['sad' 'angry']", "['good news']", "[]", "['angry' 'good news'\n 'sad']"),
        ("{'sad', 'angry'}", "('good news',)", "set()", "[angry, good news, sad]"),
        ("{sad,angry}", '{"good news"}', "{}", '{angry,"good news",sad}'),
    ],
)
def test_names_are_read_however_they_are_joined(data, cells):
    loaded = data.load(table(*cells), task="classes")
    assert classes(loaded) == EXPECTED and not loaded.warnings()
    rows = json.dumps([{"text": f"t{at}", "labels": each} for at, each in enumerate(EXPECTED)])
    assert loaded.splits.fingerprint == data.load(rows, "json", "classes").splits.fingerprint


@pytest.mark.parametrize(
    "cells",
    [
        ("2,0", "1", "", "0,1,2"),
        ("[0 2]", "1.0", "[]", "0 1 2"),
        ("[1, 0, 1]", "[0, 1, 0]", "[0, 0, 0]", "[1, 1, 1]"),
        ("[1. 0. 1.]", "[0. 1. 0.]", "", "[1. 1. 1.]"),
        ("[ True False  True]", "[False, True, False]", "[false,false,false]", "1,1,1"),
        ("101", "010", "000", "111"),
        ('{"sad": 1, "angry": true}', "{'good news': 1, 'sad': 0}", "{}", "sad|angry|good news"),
    ],
)
def test_ids_and_vectors_are_named_by_the_given_labels(data, cells):
    loaded = data.load(table(*cells), task="classes", labels=NAMES)
    assert classes(loaded) == EXPECTED
    assert list(open_split(loaded.splits, "train")["labels"]) == [[0, 2], [1], [], [0, 1, 2]]


def test_vectors_with_no_names_go_by_position_and_short_lists_of_ids_are_not_vectors(data):
    vectors = data.load_files("classes", train=table("[0, 1]", "[1, 0]"), validation=table("[0, 1]"))
    assert classes(vectors) == [["1"], ["0"]] and classes(vectors, "validation") == [["1"]]
    ids = data.load_files("classes", train=table("[0, 1]", "[1]"), validation=table("[0, 1]"))
    assert classes(ids) == [["0", "1"], ["1"]] and classes(ids, "validation") == [["0", "1"]]


def test_vectors_are_not_matched_to_names_in_a_guessed_order(data):
    with pytest.raises(SettingError, match="Name each, in order"):
        data.load_files("classes", train=table("b", "a|c"), validation=table("[1, 0, 0]"))


def test_the_separator_is_that_of_the_whole_column(data):
    loaded = data.load_files(
        "classes", train=table("food, drink", "food, drink|rent"), validation=table("food, drink")
    )
    assert loaded.splits.labels == ["food, drink", "rent"]
    assert classes(loaded, "validation") == [["food, drink"]]


def test_a_list_of_class_labels_brings_its_names(data, tmp_path):
    features = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=NAMES))}
    rows = {"text": list("abcd"), "labels": [[2, 0], [1], [], [0, 1, 2]]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(
        path := tmp_path / "saved.parquet"
    )
    loaded = data.load(path.read_bytes(), "parquet", "classes")
    assert loaded.splits.labels == NAMES and classes(loaded) == EXPECTED


def test_a_column_for_each_class_is_read_once_they_are_listed(data):
    content = "id,angry,text,sad,Good News\n1,1,a,1,0\n2,0,b,0,1\n3,0,c,0,0\n4,1,d,1,1\n5,-1,e,-1,-1\n"
    assert "list exactly those columns in data.labels" in data.refusal(content, task="classes").problem
    loaded = data.load(content, task="classes", labels=NAMES)
    assert classes(loaded) == EXPECTED and "left out: 1 of 5" in loaded.warning()
    with pytest.raises(SettingError, match=r"csv:7: .* has '' for the class 'sad'"):
        data.load(content + "6,1,f,,1\n", task="classes", labels=NAMES)


@pytest.mark.parametrize(
    ("cells", "labels", "expected"),
    [
        (("a|b", "a,b"), None, "csv:3: column 'labels' has 'a,b', with another separator"),
        (("['a', 'b']", "['a', 'b"), None, "csv:3: column 'labels' holds a broken list"),
        (("[0, 0, 1]", "[0, 1]"), None, "csv:3: column 'labels' has 2 numbers"),
        (("[0.2, 0.8]", "[0.6, 0.4]"), None, "csv:2: column 'labels' has '0.2' for the class 0"),
        (("[1, -1, -1]", "[-1, 1, 1]"), None, "has '-1' for the class 1"),
        (("[0, 1]", "[1, 1]"), NAMES, "each of 2 classes, and the labels are ['sad', 'good news', 'angry']"),
        (("sad|angri", "sad"), NAMES, "Did you mean angry?"),
        (("", "a"), None, "training needs at least 2 labels"),
    ],
)
def test_a_doubtful_cell_is_refused(data, cells, labels, expected):
    assert expected in data.refusal(table(*cells), task="classes", labels=labels).problem


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(("a", "b", "a b"), "looks like several classes"), (("a|b", "nan"), "for no label")],
)
def test_a_class_that_may_be_several_or_none_is_warned_of(data, cells, expected):
    assert expected in data.load(table(*cells), task="classes").warning()
