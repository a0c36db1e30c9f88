"""The example configs pass `validate`'s checks on stand-in rows, and the manual's links lead somewhere."""

import csv
import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from orchestrator.config.loader import load_config
from orchestrator.preflight.inputs import Inputs
from trials.tasks import find_task

REPOSITORY = Path(__file__).parents[1]
CONFIGS = REPOSITORY / "configs"
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
OFFLINE_MODEL = "google/bert_uncased_L-2_H-128_A-2"
COLUMNS = {
    "banking77": ("text", "category"),
    "go_emotions": ("text", "labels"),
    "instructions": ("instruction", "output", "chosen", "rejected"),
    "mts_dialog": ("text", "label"),
    "tatoeba_de_en": ("de", "en"),
    "wikitext2": ("text",),
    "wnut17": ("tokens", "ner_tags"),
}


def write_rows(path, columns):
    path.parent.mkdir(exist_ok=True)
    cells = [(f"{path.stem}-{number}", "ab"[number % 2]) for number in range(600)]
    if "rejected" in columns:
        cells = [(*each, "a", "b") for each in cells]
    if "tokens" in columns:
        cells = [([word, "too"], [tag, "a"]) for word, tag in cells]
    rows = [dict(zip(columns, each, strict=False)) for each in cells]
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([columns, *cells])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def stand_in_model(task, folder):
    if task != "seq2seq":
        return OFFLINE_MODEL
    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(OFFLINE_MODEL).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "path", [*sorted(CONFIGS.glob("*.yaml")), CONFIGS / "own_trainer/sweep.yaml"], ids=lambda path: path.stem
)
def test_an_example_config_is_valid(path, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    for folder, name in re.findall(r"\$\{DATA_DIR}/(\w+)/([\w.]+)", path.read_text()):
        write_rows(tmp_path / folder / name, COLUMNS[folder])
    loaded = load_config(path)
    assert loaded.warnings == []
    is_built_in = ":" not in loaded.config.task
    stand_in = [f"model.name={stand_in_model(loaded.config.task, tmp_path / 'model')}"] * is_built_in
    is_decoder = is_built_in and find_task(loaded.config.task).auto_class == "AutoModelForCausalLM"
    stand_in += ["model.config.is_decoder=true"] * is_decoder
    has_template = "model.chat_template" in loaded.catalog.options
    stand_in += ["model.chat_template=plain", "model.tokenizer.eos_token='[SEP]'"] * has_template
    inputs = Inputs(load_config(path, stand_in), tmp_path / "checked")
    recorded = [name for name in inputs.check() if name != "git commit"]  # An export has none.
    expected = ["data", "base model"] if is_built_in else ["code", "data files"]
    assert recorded == expected + ["chat template"] * has_template


@pytest.mark.parametrize("name", ["script/sweep.yaml", "own_trainer/script.yaml"])
def test_an_example_of_a_script_is_valid(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    for split in ("train", "validation", "test"):
        write_rows(tmp_path / "tatoeba_de_en" / f"{split}.jsonl", COLUMNS["tatoeba_de_en"])
    loaded = load_config(CONFIGS / name)
    assert loaded.warnings == []
    assert "code" in Inputs(loaded, tmp_path / "checked").check()


def readmes_config(task):
    blocks = re.findall(r"```yaml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    return next(each for each in blocks if f"task: {task}\n" in each)


def test_the_readmes_script_config_is_the_examples():
    shown = YAML().load(readmes_config("train.py"))
    assert {"task", "parameters", "metric"} == shown.keys()
    assert all(YAML().load(CONFIGS / "script" / "sweep.yaml")[key] == shown[key] for key in shown)


def test_the_readmes_config_is_valid(tmp_path):
    (tmp_path / "x.yaml").write_text(readmes_config("text-classification"))
    for name in ("train.csv", "test.csv"):
        write_rows(tmp_path / name, ("text", "label"))
    assert "data" in Inputs(load_config(tmp_path / "x.yaml"), tmp_path / "checked").check()


def test_the_readmes_chat_config_is_valid(tmp_path):
    (tmp_path / "x.yaml").write_text(readmes_config("chat"))
    write_rows(tmp_path / "chats.jsonl", ("prompt", "completion"))
    assert load_config(tmp_path / "x.yaml").settings({"model.lora.rank": 16})["model.lora.rank"] == 16
    stand_in = [f"model.name={OFFLINE_MODEL}", "model.config.is_decoder=true", "data.max_length=64"]
    stand_in += ["model.chat_template=plain", "model.tokenizer.eos_token='[SEP]'"]
    assert "data" in Inputs(load_config(tmp_path / "x.yaml", stand_in), tmp_path / "checked").check()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
