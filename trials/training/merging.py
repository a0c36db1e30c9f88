"""Turns the adapter that a kept trial has saved into a plain model."""

import shutil

from trials.masking.files import mask_files
from trials.prediction.model_info import SCORE_FILE
from trials.records import Ended, Rejected
from trials.spec import ADAPTER, TrialSpec
from trials.storage import temporary_path
from trials.tasks.models.hub_kernels import asks_for_kernels, default_use_kernels
from trials.tasks.models.lora import merge
from trials.training.callbacks.best_model import receive_model, storing
from trials.training.callbacks.reporter import Send
from trials.training.outcomes import outcome_of_error, print_traceback
from trials.training.saving.adapter import DamagedAdapter, load_adapter
from trials.training.saving.weights import save_weights
from trials.training.setup.components import built_in_components


def merge_job(spec: TrialSpec, send: Send) -> Ended:
    """Completes if the folder is left without an adapter. The winner's check finds a missing model."""
    try:
        if receive_model(spec):
            with default_use_kernels(asks_for_kernels(spec.settings)):
                merge_saved(spec)
    except DamagedAdapter as error:
        send(Rejected(reason := f"its saved adapter cannot be loaded: {error}"))
        return Ended("failed", reason)
    except Exception as error:
        print_traceback()
        return outcome_of_error(error, spec)
    return Ended("completed")


def merge_saved(spec: TrialSpec) -> None:
    """Replaces the folder in one step, so a kill leaves the adapter or the model, and it can run again."""
    adapter, temporary = spec.model_dir / ADAPTER, temporary_path(spec.model_dir)
    if not adapter.exists():
        return
    # The base and the tokenizer are made as for a resumed trial, so they are those that got the score.
    made = built_in_components(spec, for_test=False, resumed_from=adapter).keywords
    load_adapter(made["model"], adapter)
    model = merge(made["model"])
    shutil.rmtree(temporary, ignore_errors=True)
    with storing(temporary, "the merged model"):
        save_weights(model, temporary, as_published=True)
        made["processing_class"].save_pretrained(temporary)
        shutil.copy(spec.model_dir / SCORE_FILE, temporary)
        mask_files(temporary)
        spec.storage.publish(temporary, spec.model_dir)
