"""Answers a conversation through the model's chat template."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trials.errors import InputError
from trials.spec import Role
from trials.tasks.heads.base import Columns, Result
from trials.tasks.heads.generation import GenerationHead
from trials.tasks.tokenization.turns import TemplateError


class ChatHead(GenerationHead):
    roles = (Role("messages", "prompt"),)
    new_tokens = 256

    def __init__(self, task: Any, model: Any, max_new_tokens: int | None = None, **options: Any) -> None:
        if not task.tokenizer.chat_template:
            raise InputError("--task: the model has no chat template. Choose causal-lm, or an instruct model")
        self._opening = ""
        with suppress(TemplateError):  # A template can prompt even if its turns cannot be found.
            options["eos_token_id"] = task.stop_ids(model)
            self._opening = task.template.opening()
        super().__init__(task, model, max_new_tokens, **options)

    def encode(self, rows: Columns) -> Columns:
        """Cuts a prompt only to the model's positions, or to another length than the one it trained with.

        At that one, a longer conversation would lose its system turn, which `pipeline` would keep.
        """
        asked, room = self.task.settings["data.max_length"], self.positions
        limits = [asked != self.task.tokenizer.model_max_length and asked]
        limits.append(room and room - self.options["max_new_tokens"])
        max_length = min(filter(None, limits), default=None)
        encoded: Columns = {"input_ids": [], "attention_mask": [], "error": []}
        for cell in rows["messages"]:
            try:
                ids, error = self.task.template.prompt(json.loads(cell), max_length), None
            except TemplateError as refusal:
                ids, error = [0], str(refusal)
            for column, value in zip(encoded.values(), (ids, [1] * len(ids), error), strict=True):
                column.append(value)
        return encoded

    def items(self, rows: Columns) -> list[Any]:
        return [replace(item, kind=None) if item.content["error"] else item for item in super().items(rows)]

    def run(self, examples: list[dict[str, Any]]) -> list[Result]:
        return [{"error": examples[0]["error"]}] if examples[0]["error"] else super().run(examples)

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        texts = (each["generated_text"].strip() for each in super().results(outputs, examples))
        return [{"generated_text": text.removeprefix(self._opening).lstrip()} for text in texts]
