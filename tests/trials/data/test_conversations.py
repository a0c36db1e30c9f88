"""Every layout of a conversation or of a pair of replies, however it is saved, gives the same messages."""

import json
import random

import datasets
import pandas
import pytest

from trials.errors import SettingError


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def turns(loaded, split="train"):
    return [[json.loads(cell) for cell in row] for row in loaded.rows(split)]


SYSTEM = {"role": "system", "content": "Be brief."}
Q, A, B = user("Add.\n\n1, 2"), bot("3"), bot("4")
TOOL = {"type": "function", "function": {"name": "add", "description": "It's {x} {y}"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1.5, "all": ["a", "b"]}}}
OTHER_CALL = {"type": "function", "function": {"name": "add", "arguments": {"y": "b"}}}
RICH = [
    {"messages": [SYSTEM, user('it\'s "é" }\n {'), bot("array(1), dtype=object", reasoning_content="Hm")]},
    {"messages": [Q, bot("", tool_calls=[CALL, OTHER_CALL]), {"role": "tool", "content": "3"}, A]},
    {"messages": [Q, bot("2", weight=0), user("No."), A]},
]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [SYSTEM, Q, A], "prompt": "Not read."}, {}),
        ({"messages": [Q, A, user("Thanks.")], "System": "Be brief."}, {}),
        ({"messages": [SYSTEM, Q, A], "system": "Be brief."}, {}),
        ({"messages": [SYSTEM, user([{"type": "text", "text": "Add.\r\n\r\n"}, "1, 2"], ip="x"), A]}, {}),
        ({"prompt": [SYSTEM, Q], "completion": [A]}, {}),
        ({"prompt": [SYSTEM, Q], "completion": [Q, A]}, {}),
        ({"prompt": Q["content"], "completion": 3, "system": "Be brief."}, {}),
        ({"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief."}, {}),
        ({"instruction": Q["content"], "input": None, "output": "3", "system": "Be brief."}, {}),
        ({"messages": [Q, B], "q": [SYSTEM, Q], "a": "3"}, {"prompt": "q", "completion": "a"}),
        ({"instruction": Q["content"], "output": "3", "prompt": "Add. 3", "system": "Be brief."}, {}),
        ({"input": [SYSTEM, Q], "output": "3"}, {"prompt": "input"}),
        (
            {"instruction": "Add.", "context": "1, 2", "output": "4", "chosen": "3", "role": "Be brief."},
            {"input": "context", "output": "chosen", "system": "role"},
        ),
        (
            {
                "conversations": [
                    {"from": "system", "value": "Be brief.", "weight": None},
                    {"from": "Human", "value": Q["content"], "weight": 0.0},
                    {"from": "gpt", "value": "3", "weight": 1.0},
                ]
            },
            {},
        ),
    ],
)
def test_each_layout_gives_the_same_conversation(data, row, columns):
    assert turns(data.load(lines(row), "jsonl", "conversation", columns=columns)) == [[[SYSTEM, Q, A]]]


@pytest.mark.parametrize("form", ["parquet", "json features", "numpy csv", "python csv", "json csv", "nulls"])
def test_each_saved_form_gives_the_same_rows(data, tmp_path, form):
    clean, frame = data.load(lines(*RICH), "jsonl", "conversation"), pandas.DataFrame(RICH)
    assert turns(clean) == [[row["messages"]] for row in RICH]
    frame.to_parquet(path := tmp_path / "saved.parquet")
    if form == "json features":
        features = datasets.Features({"messages": datasets.List(datasets.Json())})
        datasets.Dataset.from_list(RICH, features).to_parquet(path)
    texts = {
        "numpy csv": pandas.read_parquet(path).to_csv(),
        "python csv": frame.to_csv(),
        "json csv": frame.map(json.dumps).to_csv(),
        "nulls": pandas.read_parquet(path).to_json(orient="records") if form == "nulls" else "",
    }
    content, name = (
        (texts[form], "csv" if "csv" in form else "json") if form in texts else (path.read_bytes(), "parquet")
    )
    assert data.load(content, name, "conversation").splits.fingerprint == clean.splits.fingerprint


def test_only_a_completion_is_learned(data):
    rows = [
        {"prompt": [Q, B, Q], "completion": "3"},
        {"instruction": "x", "output": "3", "history": [["y", "4"]]},
    ]
    assert turns(data.load(lines(*rows), "jsonl", "conversation")) == [
        [[Q, bot("4", weight=0), Q, A]],
        [[user("y"), bot("4", weight=0), user("x"), A]],
    ]


@pytest.mark.parametrize(
    "text", ["[1] is a note", '[{"role": "admin", "content": "x"}]', "[]", f"{json.dumps([Q])} Why?"]
)
def test_a_text_that_starts_with_a_bracket_stays_text(data, text):
    loaded = data.load(lines({"prompt": text, "completion": text}), "jsonl", "conversation")
    assert turns(loaded) == [[[user(text), bot(text)]]]


def test_tools_are_kept_though_the_first_row_has_none_and_shards_may_differ(data):
    as_text = {
        "id": "c1",
        "function": {"name": "add", "arguments": json.dumps(CALL["function"]["arguments"])},
    }
    called = {
        "messages": [Q, bot(None, tool_calls=[as_text])],
        "tools": json.dumps([TOOL]),
        "system": "Be brief.",
    }
    files = [
        data.write("a.jsonl", lines({"messages": [Q, A]}, called)),
        data.write("b.csv", "instruction,output\nx,3\n"),
    ]
    assert turns(data.load_source("conversation", files={"train": files, "validation": files[1]})) == [
        [[Q, A]],
        [[SYSTEM | {"tools": [TOOL]}, Q, bot("", tool_calls=[CALL | {"id": "c1"}])]],
        [[user("x"), A]],
    ]


def test_a_file_with_no_header_is_read_by_number(data):
    loaded = data.load(
        "3,x\n4,y\n", "csv", "conversation", header=False, columns={"prompt": "2", "completion": "1"}
    )
    assert turns(loaded) == [[[user("x"), A]], [[user("y"), B]]]


def test_a_few_rows_with_nothing_to_learn_are_left_out_and_many_are_refused(data):
    good, bad = [{"messages": [Q, A]}] * 18, [{"messages": [Q]}, {"messages": [Q, bot(" ")]}]
    loaded = data.load(lines(*good, *bad), "jsonl", "conversation")
    assert loaded.splits.rows["train"] == 18
    assert (
        "jsonl:19: " in loaded.warning() and "2 of 20 rows, first here. They are left out" in loaded.warning()
    )
    error = data.refusal(lines(*good, *bad, {"messages": [Q, bot("3", weight=0)]}), "jsonl", "conversation")
    assert "no assistant turn to learn in 3 of 21 rows" in error.problem


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": [SYSTEM, Q], "chosen": [A], "rejected": [B]}, {}),
        ({"prompt": Q["content"], "chosen": "3", "rejected": "4", "system": "Be brief."}, {}),
        ({"instruction": "Add.", "input": "1, 2", "chosen": "3", "rejected": "4", "system": "Be brief."}, {}),
        ({"chosen": [SYSTEM, Q, A], "rejected": [SYSTEM, Q, B, Q]}, {}),
        ({"prompt": Q["content"], "chosen": [SYSTEM, Q, A], "rejected": [SYSTEM, Q, B]}, {}),
        ({"prompt": Q["content"], "chosen": [Q, A], "rejected": "4", "system": "Be brief."}, {}),
        ({"prompt": [SYSTEM, Q], "chosen": [Q, A], "rejected": [SYSTEM, Q, B]}, {}),
        ({"prompt": [SYSTEM], "chosen": [Q, A], "rejected": [Q, B]}, {}),
        ({"conversations": [SYSTEM, Q], "chosen": {"from": "gpt", "value": "3"}, "rejected": B}, {}),
        ({"q": [SYSTEM, Q], "j": "3", "k": "4"}, {"prompt": "q", "chosen": "j", "rejected": "k"}),
    ],
)
def test_each_layout_gives_the_same_pair(data, row, columns):
    assert turns(data.load(lines(row), "jsonl", "pair", columns=columns)) == [[[SYSTEM, Q], [A], [B]]]


def test_shared_turns_are_the_prompt_and_equal_replies_are_warned_of(data):
    start = [user("Hi"), bot("Yes?"), Q]
    rows = [
        {"prompt": "Hi", "chosen": [*start, A], "rejected": [*start, B]},
        {"prompt": Q["content"], "chosen": [*start, A], "rejected": [*start, A]},
    ]
    loaded = data.load(lines(*rows), "jsonl", "pair")
    assert turns(loaded) == [[start, [A], [B]], [start, [A], [A]]]
    assert "jsonl:2: the two replies are equal" in loaded.warning()


@pytest.mark.parametrize(
    ("task", "row", "expected"),
    [
        (
            "conversation",
            {"messages": [Q, {"role": "robot", "content": "3"}]},
            "2: it has the unknown role 'robot'",
        ),
        (
            "conversation",
            {"messages": [user([{"type": "image_url", "image_url": {}}]), A]},
            "only text can be",
        ),
        (
            "conversation",
            {"messages": [Q, {"role": "assistant", "text": "3"}]},
            "has no content, only ['text']",
        ),
        ("conversation", {"messages": [Q, bot("3", weight=0.5)]}, "has the weight 0.5"),
        ("conversation", {"messages": [Q, bot("", tool_calls=[{}])]}, "names no function"),
        ("conversation", {"messages": ["Hi", "Hello"]}, "which has no role"),
        ("conversation", {"messages": "Hi"}, "where a list of messages belongs"),
        ("conversation", {"prompt": json.dumps([Q])[:-2], "completion": "3"}, "'prompt' holds a broken list"),
        (
            "pair",
            {"prompt": "x", "chosen": json.dumps([A]).replace('"', "\u201d"), "rejected": "4"},
            "broken list",
        ),
        ("conversation", {"messages": [SYSTEM, Q, A], "system": "Be long."}, "Keep only one"),
        ("conversation", {"messages": [Q, A], "tools": "add"}, "a list of JSON schemas"),
        ("conversation", {"prompt": "", "completion": "3"}, "the prompt is empty in 1 of 1"),
        ("conversation", {"instruction": "x", "outputs": "3"}, "no column named 'output'"),
        ("conversation", {"question": "x", "answer": "3"}, "Name yours in data.columns"),
        ("pair", {"question": "x", "chosen": "3", "rejected": "4"}, "has no prompt before its answer"),
        ("pair", {"chosen": [Q, A], "rejected": [user("Other"), B]}, "answers another prompt"),
        ("pair", {"chosen": [Q, A, Q, A], "rejected": [Q, A, user("Other"), B]}, "answers another prompt"),
        ("pair", {"chosen": [Q, A], "rejected": [Q]}, "'rejected' has no assistant turn"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(data, task, row, expected):
    problem = data.refusal(lines(row), "jsonl", task).problem
    assert "train.jsonl:1: " in problem and expected in problem


def test_a_prompt_that_its_conversations_lack_is_warned_of(data):
    rows = [{"prompt": text, "chosen": [Q, A], "rejected": [Q, B]} for text in (Q["content"], "Other")]
    loaded = data.load(lines(*rows), "jsonl", "pair")
    assert turns(loaded) == [[[Q], [A], [B]]] * 2
    assert "jsonl:2: column 'prompt' is not read" in loaded.warning()


@pytest.mark.parametrize(
    ("row", "columns", "fix", "mended"),
    [
        (
            {"instruction": "Add.", "context": "1, 2", "response": "3", "system": "Be brief."},
            {"output": "response"},
            "set data.columns.input: context",
            {"input": "context"},
        ),
        (
            {"prompt": "Add.", "input": "1, 2", "output": "3", "system": "Be brief."},
            {},
            "map instruction: prompt in place of prompt, and input: input",
            {"instruction": "prompt", "input": "input"},
        ),
        (
            {"messages": [Q, A], "system_prompt": "Be brief.", "input": "1, 2"},
            {},
            "set data.columns.system: system_prompt",
            {"system": "system_prompt"},
        ),
    ],
)
def test_a_part_of_the_prompt_that_is_not_read_is_warned_of(data, row, columns, fix, mended):
    assert fix in data.load(lines(row), "jsonl", "conversation", columns=columns).warning()
    loaded = data.load(lines(row), "jsonl", "conversation", columns=columns | mended)
    assert turns(loaded) == [[[SYSTEM, Q, A]]] and not loaded.warnings()


@pytest.mark.parametrize("key", ["train", "training", "loss"])
def test_a_turn_that_another_tool_would_not_learn_is_not_learned(data, key):
    row = {"messages": [Q, B | {key: False}, Q, A | {key: True}]}
    assert turns(data.load(lines(row), "jsonl", "conversation")) == [[[Q, bot("4", weight=0), Q, A]]]


def test_an_empty_turn_is_warned_of(data):
    loaded = data.load(lines({"messages": [SYSTEM, {"role": "user"}, A]}), "jsonl", "conversation")
    assert "jsonl:1: a turn is empty" in loaded.warning()


def test_columns_of_two_layouts_are_refused(data):
    with pytest.raises(SettingError, match="messages and prompt are not of one layout"):
        data.load("a,b\nx,y\n", "csv", "conversation", columns={"messages": "a", "prompt": "b"})


@pytest.mark.parametrize("seed", range(3))
def test_both_kinds_hold_out_the_same_prompts_whatever_the_answers(data, seed):
    rng = random.Random(seed)
    rows = [
        {"instruction": f"q{rng.randrange(40)}", "input": rng.choice(["", "x"])}
        | {name: str(rng.random()) for name in ("output", "chosen", "rejected")}
        for _ in range(120)
    ]
    settings = {"train": lines(*rows), "seed": seed, "validation_fraction": 0.3, "test_fraction": 0.2}
    both = [data.load_files(task, "jsonl", **settings) for task in ("conversation", "pair")]
    prompts, paired = (
        {split: [row[0][0]["content"] for row in turns(each, split)] for split in each.splits.rows}
        for each in both
    )
    assert prompts == paired
    assert sum(len(set(each)) for each in prompts.values()) == len(set().union(*prompts.values()))


def test_a_greeting_does_not_make_all_prompts_one_and_a_shared_first_question_is_named(data):
    rows = [{"messages": [bot("Hello!"), user(f"q{number}"), A]} for number in range(200)]
    assert 5 < data.load_files("conversation", "jsonl", train=lines(*rows)).splits.rows["validation"] < 40
    few_shot = [{"messages": [Q, A, *row["messages"][1:]]} for row in rows]
    (warning,) = data.load_files("conversation", "jsonl", train=lines(*rows, *few_shot)).splits.warnings
    assert "200 of its 400 rows open with the same prompt" in warning
    with pytest.raises(SettingError, match="200 of its 200 rows open with the same prompt"):
        data.load_files("conversation", "jsonl", train=lines(*few_shot))


def test_a_prompt_in_two_splits_is_warned_of(data):
    files = {
        "train": lines({"messages": [Q, A]}),
        "validation": lines({"prompt": Q["content"], "completion": "4"}),
    }
    (warning,) = data.load_files("conversation", "jsonl", **files).splits.warnings
    assert "also has the text of 1 of these 1 rows, such as 'Add." in warning
