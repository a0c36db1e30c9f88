"""Lists the built-in tasks, by the name that a config gives them."""

from pkgutil import resolve_name

from trials.tasks.base import Task

# A checkpoint that no sweep saved gets the first of these that recognises it.
_TASKS = {
    "text-classification": "text_classification:TextClassification",
    "text-regression": "text_regression:TextRegression",
    "multi-label-classification": "multi_label_classification:MultiLabelClassification",
    "token-classification": "token_classification:TokenClassification",
    "causal-lm": "causal_lm:CausalLM",
    "chat": "chat:Chat",
    "preference": "preference:Preference",
    "seq2seq": "seq2seq:Seq2Seq",
    "dual-encoder": "dual_encoder:DualEncoder",
}
TASK_NAMES = tuple(_TASKS)
MULTI_LABEL_TASK = "multi-label-classification"  # The errors for several labels in one cell point to it.
SELFTEST_TASK = "text-classification"  # The stock sweep that it is timed against trains a classifier.


def find_task(name: str) -> type[Task]:
    return resolve_name(f"{__name__}.{_TASKS[name]}")


def is_script(name: str) -> bool:
    return name.endswith(".py")


def is_custom_trainer(name: str) -> bool:
    """Says whether a config's task names the user's script or build function."""
    return ":" in name or is_script(name)
