"""The built-in tasks, by the name that a config gives them."""

from importlib import import_module

from trials.tasks.base import Task

_TASKS = {
    "text-classification": ("text_classification", "TextClassification"),
    "text-regression": ("text_regression", "TextRegression"),
    "token-classification": ("token_classification", "TokenClassification"),
    "causal-lm": ("causal_lm", "CausalLM"),
    "seq2seq": ("seq2seq", "Seq2Seq"),
    "dual-encoder": ("dual_encoder", "DualEncoder"),
}
TASK_NAMES = tuple(_TASKS)


def find_task(name: str) -> type[Task]:
    module, class_name = _TASKS[name]
    return getattr(import_module(f"{__name__}.{module}"), class_name)


def is_custom_trainer(name: str) -> bool:
    """Whether a config's task names the user's own build function."""
    return ":" in name
