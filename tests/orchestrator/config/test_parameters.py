import pytest

from orchestrator.config.schema.search_space import MAX_TRIALS, Choice, Range, grid, grid_size


@pytest.mark.parametrize(
    ("entry", "space"),
    [
        ("training.learning_rate: {min: 1e-5, max: 1e-3, log: yes}", Range(1e-5, 1e-3, log=True)),
        ("training.weight_decay: {min: 0, max: 1}", Range(0.0, 1.0)),
        ("training.batch_size: {min: 8, max: 64.0}", Range(8, 64, integer=True)),
        ("training.warmup_steps: {min: 0, max: 500}", Range(0, 500, integer=True)),
        ("training.warmup_steps: {min: 0, max: 0.1}", Range(0.0, 0.1)),
        ("model.config.layers: {min: 1, max: '4'}", Range(1, 4, integer=True)),
        ("model.tokenizer.src_lang: [eng_Latn, fra_Latn]", Choice(["eng_Latn", "fra_Latn"])),
        ("model.config.scale: {min: 1, max: 4.0}", Range(1.0, 4.0)),
        ("training.batch_size: {values: ['16', 32]}", Choice([16, 32])),
        ("training.num_train_epochs: [2,3]", Choice([2.0, 3.0])),
        ("training.seed: [0,1]", Choice([0, 1])),
        ("training.bf16: [yes, no]", Choice([True, False])),
        ("data.max_rows: [100, null]", Choice([100, None])),
        ("data.columns.text: [no, 007]", Choice(["no", "007"])),
        ("training.optim_kwargs.betas: [[0.9, 0.99]]", Choice([[0.9, 0.99]])),
    ],
)
def test_spaces_take_their_fields_types(load, entry, space):
    assert repr(load(f"parameters:\n  {entry}").config.parameters) == repr({entry.split(":")[0]: space})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("training.seed: []", "the list of values is empty"),
        ("training.seed: 3", "got 3, but it must be {values: [...]} or {min: ..., max: ...}"),
        ("training.seed: {values: 3}", "got 3 for values, but it must be a list"),
        ("training.seed: {min: 1}", "got {min}, but it must be"),
        ("training.seed: {values: [1], log: true}", "got {values, log}, but it must be"),
        ("training.seed: {value: [1]}", "seed.value: no such setting. Did you mean values?"),
        ("training.seed: {min: 2, max: 2}", "the range is empty"),
        ("training.seed: {min: 3, max: 2}", "min (3) must be under max (2)"),
        ("training.seed: {min: 0, max: 2, log: true}", "a log range needs bounds above 0, but min is 0"),
        ("training.batch_size: [0, 8]", "batch_size: got 0, but it must be at least 1"),
        ("training.learning_rate: [1e-3, 0.001]", "the value 0.001 is listed twice"),
        (
            "training.learning_rate: {min: low, max: 1}",
            "learning_rate.min: got 'low', but it must be a number",
        ),
        ("model.config.x: {min: 0, max: true}", "x.max: got 'true', but a bound must be a number"),
        ("training.optim: {min: 1, max: 2}", "training.optim is not a number"),
        ("training.seed.x: [1]", "training.seed is a single value"),
        ("training: {seed: [1]}", "a whole section cannot be swept"),
        ("learning_rate: [1]", "can be swept. Did you mean training.learning_rate?"),
        ("memory.limit: [1GB]", "only keys under model, data and training can be swept"),
        ("model.lora: [null]\n  model.lora.rank: [4]", "model.lora is swept as a whole"),
        ("data.files: [train.csv, null]", "every trial needs data"),
        ("data.files.train: [gone.csv]", "gone.csv does not exist"),
        ("data.hub: [a]", "exactly one of files, hub and loader, but got files and hub"),
        ("training.learning_rate: [0,01]", "got '0,01', but a number cannot hold a comma. Write 0.01"),
        ("training.learning_rate: [0,001, 0,01]", "Write 0.001. Between two values, put a space after it"),
        ("training.weight_decay: [0,5, 0,25]", "listed twice. Write a fraction with a point"),
        ("model.config.x: [{dropout: 0,1}]", "Write 0.1"),
        ("training.weight_decay: {min: 0,1, max: 1}", "weight_decay.min: got '0,1'"),
    ],
)
def test_bad_spaces(refusal, entry, message):
    assert message in refusal(f"parameters:\n  {entry}").splitlines()[0]


@pytest.mark.parametrize(
    ("key", "written", "values", "advice"),
    [
        ("training.weight_decay", "[0,1]", [0, 1], ["0.1"]),
        ("training.weight_decay", "[0,1e-4]", [0, 1e-4], ["0.1e-4"]),
        ("training.learning_rate", "[1,5e-5]", [1, 5e-5], ["1.5e-5"]),
        ("training.num_train_epochs", "[1, 2,5]", [1, 2, 5], ["2.5"]),
        ("model.config.x", "[0,3, 1,5]", [0, 3, 1, 5], ["0.3", "1.5"]),
        ("training.weight_decay", "[0,0.01,0.1]", [0, 0.01, 0.1], []),
        ("training.num_train_epochs", "[2,3]", [2, 3], []),
        ("model.config.x", "[0,16,32]", [0, 16, 32], []),
        ("training.seed", "[0,1]", [0, 1], []),
        ("training.batch_size", "[8,16, 32,64]", [8, 16, 32, 64], []),
        ("training.batch_size", "{values: [8,16, 32,64]}", [8, 16, 32, 64], []),
    ],
)
def test_a_comma_separates_values_with_a_warning_if_it_may_be_decimal(load, key, written, values, advice):
    loaded = load(f"parameters:\n  {key}: {written}")
    assert loaded.config.parameters[key].values == values
    assert loaded.warnings == [
        f"configs/x.yaml:2: parameters.{key}: {number.replace('.', ',')} is read as two values. "
        f"Write {number} for one, or put a space after the comma"
        for number in advice
    ]


def test_a_margin_of_0_or_1(load):
    loaded = load("task: dual-encoder\nparameters:\n  training.margin: [0,1]")
    assert loaded.config.parameters["training.margin"].values == [0, 1]


def test_a_bad_value_is_reported_on_its_own_line(refusal):
    assert refusal("parameters:\n  training.seed:\n    values:\n      - 1\n      - x") == (
        "configs/x.yaml:5: parameters.training.seed.values: got 'x', but it must be a whole number"
    )


def test_grid():
    parameters = {"a": Choice([1, 2]), "b": Choice(["x", "y"])}
    assert [tuple(point.values()) for point in grid(parameters)] == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert grid_size(parameters) == 4
    assert (list(grid({})), grid_size({})) == ([{}], 1)
    with pytest.raises(ValueError, match="a is a range"):
        next(grid({"a": Range(0, 1)}))
    assert grid_size({"a": Range(0, 1)}) > MAX_TRIALS


@pytest.mark.parametrize(
    ("space", "search", "expected"),
    [
        ("{training.seed: [1, 2, 3]}", "{}", ("grid", 3, "none", 0)),
        ("{training.seed: [1, 2, 3]}", "{max_trials: 9}", ("grid", 3, "none", 0)),
        ("{training.seed: [1, 2, 3]}", "{max_trials: 2}", ("grid", 2, "none", 1)),
        ("{training.seed: [1, 2, 3]}", "{method: random}", ("random", 20, "asha", 0)),
        ("{training.seed: {min: 1, max: 9}}", "{}", ("gp", 20, "forecast", 0)),
        ("{}", "{method: tpe}", ("tpe", 1, "asha", 0)),
    ],
)
def test_search_defaults(load, space, search, expected):
    loaded = load(f"parameters: {space}\nsearch: {search}")
    config = loaded.config
    assert (
        config.search.method,
        config.search.max_trials,
        config.scheduler.type,
        len(loaded.warnings),
    ) == expected


def test_a_population_is_sampled_at_random(load):
    config = load("parameters: {training.learning_rate: {min: 1e-5, max: 1e-3}}\nscheduler: pbt").config
    assert config.search.method == "random"


def test_a_space_with_conditions_is_searched_by_tpe(load):
    rate = "training.learning_rate: {min: 1e-5, max: 1e-3, when: {training.optim: sgd}}"
    config = load(f"parameters: {{training.optim: [adamw_torch, sgd], {rate}}}").config
    assert config.search.method == "tpe"


def test_grids_that_cannot_run(refusal):
    ranged = "search: {method: grid}\nparameters: {training.seed: {min: 1, max: 9}}"
    assert ":2: parameters.training.seed: grid search cannot cover a range" in refusal(ranged)
    huge = "parameters:" + "".join(f"\n  model.config.k{index}: [1, 2]" for index in range(17))
    assert ":1: parameters: the grid has more points than the limit of 100,000" in refusal(huge)


def test_swept_values_reach_the_settings_of_their_trial_alone(load):
    loaded = load("parameters: {model.lora.rank: [4], training.optim_kwargs.eps: [0.1]}")
    settings = loaded.settings({"model.lora.rank": 4, "training.optim_kwargs.eps": 0.1})
    assert settings["model.lora"] == {"rank": 4, "alpha": 16, "dropout": 0, "target_modules": None}
    assert settings["training"] == {"batch_size": 32, "class_weights": None, "optim_kwargs": {"eps": 0.1}}
    assert loaded.settings({})["training"] == {"batch_size": 32, "class_weights": None}


def test_a_whole_section_as_a_value_gets_its_defaults(load):
    values = load("parameters: {model.lora: [null, {rank: 2}]}").config.parameters["model.lora"].values
    assert values == [None, {"rank": 2, "alpha": 16, "dropout": 0, "target_modules": None}]


def test_a_swept_key_needs_no_fixed_value(load, folder):
    loaded = load(b"task: text-classification\nparameters: {model.name: [a, b], data.files.train: [dev.csv]}")
    last = list(grid(loaded.config.parameters))[-1]
    assert loaded.settings(last)["model.name"] == "b"
    assert loaded.data_source(last).files == {"train": str(folder / "dev.csv")}
