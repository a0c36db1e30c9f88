"""Says why a model cannot be loaded, and what to do about it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def advice(
    error: Exception,
    name: str,
    revision: str,
    trust_remote_code: bool,
    otherwise: str = "Check that its files are whole, and that this release of transformers knows the model",
) -> str:
    """Returns the cause, and the fix that fits it."""
    from huggingface_hub import errors

    fixes: dict[Any, str] = {
        ImportError: "Install what it needs, on every node",
        errors.GatedRepoError: "Accept its terms on the Hub, and set HF_TOKEN",
        errors.RevisionNotFoundError: "Correct model.revision",
        errors.RepositoryNotFoundError: "Check the name, or set HF_TOKEN if the model is private",
        errors.LocalEntryNotFoundError: "Check the name, the connection and HF_HUB_OFFLINE, or give a folder",
        errors.HfHubHTTPError: "Check the connection and HF_TOKEN, or give a folder",
    }
    for kind, fix in fixes.items():
        if any(isinstance(cause, kind) for cause in _causes(error)):
            return f"{first_line(error)} {fix}"
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        return "it has no config.json. Give a folder that holds the model and its tokenizer"
    if not trust_remote_code and needs_own_code(name, revision):
        return "it brings code of its own. If you trust that, set model.config.trust_remote_code: true"
    return f"{first_line(error)} {otherwise}"


def needs_own_code(name: str, revision: str = "main") -> bool:
    from transformers import PreTrainedConfig
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    with suppress(OSError, ValueError):
        config, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        return "auto_map" in config or "auto_map" in get_tokenizer_config(name, revision=revision)
    return False


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") + "."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
