"""Tries what a trial will do with its model, its arguments and the user's code, without training."""

import inspect
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any

from trials.errors import InputError, SettingError, suggestion
from trials.spec import Settings, Splits
from trials.tasks import find_task, is_custom_trainer, is_script
from trials.tasks.models.languages import check_codes
from trials.tasks.models.load_errors import advice, first_line
from trials.tasks.models.positions import max_tokens

Example = list[tuple[str, str]]

# `from_pretrained` takes these itself, beside the config's own keys.
_LOADING_OPTIONS = ("dtype", "attn_implementation", "trust_remote_code")
GPU_SWITCHES = ("bf16", "fp16", "tf32", "bf16_full_eval", "fp16_full_eval", "torch_compile")
_SET_BY_THE_TASK = ("num_labels", "id2label", "label2id", "problem_type")
# Every tokenizer takes these, without declaring them.
_TOKENIZER_OPTIONS = ("use_fast", "additional_special_tokens", "extra_special_tokens", "fix_mistral_regex")
_TOKENIZER_KEYS_SET_ELSEWHERE = {
    "model_max_length": "data.max_length sets this",
    "padding_side": "training always pads on the right",
    "revision": "model.revision sets this",
    "trust_remote_code": "model.config.trust_remote_code sets this",
}


def check_code(task: str, settings: Settings, code_folder: str) -> None:
    from trials.training.setup.optimizers import find_optimizer
    from trials.training.setup.user_script import find_build

    try:
        if is_custom_trainer(task) and not is_script(task):
            find_build(task, code_folder)
    except InputError as error:
        raise SettingError("task", str(error)) from None
    try:
        find_optimizer(settings.get("training.optim"), code_folder)
    except InputError as error:
        raise SettingError("training.optim", str(error)) from None


def check_arguments(training: dict[str, Any]) -> None:
    from transformers import TrainingArguments

    from trials.training.setup.arguments import BUILT_IN_DEFAULTS, merge_arguments

    # The head node may lack the workers' GPUs.
    training = {key: value for key, value in training.items() if key not in ("optim", *GPU_SWITCHES)}
    try:
        merge_arguments(TrainingArguments, BUILT_IN_DEFAULTS, training, Path(tempfile.gettempdir()), False)
    except (ValueError, TypeError) as error:
        raise SettingError("training", f"transformers refuses these settings: {first_line(error)}") from None


def check_task(task: str, settings: Settings) -> None:
    find_task(task).check_settings(settings)


def check_model(task: str, settings: Settings) -> str:
    """Returns the model's commit, if it is on the Hub."""
    from transformers.utils import cached_file

    from trials.tasks.models.pretrained import load_config, open_tokenizer, source_options

    name, options = settings["model.name"], source_options(settings)
    try:
        config, tokenizer = load_config(settings), open_tokenizer(name, **options)
        folder = Path(cached_file(name, "config.json", revision=options["revision"]) or "").parent
    except InputError as error:
        raise SettingError("model.name", str(error)) from None
    except Exception as error:
        raise SettingError("model.name", f"cannot load {name}: {advice(error, name, **options)}") from None
    _check_overrides(settings, config)
    find_task(task).check_model(config, settings)
    _check_architecture(task, settings)
    tokenizer = _configured_tokenizer(settings, tokenizer)
    find_task(task).prepare_tokenizer(tokenizer, settings)
    find_task(task).check_tokenizer(tokenizer, config, settings)
    return folder.name


def check_rows(task: str, metric: str, settings: Settings, splits: Splits) -> tuple[list[str], Example]:
    """Tokenizes the splits into the trials' cache. Returns the task's warnings, and its example."""
    import datasets

    from trials.data.tokenization import tokenized_splits
    from trials.tasks.models.pretrained import load_tokenizer

    datasets.disable_progress_bars()
    reader = find_task(task)(settings, load_tokenizer(settings), splits.labels)
    reader.prepare_tokenizer(reader.tokenizer, settings)
    reader.objective = metric
    rows = tokenized_splits(splits, splits.rows, reader)
    return reader.notices, reader.example(rows["train"])


def _check_overrides(settings: Settings, config: Any) -> None:
    name, known = settings["model.name"], [*config.to_dict(), *config.attribute_map, *_LOADING_OPTIONS]
    for key in settings["model.config"]:
        if key in _SET_BY_THE_TASK:
            raise SettingError(f"model.config.{key}", "the task sets this from the data. Remove it")
        if key not in known and not hasattr(config, key):
            problem = f"the config of {name} has no such key. {suggestion(key, known)}"
            raise SettingError(f"model.config.{key}", problem)
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method == "bitsandbytes" and not settings.get("model.lora"):
        raise SettingError("model.name", f"{name} is quantized, so only adapters can train. Set model.lora")


def _check_architecture(task: str, settings: Settings) -> None:
    """Builds the model without weights, which shows whether it serves the task, and how much it reads."""
    import torch
    import transformers

    from trials.tasks.models.pretrained import load_config, source_options

    name, model = settings["model.name"], None
    overrides = {key: value for key, value in settings["model.config"].items() if key not in _LOADING_OPTIONS}
    try:
        config = load_config(settings, **overrides)
        if not source_options(settings)["trust_remote_code"]:  # `from_config` would ignore the revision.
            with torch.device("meta"):
                auto_class = getattr(transformers, find_task(task).auto_class)
                model = auto_class.from_config(config, trust_remote_code=False)
    except Exception as error:
        fix = "Check model.config, the task and the model" if overrides else "Choose another model or task"
        problem = advice(error, name, **source_options(settings), otherwise=fix)
        raise SettingError("model.name", f"cannot build a {task} model from {name}: {problem}") from None
    if (limit := max_tokens(config, model)) and limit < settings["data.max_length"]:
        raise SettingError("data.max_length", f"{name} takes at most {limit} tokens. Lower it to that")


def _configured_tokenizer(settings: Settings, plain: Any) -> Any:
    """Checks `model.tokenizer` against the plain tokenizer, which would take any key and ignore it."""
    from trials.tasks.models.pretrained import load_tokenizer

    options = settings.get("model.tokenizer") or {}
    declared = [name for name in inspect.signature(type(plain)).parameters if name not in ("args", "kwargs")]
    known = [*declared, *plain.init_kwargs, *plain.SPECIAL_TOKENS_ATTRIBUTES, *_TOKENIZER_OPTIONS]
    for key in options:
        if key in _TOKENIZER_KEYS_SET_ELSEWHERE:
            raise SettingError(f"model.tokenizer.{key}", f"{_TOKENIZER_KEYS_SET_ELSEWHERE[key]}. Remove it")
        if key not in known and not hasattr(plain, key):
            problem = f"{type(plain).__name__} has no such option. {suggestion(key, known)}"
            raise SettingError(f"model.tokenizer.{key}", problem)
    check_codes(plain, options)
    try:
        tokenizer = load_tokenizer(settings) if options else plain
    except Exception as error:
        raise SettingError("model.tokenizer", f"the tokenizer refuses these: {first_line(error)}") from None
    if len(tokenizer) > len(plain):
        added = ", ".join(sorted(tokenizer.get_vocab().keys() - plain.get_vocab().keys()))
        raise SettingError(
            "model.tokenizer", f"the model has no embedding for {added}. Use tokens that it has"
        )
    if tokenizer.pad_token is None:
        raise SettingError("model.name", "its tokenizer cannot pad. Set model.tokenizer.pad_token to a token")
    return tokenizer


def idle_settings(task: str, training: dict[str, Any], swept: Container[str]) -> dict[str, str]:
    """Returns a warning for each key that is set, and that a built-in task or its other settings ignore."""
    causes = {}
    if training.get("lr_scheduler_type") == "constant":
        causes["warmup_steps"] = "lr_scheduler_type: constant. Use constant_with_warmup"
    if training.get("optim") in ("sgd", "adagrad", "rmsprop", "adafactor"):
        causes |= dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), f"optim: {training['optim']}")
    return {
        f"training.{name}": f"this has no effect with {cause}"
        for name, cause in (causes | find_task(task).ignored_arguments).items()
        if training.get(name) or f"training.{name}" in swept
    }
