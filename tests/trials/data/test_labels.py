import json

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from trials.errors import SettingError


def classes(*labels):
    return "text\tlabel\n" + "".join(f"row {index}\t{label}\n" for index, label in enumerate(labels))


def tagged(*tags):
    return json.dumps({"tokens": ["w"] * len(tags), "tags": tags})


@pytest.mark.parametrize(
    ("mark", "others"),
    [
        (-1, [0, 1, 2]),
        (-1, [0, 1]),
        (-1.0, [0.0, 1.0]),
        (-100, ["a", "b"]),
        ("-", ["neutral", "entailment"]),
        ("nan", ["a", "b"]),
        ("NA", [0, 1]),
    ],
)
def test_a_mark_of_no_label_is_named_and_left_out_once_the_labels_are_listed(data, mark, others):
    content = classes(*others, mark, mark)
    warning = data.load(content, "tsv").warning()
    assert f"train.tsv:{len(others) + 2}: the label '{mark}', in 2 rows, often stands for no label" in warning
    listed = data.load(content, "tsv", labels=list(map(str, others)))
    assert [label for _, label in listed.rows()] == listed.splits.labels == list(map(str, others))
    assert f"left out: 2 of {len(others) + 2}" in listed.warning()


@pytest.mark.parametrize(
    ("labels", "listed"),
    [
        ([-1, 1], None),
        ([-2, -1, 0, 1, 2], None),
        ([-1, 0, 1], ["-1", "0", "1"]),
        (["+", "-"], None),
        (["EU", "NA", "none"], None),
        (["Billing", "Billing|Refund", "Cards|Lost", "Cards|Refund"], None),
        (["(0, 10]", "Arts, Crafts", "[other]"], None),
        (["[0,10]", "(10,20]"], None),
        (["a", "b", "a|b"], ["a", "b", "a|b"]),
    ],
)
def test_true_classes_pass_in_silence(data, labels, listed):
    loaded = data.load(classes(*labels), "tsv", labels=listed)
    assert ([label for _, label in loaded.rows()], loaded.warnings()) == (list(map(str, labels)), [])


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_class_labels_minus_one_is_left_out(data, form):
    features = Features(text=Value("string"), label=ClassLabel(names=["pos", "neg"]))
    dataset = Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, -1, 0]}, features)
    path = str(data.folder / "saved")
    dataset.to_parquet(path) if form == "parquet" else dataset.save_to_disk(path)
    loaded = data.load_source(files={"train": path, "validation": path})
    assert loaded.rows() == [("a", "neg"), ("c", "pos")]
    assert "row 2: column 'label' has -1, which stands for no label" in loaded.warning()


@pytest.mark.parametrize(("task", "mark"), [("class", -1), ("number", -1.0), ("class", "")])
def test_a_file_that_hides_every_label_is_left_out_as_test_data_and_refused_as_validation(data, task, mark):
    rows, hidden = classes(0, 1), classes(mark, mark)
    loaded = data.load_files(task, "tsv", train=rows, validation=rows, test=hidden)
    assert "test" not in loaded.splits.rows and "test.tsv: it has no labels" in loaded.warning()
    with pytest.raises(SettingError, match=r"validation.tsv:2: column 'label' is .*, as in every row"):
        data.load_files(task, "tsv", train=rows, validation=hidden)


def test_a_mark_only_in_validation_gets_the_fix(data):
    with pytest.raises(SettingError, match=r"validation.tsv:3: .*'-1'.* list the true ones in data.labels"):
        data.load_files(name="tsv", train=classes(0, 1), validation=classes(0, -1))


def test_minus_one_under_a_scale_is_named(data):
    assert (
        "tsv:5: column 'label' is -1 in 1 rows"
        in data.load(classes(0, 2.5, 5, -1), "tsv", "number").warning()
    )
    assert data.load(classes(0, 2.5, 5, -1, -0.5), "tsv", "number").warnings() == []


@pytest.mark.parametrize(
    "cell", ["a|b", "a,b", "b; a", "['a', 'c']", '["a","c"]', "['a' 'c']", "[a, c]", "[0, 1]"]
)
def test_several_labels_in_a_cell_are_refused(data, cell):
    error = str(data.refusal(classes("a", "b", cell), "tsv"))
    assert f"train.tsv:4: column 'label' has several labels in 1 rows, first here: {cell!r}" in error
    assert "set task to multi-label-classification" in error


@pytest.mark.parametrize(
    "labels",
    [
        ("a|b", "b|c", "a|c"),
        ("a b", "a", "b"),
        ("1,5", "1", "5"),
        ("{a,b}", "{a}"),
        ("(1,)", "(1, 2)"),
        ("1 1 0", "0 1 0"),
    ],
)
def test_labels_that_may_be_several_are_named(data, labels):
    assert f"tsv:2: {labels[0]!r} looks like several labels" in data.load(classes(*labels), "tsv").warning()


@pytest.mark.parametrize(
    ("cells", "listed", "message"),
    [
        ([1, 2], ["a", "b"], "tsv:3: column 'label' has the id 2, but data.labels names only 0 to 1"),
        ([1, 0], ["1", "2"], "tsv:3: column 'label' has the label '0', which data.labels lacks"),
        (["pos", "negs"], ["pos", "neg"], "Did you mean neg?"),
        (["a", "b"], ["a", "b", "a"], "listed twice"),
        (["-", "-"], ["a", "b"], "no row has a label"),
    ],
)
def test_labels_that_disagree_with_the_list(data, cells, listed, message):
    assert message in str(data.refusal(classes(*cells), "tsv", labels=listed))


def test_a_task_without_labels_takes_no_list(data):
    assert data.refusal("text\na\n", task="text", labels=["a", "b"]).key == "data.labels"


def test_integer_tags_are_refused_until_they_are_named(data):
    content, names = tagged(0, 0, 1, 2, 0), ["O", "B-PER", "I-PER"]
    error = str(data.refusal(content, "jsonl", "tags"))
    assert "train.jsonl:1: column 'tags' has the tag '0' on 60% of the words" in error
    assert "Name them in data.labels" in error
    loaded = data.load(content, "jsonl", "tags", labels=names)
    assert loaded.rows() == [(["w"] * 5, ["O", "O", "B-PER", "I-PER", "O"])]
    assert (loaded.splits.labels, loaded.warnings()) == (names, [])
    assert (
        "finding none would score well" in data.load(content, "jsonl", "tags", labels=list("012")).warning()
    )


def test_tag_names_come_from_a_saved_dataset(data):
    features = Features(tokens=List(Value("string")), tags=List(ClassLabel(names=["O", "B-PER"])))
    path = str(data.folder / "saved")
    Dataset.from_dict({"tokens": [["a", "b"]], "tags": [[1, 0]]}, features).save_to_disk(path)
    loaded = data.load_source("tags", files={"train": path, "validation": path})
    assert (loaded.rows(), loaded.warnings()) == ([(["a", "b"], ["B-PER", "O"])], [])


@pytest.mark.parametrize("outside", ["0", "o", "Other"])
def test_entities_with_another_outside_tag_are_refused(data, outside):
    assert f"the tag {outside!r} on 67%" in str(
        data.refusal(tagged(outside, outside, "B-PER"), "jsonl", "tags")
    )


@pytest.mark.parametrize(
    "tags", [("O", "PER-B", "PER-I"), ("O", "b-per"), ("B-X", "M-X", "E-X"), ("O", "PER", "PER"), (1, 2, 3)]
)
def test_tags_that_are_scored_word_by_word_are_named(data, tags):
    assert "is scored as an entity of its own" in data.load(tagged(*tags), "jsonl", "tags").warning()


@pytest.mark.parametrize(
    "tags", [("NOUN", "VERB", "-LRB-"), ("O", "U-PER", "B_LOC", "L_LOC"), ("B", "I", "O")]
)
def test_tags_that_the_metrics_read_pass_in_silence(data, tags):
    assert data.load(tagged(*tags), "jsonl", "tags").warnings() == []


def test_a_word_marked_as_untagged_is_refused(data):
    error = data.refusal(tagged(0, -100, 1), "jsonl", "tags", labels=["O", "B-PER"])
    assert "train.jsonl:1: column 'tags' has '-100', which stands for no label" in str(error)
