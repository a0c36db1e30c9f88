"""Declares the keys of `model.generation`, from the installed transformers."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field
from pydantic.fields import FieldInfo

# GenerationConfig declares no types. Without these, `do_sample: no` would be text, and so true.
_TYPES: dict[str, Any] = {
    name: kind
    for names, kind in (
        ("do_sample use_cache renormalize_logits remove_invalid_values token_healing", bool),
        ("num_beams max_length max_new_tokens num_return_sequences", Annotated[int, Field(ge=1)]),
        ("min_length min_new_tokens top_k no_repeat_ngram_size", Annotated[int, Field(ge=0)]),
        ("temperature repetition_penalty", Annotated[float, Field(gt=0)]),
        ("top_p min_p typical_p", Annotated[float, Field(ge=0, le=1)]),
        ("length_penalty", float),
        ("early_stopping", bool | str),
    )
    for name in names.split()
}


@cache
def generation_fields() -> dict[str, FieldInfo]:
    from transformers import GenerationConfig

    return {
        name: FieldInfo.from_annotated_attribute(
            _TYPES.get(name, Any), Field(None, description=f"GenerationConfig's {name}.")
        )
        for name in GenerationConfig().to_dict()
        if not name.startswith("_") and name != "transformers_version"
    }
