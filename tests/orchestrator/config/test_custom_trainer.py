import pytest

TASK = b"task: my_module:build\n"


def test_nothing_has_a_default_that_would_override_the_script(load):
    loaded = load(TASK + b"parameters: {}")
    assert dict(loaded.settings({})) == {"model": {}, "data": {}, "training": {}}
    assert loaded.data_source({}) is None
    assert dict(loaded.config.metric) == {"name": "loss", "goal": "minimize", "target": None}


def test_free_form_sections_and_custom_keys(load, folder):
    loaded = load(
        TASK + b"model: {width: 64, name: .}\ndata: {prefix: 3, files: {pairs: train.csv, test: null}}\n"
        b"training: {batch_size: 8}\nmetric: {name: eval_recall@10, goal: maximize}\n"
        b"parameters: {margin: [0.3], encoder.depth: {min: 1, max: 3}, model.heads: [2]}"
    )
    assert dict(loaded.settings({"margin": 0.3, "encoder.depth": 2, "model.heads": 2})) == {
        "model": {"width": 64, "name": str(folder), "heads": 2},
        "data": {"prefix": 3, "files": {"pairs": str(folder / "train.csv"), "test": None}},
        "training": {"batch_size": 8},
        "margin": 0.3,
        "encoder": {"depth": 2},
    }
    assert loaded.config.metric.name == "recall@10"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"parameters: {}\nmetric: recall@10", "metric.goal: this key is required for your own metric"),
        (b"parameters: {}\ndata: {files: gone.csv}", "gone.csv does not exist"),
        (b"parameters: {search.seed: [1]}", "and keys of your own naming, can be swept"),
        (b"parameters: {encoder: [1], encoder.depth: [1]}", "encoder is swept as a whole"),
        (b"parameters: {model.size.x: [1]}\nmodel: {size: 3}", "model.size is set to a value"),
        (b"parameters: {training.margin: [1]}", "the task my_module:build does not take this setting"),
        (b"parameters: {training.learnig_rate: [1]}", "Did you mean learning_rate?"),
    ],
)
def test_refusals(refusal, text, message):
    assert message in refusal(TASK + text)


def test_a_mistyped_section_gets_a_warning(load):
    [warning] = load(TASK + b"parameters: {trainig.learning_rate: [1]}").warnings
    assert warning.endswith("a key of its own. Did you mean training?")


def test_a_custom_key_can_be_pinned(load):
    loaded = load(TASK + b"parameters: {encoder.depth: [1, 2]}", "encoder.depth=3")
    assert loaded.config.parameters == {}
    assert loaded.settings({})["encoder.depth"] == 3
    assert loaded.resolved()["parameters"] == {"encoder.depth": {"values": [3]}}
