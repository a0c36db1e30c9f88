"""Loads the tokenizer and the model that a built-in task starts from."""

from typing import Any

import transformers

from trials.spec import Settings
from trials.tasks.base import Task
from trials.tasks.models.hub_kernels import asks_for_kernels


def load_tokenizer(settings: Settings) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        settings["model.name"], revision=settings.get("model.revision") or "main"
    )
    if tokenizer.pad_token is None:  # GPT-2 and Llama have none.
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"  # Only right padding can be trimmed without moving positions.
    # The winner saves it, so that `truncation=True` truncates texts as they were for its score.
    tokenizer.model_max_length = settings["data.max_length"]
    return tokenizer


def load_base_model(task: Task) -> Any:
    settings = task.settings
    # A checkpoint's own dtype is often 16 bits, in which small updates are lost.
    options = {"dtype": "float32", **settings["model.config"], "use_kernels": asks_for_kernels(settings)}
    model = task.load_model(
        settings["model.name"], revision=settings.get("model.revision") or "main", **options
    )
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = task.tokenizer.pad_token_id
    return model
