"""Writes and reads what a built-in task trains under LoRA, without the frozen base."""

import copy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, GENERATION_CONFIG_NAME

from trials.spec import TrialSpec


class DamagedAdapter(Exception):
    pass


def trains_adapter(spec: TrialSpec) -> bool:
    return spec.splits is not None and bool(spec.settings.get("model.lora"))


class Adapter:
    """Holds a host copy of the adapters, the layers trained whole and the configs, which Trainer changes."""

    def __init__(self, model: Any) -> None:
        self._weights = {
            name: each.to("cpu", copy=True).contiguous() for name, each in _trained(model).items()
        }
        configs = (model.peft_config["default"], model.config, getattr(model, "generation_config", None))
        self._configs = [copy.deepcopy(each) for each in configs if each is not None]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self._weights, folder / ADAPTER_SAFE_WEIGHTS_NAME, metadata={"format": "pt"})
        for config in self._configs:
            config.save_pretrained(folder)


def load_adapter(model: Any, folder: Path) -> None:
    """Loads what `Adapter` wrote into a new model that has the same layers."""
    from peft import set_peft_model_state_dict

    try:
        saved = load_file(folder / ADAPTER_SAFE_WEIGHTS_NAME)
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedAdapter(str(error)) from error
    if differing := sorted(saved.keys() ^ _trained(model).keys()):  # PEFT would skip them in silence.
        raise DamagedAdapter(f"it differs from the trial's model in {differing[0]}")
    set_peft_model_state_dict(model, saved)
    base = model.get_base_model()
    base.config = type(base.config).from_pretrained(folder)
    if (folder / GENERATION_CONFIG_NAME).exists():
        base.generation_config = GenerationConfig.from_pretrained(folder)


def _trained(model: Any) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    return get_peft_model_state_dict(model, save_embedding_layers=False)
