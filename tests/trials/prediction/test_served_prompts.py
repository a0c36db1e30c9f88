"""Each form of request gives the same prompts, after the scoring server has parsed it."""

import json

import pytest
from mlflow.models import Model
from mlflow.pyfunc import scoring_server

from trials.data.conversations.turns import prompt
from trials.errors import InputError
from trials.prediction.served_prompts import prompt_rows

SYSTEM = {"role": "system", "content": "Be brief."}
Q, R = {"role": "user", "content": "w1"}, {"role": "user", "content": "w2"}
A = {"role": "assistant", "content": "w3"}
TOOL = {"type": "function", "function": {"name": "add"}}
CALL = A | {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]}


class Echo:
    metadata = Model()

    def predict(self, given, params=None):
        return [prompt(row) for row in prompt_rows(given, {"prompt": "question", "completion": "answer"})]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"inputs": [SYSTEM, Q]}, [[SYSTEM, Q]]),
        ({"inputs": [Q, CALL, R]}, [[Q, CALL, R]]),
        ({"inputs": Q}, [[Q]]),
        ({"inputs": [[SYSTEM, Q], [R, A]]}, [[SYSTEM, Q], [R]]),
        ({"inputs": {"messages": [SYSTEM, Q]}}, [[SYSTEM, Q]]),
        (
            {"inputs": {"messages": [[Q], [R]], "tools": [TOOL]}},
            [[Q | {"tools": [TOOL]}], [R | {"tools": [TOOL]}]],
        ),
        ({"inputs": [{"messages": [SYSTEM, Q]}, {"messages": [R]}]}, [[SYSTEM, Q], [R]]),
        ({"inputs": {"question": ["w1", "w2"], "system": "Be brief."}}, [[SYSTEM, Q], [SYSTEM, R]]),
        ({"inputs": [{"instruction": "w1", "input": "", "output": "w3"}, {"prompt": "w2"}]}, [[Q], [R]]),
        ({"inputs": [{"chosen": [Q, A], "rejected": [Q, CALL]}]}, [[Q]]),
        ({"inputs": ["w1", "w2"]}, [[Q], [R]]),
        ({"inputs": json.dumps([SYSTEM])}, [[Q | {"content": json.dumps([SYSTEM])}]]),
        ({"instances": [{"messages": [SYSTEM, Q]}]}, [[SYSTEM, Q]]),
        ({"instances": [SYSTEM, Q]}, [[SYSTEM, Q]]),
        ({"dataframe_records": [{"messages": [SYSTEM, Q]}, {"Question": "w2", "id": 1}]}, [[SYSTEM, Q], [R]]),
        ({"dataframe_records": [Q, CALL, R]}, [[Q, CALL, R]]),
        ({"dataframe_records": [[SYSTEM, Q], [R, A]]}, [[SYSTEM, Q], [R]]),
        ({"dataframe_split": {"columns": ["messages"], "data": [[[SYSTEM, Q]], [[R]]]}}, [[SYSTEM, Q], [R]]),
        ({"dataframe_split": {"data": [["w1"], ["w2"]]}}, [[Q], [R]]),
        ({"messages": [SYSTEM, Q], "model": "any", "stop": ["a", "b"]}, [[SYSTEM, Q]]),
        ({"prompt": "w1"}, [[Q]]),
    ],
)
def test_a_request_gives_its_prompts(body, expected):
    answer = json.loads(
        scoring_server.invocations(json.dumps(body), "application/json", Echo(), None).response
    )
    assert answer == (expected if body.keys() & {"messages", "prompt"} else {"predictions": expected})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([{"body": "w1", "id": 1}], r"none of \['body', 'id'\] is a column"),
        ({"instruction": ["w1", "w2"], "input": ["w3"]}, "2 prompts, but not as many of 'input'"),
    ],
)
def test_a_request_with_no_clear_prompts_is_refused(given, expected):
    with pytest.raises(InputError, match=expected):
        prompt_rows(given, {})
