"""How the two tasks that generate text read rows and turn a pass into results."""

import zlib
from typing import Any, ClassVar

import torch
import transformers

from trials.errors import InputError
from trials.inference.batcher import Item
from trials.inference.generation import Sizes, generate_in_groups
from trials.inference.request import Request
from trials.inference.token_budget import oom_guard_for
from trials.prediction.heads import Columns, Head, Result
from trials.prediction.model_info import InferenceOptions

NEW_TOKENS = 64  # for a model whose generation config sets no length


class Seq2SeqHead(Head):
    auto_class: ClassVar[Any] = transformers.AutoModelForSeq2SeqLM

    def __init__(self, model: Any, tokenizer: Any, usage: InferenceOptions) -> None:
        super().__init__(model, tokenizer, usage)
        self.options: dict[str, Any] = {"num_return_sequences": 1, "return_dict_in_generate": False}
        self.options |= self.length_options() | ({"num_beams": usage.num_beams} if usage.num_beams else {})
        self._request = Request(model, self.options)
        self._attempts, self._sizes = oom_guard_for(model, None), Sizes()

    @property
    def oom_count(self) -> int:
        return self._sizes.oom_count

    @property
    def positions(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def length_options(self) -> dict[str, Any]:
        config, given = self.model.generation_config, self.usage.max_new_tokens
        if given and self.positions and given >= self.positions:
            raise InputError(
                f"--max-new-tokens: the model has only {self.positions} positions. Ask for fewer"
            )
        if (
            not (given or config.max_new_tokens)
            and config.max_length
            and self.model.config.is_encoder_decoder
        ):
            return {}
        usual = config.max_new_tokens or NEW_TOKENS
        if self.positions and usual >= self.positions:
            usual = self.positions // 2
        return {"max_new_tokens": given or usual, "max_length": None}

    def prompts(self, texts: list[str]) -> list[list[int]]:
        return self.task.tokenize(texts)["input_ids"]

    def pieces(self, rows: Columns) -> list[Item]:
        request = self._request
        samples, pads = request.setting("do_sample"), request.ignores_padding
        return [
            Item(
                {"input_ids": ids, "attention_mask": [1] * len(ids)},
                (len(ids) + request.length - request.width) * request.rows_per_prompt,
                None if samples else () if pads else len(ids),
            )
            for ids in self.prompts(rows["text"])
        ]

    def run(self, contents: list[Any]) -> list[Result]:
        has_encoder = self.model.config.is_encoder_decoder
        batch = self.batch(contents, "right" if has_encoder else "left")
        # The passes see to several rows that do not fit.
        sequences = self.model.generate(**batch, **self.options) if len(contents) > 1 else self._alone(batch)
        ends, results = self._request.end_tokens, []
        for ids in sequences[:, 1 if has_encoder else batch["input_ids"].shape[1] :].tolist():
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            results.append({"generated_text": self.tokenizer.decode(ids[:end], skip_special_tokens=True)})
        return results

    def _alone(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """With the row's own seed, so that its draws depend on neither its neighbours nor a restart."""
        device = self.model.device
        request = Request(self.model, batch | self.options)
        if not request.setting("do_sample"):
            return generate_in_groups(request, self._attempts, self._sizes)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(zlib.crc32(repr(batch["input_ids"].tolist()).encode()))
            return generate_in_groups(request, self._attempts, self._sizes)


class CausalLMHead(Seq2SeqHead):
    auto_class = transformers.AutoModelForCausalLM

    def prompts(self, texts: list[str]) -> list[list[int]]:
        """As in training, a prompt has no end token, and a long one loses its start."""
        tokenizer, bos = self.tokenizer, self.tokenizer.bos_token_id
        start = [bos] if tokenizer("a")["input_ids"][0] == bos else []
        room = self.usage.max_length or 0
        if self.positions:
            room = min(room, self.positions - self.options["max_new_tokens"])
        room = max(room - len(start), 1)
        stand_in = [tokenizer.pad_token_id if bos is None else bos]
        plain = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [start + ids[-room:] or stand_in for ids in plain]
