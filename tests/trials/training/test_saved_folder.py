"""A custom Trainer's winner has the files that its Trainer's own `save_model` writes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.trials.training.support import arguments, parts
from tests.trials.training.test_winner import bert, on_tokens, reloaded, with_adapters
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, inference_options
from trials.records import Caveat

IMAGES = [{"pixel_values": torch.full((3, 4, 4), at / 4), "labels": at % 2} for at in range(8)]


def vit(settings=None):
    """Saving renames its weights."""
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=4, patch_size=2, **sizes)
    )
    return on_tokens(model, train_dataset=IMAGES, eval_dataset=IMAGES)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "score.json")
    return {path.name: path.suffix == ".safetensors" and sorted(load_file(path)) for path in files}


@pytest.mark.parametrize("kind", ["collator's tokenizer", "renamed weights", "peft"])
def test_the_folder_is_that_of_a_stock_trainer(trial, tmp_path, base_model, kind):
    def build(settings):
        if kind != "collator's tokenizer":
            return vit() if kind == "renamed weights" else with_adapters()
        tokenizer = transformers.AutoTokenizer.from_pretrained(base_model("bert"))
        return on_tokens(bert(), data_collator=transformers.DataCollatorWithPadding(tokenizer))

    spec = trial(build).spec
    transformers.Trainer(**build({})).save_model(tmp_path / "stock")
    assert contents(spec.model_dir) == contents(tmp_path / "stock")
    assert reloaded(spec) == []


def test_renamed_weights_are_checked_where_from_pretrained_builds_another_model(trial):
    def build(settings):
        given = vit()
        given["model"].classifier = torch.nn.Sequential(torch.nn.Linear(4, 2))
        return given

    spec = trial(build).spec
    assert load_file(spec.model_dir / "model.safetensors").keys() != build({})["model"].state_dict().keys()
    [caveat] = reloaded(spec)
    assert isinstance(caveat, Caveat) and "They have their published names" in caveat.text


def test_a_plain_modules_folder_holds_no_token_and_predict_says_how_to_use_it(trial):
    folder = trial(lambda _: parts(args=arguments(hub_token="hf_secret"))).spec.model_dir
    saved = torch.load(folder / "training_args.bin", weights_only=False)
    assert (saved.learning_rate, saved.hub_token) == (0.05, None)
    assert b"hf_secret" not in (folder / "training_args.bin").read_bytes()
    with pytest.raises(InputError, match=r"a custom Trainer saved this model.* own library"):
        inference_options(folder, InferenceOptions())
