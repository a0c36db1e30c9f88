"""Generates a text for each row, with an encoder-decoder or a decoder alone."""

import zlib
from dataclasses import replace
from typing import Any, ClassVar

from trials.errors import InputError
from trials.tasks.heads.base import TEXTS, Columns, Head, Result


class GenerationHead(Head):
    """Takes `--max-new-tokens` and `--num-beams` as well, which override the model's generation config."""

    roles = TEXTS[:1]
    result_names = ("generated_text",)
    generates = True
    new_tokens: ClassVar[int] = 64  # This applies where the model's generation config sets no length.

    def __init__(self, task: Any, model: Any, max_new_tokens: int | None = None, **options: Any) -> None:
        from trials.inference.generation import Sizes
        from trials.inference.request import Request
        from trials.inference.token_budget import oom_guard_for

        super().__init__(task, model)
        self.positions: int | None = getattr(model.config, "max_position_embeddings", None)
        self.options = options | {"num_return_sequences": 1, "return_dict_in_generate": False}
        self.options |= self._length_options(max_new_tokens)
        self._request = Request(model, self.options)
        self._oom_guard, self._sizes = oom_guard_for(model, None), Sizes()

    @classmethod
    def usual_new_tokens(cls, generation_config: Any, positions: int | None) -> int:
        usual = generation_config.max_new_tokens or cls.new_tokens
        return positions // 2 if positions and usual >= positions else usual

    @property
    def oom_count(self) -> int:
        return self._sizes.oom_count

    def encode(self, rows: Columns) -> Columns:
        return self.task.tokenize(rows["text"], return_token_type_ids=False)

    def items(self, rows: Columns) -> list[Any]:
        request = self._request
        samples, pads = request.setting("do_sample"), request.ignores_padding
        return [
            replace(
                item,
                length=(item.length + request.length - request.width) * request.rows_per_prompt,
                kind=None if samples else () if pads else item.length,
            )
            for item in super().items(rows)
        ]

    def forward(self, examples: list[dict[str, Any]]) -> Any:
        has_encoder = self.model.config.is_encoder_decoder
        batch = self.pad(examples, "right" if has_encoder else "left")
        # The batcher splits several rows that do not fit.
        sequences = self.model.generate(**batch, **self.options) if len(examples) > 1 else self._alone(batch)
        return sequences[:, 1 if has_encoder else batch["input_ids"].shape[1] :]

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        ends, results = self._request.end_tokens, []
        for ids in outputs.tolist():
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            results.append(
                {"generated_text": self.task.tokenizer.decode(ids[:end], skip_special_tokens=True)}
            )
        return results

    def _length_options(self, given: int | None) -> dict[str, Any]:
        config, positions = self.model.generation_config, self.positions
        if given and positions and given >= positions:
            raise InputError(f"--max-new-tokens: the model has only {positions} positions. Ask for fewer")
        if (
            not (given or config.max_new_tokens)
            and config.max_length
            and self.model.config.is_encoder_decoder
        ):
            return {}
        return {"max_new_tokens": given or self.usual_new_tokens(config, positions), "max_length": None}

    def _alone(self, batch: dict[str, Any]) -> Any:
        """Seeds by the row, so that what it samples depends on neither its neighbours nor a restart."""
        import torch

        from trials.inference.generation import generate_in_groups
        from trials.inference.request import Request

        device = self.model.device
        request = Request(self.model, batch | self.options)
        if not request.setting("do_sample"):
            return generate_in_groups(request, self._oom_guard, self._sizes)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(zlib.crc32(repr(batch["input_ids"].tolist()).encode()))
            return generate_in_groups(request, self._oom_guard, self._sizes)
