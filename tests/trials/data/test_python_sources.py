import datasets
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from trials.errors import SettingError
from trials.spec import HubSource

FEATURES = Features(text=Value("string"), label=ClassLabel(names=["pos", "neutral", "neg"]))
LOADERS = """
import datasets, pandas

ROWS = [{"text": "b", "label": 1}, {"text": "a", "label": 0}]

def two_splits(form):
    rows = {
        "list": ROWS,
        "frame": pandas.DataFrame(ROWS),
        "dataset": datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]).map(dict),
    }[form]
    return {"train": rows, "dev": rows}

def returning(value):
    return value

def failing():
    raise ConnectionError("the database is down")
"""


@pytest.fixture(autouse=True)
def isolated(data, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", data.folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    data.write("my_loaders.py", LOADERS)


def labelled(*labels):
    return Dataset.from_dict({"text": [f"text {label}" for label in labels], "label": labels}, FEATURES)


def load_returned(data, value, task="class"):
    return data.load_source(task, loader="my_loaders:returning", loader_kwargs={"value": value})


@pytest.fixture
def reviews(data):
    for split, labels in {"train": (2, 0), "dev": (1,), "test": (-1, -1)}.items():
        labelled(*labels).to_parquet(data.folder / "reviews" / f"{split}.parquet")


@pytest.mark.usefixtures("reviews")
def test_a_hub_dataset(data, capfd):
    datasets.enable_progress_bars()
    capfd.readouterr()
    loaded = data.load_source(hub=HubSource("reviews"))
    assert capfd.readouterr() == ("", "")
    assert not datasets.are_progress_bars_disabled()
    assert loaded.splits.labels == ["pos", "neutral", "neg"]
    assert loaded.splits.rows == {"train": 2, "validation": 1}
    assert loaded.rows() == [("text 2", "neg"), ("text 0", "pos")]
    assert "split test: it has no labels" in loaded.warning()


@pytest.mark.usefixtures("reviews")
def test_hub_splits_can_be_named(data):
    loaded = data.load_source(hub=HubSource("reviews", splits={"validation": "train", "train": "train"}))
    assert loaded.rows("validation") == loaded.rows()
    with pytest.raises(SettingError, match="Did you mean validation") as caught:
        data.load_source(hub=HubSource("reviews", splits={"validation": "validaton"}))
    assert caught.value.key == "data.hub.splits.validation"
    with pytest.raises(SettingError, match=r"split test, row 1: column 'label' is -1"):
        data.load_source(hub=HubSource("reviews", splits={"validation": "test"}))


@pytest.mark.usefixtures("reviews")
def test_a_hub_failure_gives_its_cause(data):
    with pytest.raises(SettingError, match=r"dataset reviews: loading failed.*'nope' not found") as caught:
        data.load_source(hub=HubSource("reviews", subset="nope"))
    assert caught.value.key == "data.hub"


def test_tag_names_come_from_a_parquet_file(data):
    features = Features(tokens=List(Value("string")), tags=List(ClassLabel(names=["O", "B"])))
    path = str(data.folder / "tags.parquet")
    Dataset.from_dict({"tokens": [["a", "b"]], "tags": [[1, 0]]}, features).to_parquet(path)
    loaded = data.load_source("tags", files={"train": path, "validation": path})
    assert loaded.splits.labels == ["O", "B"]
    assert loaded.rows() == [(["a", "b"], ["B", "O"])]


def test_splits_that_order_their_names_differently_agree(data):
    features = Features(text=Value("string"), label=ClassLabel(names=["neg", "pos"]))
    validation = Dataset.from_dict({"text": ["x"], "label": [0]}, features)
    loaded = load_returned(data, {"train": labelled(0, 2), "valid": validation})
    assert loaded.rows("validation") == [("x", "neg")]


@pytest.mark.parametrize("form", ["list", "frame", "dataset"])
def test_a_loader_gives_what_a_file_does(data, form, capfd):
    loaded = data.load_source(loader="my_loaders:two_splits", loader_kwargs={"form": form})
    assert loaded.rows() == [("b", "1"), ("a", "0")]
    assert loaded.splits.fingerprint == data.load("text,label\nb,1\na,0\n").splits.fingerprint
    assert capfd.readouterr() == ("", "")


def test_a_single_result_is_the_training_data(data):
    loaded = load_returned(data, [{"text": str(index)} for index in range(100)], "text")
    assert list(loaded.splits.rows) == ["train", "validation"]
    assert sum(loaded.splits.rows.values()) == 100


def test_splits_that_are_left_out_are_announced(data):
    splits = {"train": labelled(0, 2), "dev": labelled(1), "test": [{"text": "x"}], "extra": []}
    unused, unlabelled = load_returned(data, splits).splits.warnings
    assert "not used: extra" in unused
    assert "split test: it has no labels" in unlabelled


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("failing", {}, r"my_loaders.py:\d+. ConnectionError: the database is down"),
        ("failing", {"size": 1}, "cannot be called with data.loader_kwargs"),
        ("faling", {}, "Did you mean failing"),
        ("returning", {"value": None}, "this is a NoneType"),
        ("returning", {"value": {"training": []}}, "no train split"),
        ("returning", {"value": [{"text": "a", "label": 1}, {"text": "b", "label": None}]}, "train, row 2"),
    ],
)
def test_a_bad_loader(data, function, arguments, message):
    with pytest.raises(SettingError, match=message) as caught:
        data.load_source(loader=f"my_loaders:{function}", loader_kwargs=arguments)
    assert caught.value.key == "data.loader"
