"""What a model's folder says about its task and about how to read rows for it. It needs no torch."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trials.errors import InputError, suggestion
from trials.spec import Role
from trials.tasks import TASK_NAMES

MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".spm", ".jinja", ".codes", ".tiktoken")
_TEXTS = (Role("text", "text"), Role("text_pair", "text", required=False))
_INPUT_ROLES = {
    "token-classification": (Role("tokens", "words"),),
    "causal-lm": _TEXTS[:1],
    "seq2seq": _TEXTS[:1],
}
_RESULT_NAMES = {
    "text-classification": ("label", "score"),
    "text-regression": ("score",),
    "token-classification": ("tags",),
    "causal-lm": ("generated_text",),
    "seq2seq": ("generated_text",),
    "dual-encoder": ("embedding", "pair_embedding", "similarity"),  # the last two for a pair
}


@dataclass(frozen=True)
class InferenceOptions:
    """How to use a model. What is left unset comes from its folder."""

    task: str | None = None
    max_length: int | None = None
    prefix: str | None = None
    max_new_tokens: int | None = None
    num_beams: int | None = None
    columns: dict[str, str] = field(default_factory=dict)  # role -> the column it had in training

    @property
    def roles(self) -> tuple[Role, ...]:
        return _INPUT_ROLES.get(self.task or "", _TEXTS)

    @property
    def result_names(self) -> tuple[str, ...]:
        return _RESULT_NAMES[self.task or ""]

    @property
    def generates(self) -> bool:
        return self.task in ("causal-lm", "seq2seq")


def inference_options(folder: Path, given: InferenceOptions) -> InferenceOptions:
    config = _read_json(folder / "config.json")
    if config is None:
        raise InputError(
            f"{folder}: this is not a model's folder, as it has no config.json. "
            "A sweep's summary gives its winner's folder as best.model_dir"
        )
    saved = _read_json(folder / "score.json") or {}
    task = given.task or saved.get("task") or _task_of(config, folder)
    if task not in TASK_NAMES:
        raise InputError(f"--task: there is no task {task!r}. {suggestion(task, TASK_NAMES)}")
    for name in ("max_new_tokens", "num_beams"):
        if getattr(given, name) and not InferenceOptions(task).generates:
            raise InputError(f"--{name.replace('_', '-')}: a {task} model generates no text. Remove it")
    if given.prefix and task == "token-classification":
        raise InputError("--prefix: a token-classification model reads words, and takes none. Remove it")
    data = saved.get("data", {})
    roles = {role.name for role in InferenceOptions(task).roles}
    return replace(
        given,
        task=task,
        max_length=given.max_length or data.get("max_length"),
        prefix=(data.get("prefix") or config.get("prefix") or "") if given.prefix is None else given.prefix,
        columns={role: name for role, name in (data.get("columns") or {}).items() if role in roles and name},
    )


def trained_with_kernels(folder: Path) -> bool:
    return (_read_json(folder / "score.json") or {}).get("kernels") is True


def model_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in MODEL_SUFFIXES and path.is_file())


def fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in model_files(folder):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _task_of(config: dict[str, Any], folder: Path) -> str:
    name = (config.get("architectures") or ["Model"])[0]
    if name.endswith("ForSequenceClassification"):
        is_one_number = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
        return "text-regression" if is_one_number else "text-classification"
    if name.endswith("ForTokenClassification"):
        return "token-classification"
    if config.get("is_encoder_decoder") and name.endswith(("LMHeadModel", "EncoderDecoderModel")):
        return "seq2seq"
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "causal-lm"
    if name.endswith(("ForConditionalGeneration", "MTModel")) and config.get("is_encoder_decoder", True):
        return "seq2seq"
    if name.endswith(("Model", "ForMaskedLM", "ForPreTraining")):  # all that it can give is embeddings
        return "dual-encoder"
    raise InputError(
        f"{folder}: a {name} serves no built-in task. Set --task to one of {', '.join(TASK_NAMES)}"
    )


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: it cannot be read ({error}). Copy the model's folder again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: it holds no JSON object. Copy the model's folder again")
    return content
