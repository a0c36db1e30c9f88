"""Writes and reads the weights of any model: of transformers, PEFT or another library, or a plain module."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from trials.batching.memory.share import SHARE
from trials.batching.private_transformers import load_saved_model
from trials.batching.state_snapshot import Snapshot
from trials.batching.transfers import to_host
from trials.errors import InputError
from trials.training.saving.private_trainer import (
    has_own_format,
    has_own_saving,
    is_from_checkpoint,
    load_published,
)

# This subfolder holds the weights if a script's own files take their place and only it can read them.
STATE_DICT = "state_dict"
VALUES_SUMMED = 64
_PEFT_PREFIX, _REPLACED = "base_model.model.", "original_module"


def save_weights(model: Any, folder: Path, as_published: bool = False) -> None:
    """Saves any model. Only `from_pretrained` can load the published form, which may rename weights."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, PreTrainedModel):
        model.save_pretrained(folder, save_original_format=as_published)
    elif _has_adapters(model):
        model.save_pretrained(folder)
    else:
        # They are copied, since safetensors refuses tensors that share memory, and Trainer needs every name.
        copies = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in model.state_dict().items()
        }
        save_file(copies, folder / SAFE_WEIGHTS_NAME, metadata={"format": "pt"})


def load_weights(trainer: Any, folder: Path) -> None:
    """Loads what `save_weights` wrote."""
    model = trainer.model
    if isinstance(model, PreTrainedModel) and (folder / ADAPTER_SAFE_WEIGHTS_NAME).exists():
        from peft import set_peft_model_state_dict  # Trainer cannot load what `add_adapter` has added.

        saved = load_file(folder / ADAPTER_SAFE_WEIGHTS_NAME)
        weights = {name.removeprefix(_PEFT_PREFIX): each for name, each in saved.items()}
        set_peft_model_state_dict(model, weights, model.active_adapters()[0])
    elif _learns_a_prompt(model):
        # PEFT saves the prompt in place of the network that makes it, so only a new wrapper can take it.
        loaded = type(model).from_pretrained(model.base_model, str(folder))
        trainer.model = trainer.model_wrapped = loaded.to(model.device)
    elif isinstance(model, PreTrainedModel) or _has_adapters(model):
        load_saved_model(trainer, str(folder))
    else:
        model.load_state_dict(load_file(folder / SAFE_WEIGHTS_NAME))


def complete_checkpoint(model: Any, folder: Path) -> None:
    """Adds the trained weights where Trainer could not go on from the adapter's files. It prefers these."""
    is_added = isinstance(model, PreTrainedModel) and (folder / ADAPTER_SAFE_WEIGHTS_NAME).exists()
    if is_added or _learns_a_prompt(model):
        trained = {
            name: each.detach().cpu().contiguous()
            for name, each in model.named_parameters()
            if each.requires_grad
        }
        save_file(trained, folder / SAFE_WEIGHTS_NAME, metadata={"format": "pt"})


def save_custom_model(trainer: Any, folder: Path) -> str | None:
    """Saves a script's model as its Trainer or its library does. Returns a caveat if that way fails."""
    model, caveat = trainer.model, None
    is_standard = isinstance(model, PreTrainedModel) or _has_adapters(model)
    save = trainer.save_own_way if has_own_saving(trainer) else None
    save = save or (None if is_standard else getattr(model, "save_pretrained", None))
    if save is not None:
        caveat = _try_saving(trainer, save, folder)
    if caveat or not (has_own_format(trainer) or _holds_weights(folder, model)):
        is_taken = any(folder.glob("*.safetensors"))
        save_weights(model, folder / STATE_DICT if is_taken else folder, as_published=not is_taken)
    if _has_adapters(model) and (folder / ADAPTER_SAFE_WEIGHTS_NAME).exists():
        _add_random_weights(model, folder / ADAPTER_SAFE_WEIGHTS_NAME)
    return caveat


def is_saved_as_weights(trainer: Any) -> bool:
    """Returns whether `save_custom_model` comes down to `save_weights`, and runs no code of the script's."""
    own_way = getattr(type(trainer.model), "save_pretrained", None)
    is_usual = own_way is PreTrainedModel.save_pretrained or not hasattr(trainer.model, "save_pretrained")
    return is_usual and not (has_own_saving(trainer) or _has_adapters(trainer.model))


def load_custom_model(trainer: Any, folder: Path) -> str | None:
    """Gives a fresh build the weights that a user gets from the folder. Returns a caveat about the way."""
    model, caveat = trainer.model, None
    if has_own_format(trainer):
        load_saved_model(trainer, str(folder))
        return None
    # Quantized weights cannot be copied from one model to another.
    if _has_from_pretrained(model) and not (_has_adapters(model) or getattr(model, "is_quantized", False)):
        try:
            _copy_weights(type(model).from_pretrained(str(folder)), model)
        except Exception as error:
            caveat = f"{type(model).__name__}.from_pretrained does not load its model ({_brief(error)})"
        else:
            return None
    if (folder / STATE_DICT).exists():
        folder /= STATE_DICT
        caveat = f"the files that the script saved could not be checked, only the weights in {STATE_DICT}/"
    advice = "Load the weights into the model that the script builds"
    if files := _with_published_names(model, folder):
        load_published(model, files)
        advice += ". They have their published names, as Trainer saves them"
    else:
        load_weights(trainer, folder)
    return caveat and f"{caveat}. {advice}"


def checksum(model: Any) -> float:
    """Sums a few values of each parameter. They are rounded, since a loader may choose 16 bits."""
    return _checksum(model.parameters())


def checksum_in_use(model: Any) -> float:
    """Leaves out the heads that PEFT has replaced. They are drawn at random, and neither used nor saved."""
    return _checksum(each for name, each in model.named_parameters() if _REPLACED not in name.split("."))


def _checksum(parameters: Iterable[Any]) -> float:
    held = (each for each in parameters if not each.is_meta)  # A teacher may be offloaded.
    flat = (each.detach().flatten() for each in held if each.is_floating_point())
    spread = to_host([each[:: len(each) // VALUES_SUMMED + 1].contiguous() for each in flat])
    return sum(float(each.bfloat16().double().nan_to_num(0, 0, 0).sum()) for each in spread)


def _add_random_weights(model: Any, file: Path) -> None:
    """Adds the frozen weights that the base checkpoint lacks, since each loading would draw them anew."""
    if not any(map(is_from_checkpoint, model.parameters())) or _learns_a_prompt(model):
        return
    prefix = _PEFT_PREFIX if isinstance(model, PreTrainedModel) else ""
    pefts_own = {*model.peft_config, _REPLACED}
    random = {
        prefix + name: each.detach().cpu().contiguous()
        for name, each in model.named_parameters()
        if type(each) is torch.nn.Parameter and not (each.requires_grad or is_from_checkpoint(each))
        if pefts_own.isdisjoint(name.split("."))
    }
    if random:
        saved = {name: each.clone() for name, each in load_file(file).items()}
        save_file(random | saved, file, metadata={"format": "pt"})


def _try_saving(trainer: Any, save: Callable[[str], Any], folder: Path) -> str | None:
    def layout() -> list[tuple[int, torch.dtype, torch.device]]:
        return [(id(each), each.dtype, each.device) for each in trainer.model.parameters()]

    before, random_state, caveat = layout(), Snapshot(trainer.args.device), None
    folder.mkdir(parents=True, exist_ok=True)
    try:
        save(str(folder))
    except Exception as error:
        SHARE.raise_if_outgrown(error)
        if isinstance(error, OSError | SafetensorError) or has_own_format(trainer):
            raise
        shutil.rmtree(folder)
        caveat = f"the script's own way of saving failed, so only the weights are saved ({_brief(error)})"
    random_state.restore()
    if layout() != before:
        raise InputError(
            f"{type(trainer).__name__} changes the model as it saves it, and a trial trains on after each "
            "save. Merge, move or convert a copy of the model"
        )
    return caveat


def _holds_weights(folder: Path, model: Any) -> bool:
    """Returns whether the folder has the whole model in a form that `load_custom_model` reads."""
    if _has_adapters(model):
        return (folder / ADAPTER_SAFE_WEIGHTS_NAME).exists()
    if not (folder / SAFE_WEIGHTS_NAME).exists():
        return isinstance(model, PreTrainedModel) and (folder / SAFE_WEIGHTS_INDEX_NAME).exists()
    with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as file:
        return isinstance(model, PreTrainedModel) or set(file.keys()) == set(model.state_dict())


def _with_published_names(model: Any, folder: Path) -> list[Path]:
    """Returns the files of the weights if saving has renamed any, since Trainer would skip those."""
    if not isinstance(model, PreTrainedModel) or _has_adapters(model):
        return []
    files, own = sorted(folder.glob("model*.safetensors")), set(model.state_dict())
    for path in files:
        with safe_open(path, "pt") as file:
            if not own.issuperset(file.keys()):
                return files
    return []


def _copy_weights(source: Any, target: Any) -> None:
    """Raises if the two are built differently, before it copies anything."""
    ours, theirs = target.state_dict(), source.state_dict()
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            raise ValueError(f"it makes a model that differs in {name}")
    built = dict(target.named_buffers())
    for name, buffer in source.named_buffers():
        is_unsaved = name not in ours and name in built and built[name].shape == buffer.shape
        if is_unsaved and not torch.allclose(built[name].cpu().float(), buffer.cpu().float(), 1e-2, 1e-6):
            raise ValueError(f"it makes a model that differs in {name}")
    parts = dict(target.named_modules())
    for name, module in source.named_modules():
        if name in parts and (difference := _difference(module, parts[name])):
            raise ValueError(f"it makes a model that differs in {name}.{difference}".replace(" .", " "))
    target.load_state_dict(theirs)


def _difference(one: Any, other: Any) -> str | None:
    """Names what shapes the outputs and is in no state dict, such as a constructor's own argument."""
    if isinstance(one, torch.nn.Dropout):
        return None
    if type(one).__name__ != type(other).__name__:
        return "__class__"
    numbers = {name: each for name, each in vars(one).items() if type(each) in (int, float)}
    names = (name for name in numbers if name[0] != "_" and "drop" not in name)
    return next((name for name in names if vars(other).get(name, numbers[name]) != numbers[name]), None)


def _has_from_pretrained(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(type(model), "from_pretrained")


def _has_adapters(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "save_pretrained")


def _learns_a_prompt(model: Any) -> bool:
    return _has_adapters(model) and any(each.is_prompt_learning for each in model.peft_config.values())


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
