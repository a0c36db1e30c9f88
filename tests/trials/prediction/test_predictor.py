import json
from functools import cache

import pytest
import torch
import transformers

from tests.trials.inference.support import assert_same, make_model, make_texts, save_for
from tests.trials.tasks.support import (
    MODEL_OF,
    make_rows,
    make_spec,
    make_trainer,
    save_model,
    score_all,
    scores,
)
from trials.errors import InputError
from trials.prediction.model_info import InferenceOptions, inference_options
from trials.prediction.predictor import Predictor
from trials.training.callbacks.best_model import save_best

TEXTS = ["", *make_texts(11)]
# Each task's answer is a role, and its prediction is a result.
ANSWERS = {
    "text-classification": ("label", "label"),
    "text-regression": ("label", "score"),
    "token-classification": ("tags", "tags"),
    "seq2seq": ("target", "generated_text"),
}


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return cache(lambda task: save_for(task, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    ("architecture", "config", "task"),
    [
        ("BertForSequenceClassification", {"id2label": {0: "a", 1: "b"}}, "text-classification"),
        ("BertForSequenceClassification", {"num_labels": 1}, "text-regression"),
        ("BertForTokenClassification", {}, "token-classification"),
        ("GPT2LMHeadModel", {}, "causal-lm"),
        ("BartForCausalLM", {"is_encoder_decoder": True}, "causal-lm"),
        ("T5WithLMHeadModel", {"is_encoder_decoder": True}, "seq2seq"),
        ("EncoderDecoderModel", {"is_encoder_decoder": True}, "seq2seq"),
        ("MarianMTModel", {}, "seq2seq"),
        ("T5ForConditionalGeneration", {}, "seq2seq"),
        ("BertForMaskedLM", {}, "dual-encoder"),
        ("T5EncoderModel", {"is_encoder_decoder": True}, "dual-encoder"),
    ],
)
def test_the_task_of_a_foreign_checkpoint_is_inferred(tmp_path, architecture, config, task):
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    assert inference_options(tmp_path, InferenceOptions()).task == task


@pytest.mark.parametrize("task", [*ANSWERS, "dual-encoder"])
def test_a_winners_folder_reproduces_its_validation_score(tmp_path, task):
    base = save_model(MODEL_OF[task], tmp_path / "base")
    spec = make_spec(tmp_path / "trial", task, base, *(["data.prefix=say "] if task == "seq2seq" else []))
    trainer = make_trainer(spec)
    wanted = scores(trainer, task)
    save_best(trainer, spec, 0.0)
    rows = make_rows(task, 21, 1)  # some are longer than data.max_length
    pairs = list(zip(rows, Predictor(spec.model_dir).predict(rows), strict=True))

    if task == "dual-encoder":
        encoded = trainer.predict(trainer.eval_dataset).predictions
        assert_same([result["embedding"] for _, result in pairs], encoded[0].tolist())
        assert_same([result["similarity"] for _, result in pairs], (encoded[0] * encoded[1]).sum(1).tolist())
        return
    role, name = ANSWERS[task]
    answers, predictions = [row[role] for row, _ in pairs], [result[name] for _, result in pairs]
    if task == "text-classification":
        found = {"accuracy": sum(map(str.__eq__, answers, predictions)) / 21}
    else:
        found = score_all(task, answers, predictions)
    assert found == pytest.approx({name: wanted[name] for name in found}, abs=1e-4)


def test_a_continuation_is_that_of_the_pipeline_and_a_long_prompt_loses_its_start(folder_for):
    folder = folder_for("causal-lm")
    pipe = transformers.pipeline("text-generation", str(folder))
    predictor = Predictor(folder, InferenceOptions(max_length=4, max_new_tokens=5))
    found = [result["generated_text"] for result in predictor.predict({"text": text} for text in TEXTS[1:])]
    ends = [" ".join(text.split()[-4:]) for text in TEXTS[1:]]
    wanted = pipe(ends, do_sample=False, max_new_tokens=5, return_full_text=False)
    assert found == [each[0]["generated_text"] for each in wanted]


def test_a_model_that_samples_gives_each_row_the_same_text_every_time(tmp_path):
    folder = save_for("causal-lm", tmp_path)
    transformers.GenerationConfig(do_sample=True, temperature=5.0, max_new_tokens=5).save_pretrained(folder)
    rows = [{"text": text} for text in TEXTS[:5]]
    assert list(Predictor(folder).predict(rows)) == list(Predictor(folder).predict(rows[::-1]))[::-1]


def test_a_row_too_large_gets_an_error_in_its_place(folder_for):
    predictor = Predictor(folder_for("dual-encoder"), memory_limit="150kB")
    rows = [{"text": "w1", "text_pair": pair} for pair in ("w2", "w3 " * 500, "w4")]
    first, second, third = predictor.predict(rows)
    assert "even alone, at length 502" in second.pop("error")
    assert (second, len(first), len(third)) == ({}, 3, 3)


def test_a_rows_beams_run_in_parts_and_the_oom_errors_are_counted(folder_for):
    options, rows = InferenceOptions(max_new_tokens=3, num_beams=8), [{"text": "w1 w2 " * 100}]
    ample, limited = (Predictor(folder_for("causal-lm"), options, limit) for limit in (None, "700kB"))
    assert list(limited.predict(rows)) == list(ample.predict(rows))
    assert limited.oom_count > ample.oom_count == 0


def test_outputs_that_are_not_numbers_are_errors(tmp_path):
    folder = save_for("text-regression", tmp_path)
    model = make_model("bert", "SequenceClassification", num_labels=1)
    torch.nn.init.constant_(model.classifier.bias, torch.nan)
    model.save_pretrained(folder)
    assert "not a finite number" in next(Predictor(folder).predict([{"text": "w1"}]))["error"]


@pytest.mark.parametrize(
    ("task", "options", "limit", "message"),
    [
        ("dual-encoder", InferenceOptions("text-classification"), None, "no weights for classifier.bias"),
        ("text-classification", InferenceOptions("text-regression"), None, "has 3 outputs"),
        ("text-classification", InferenceOptions("seq2seq"), None, "cannot be loaded as a seq2seq model"),
        (
            "text-classification",
            InferenceOptions("text-clasification"),
            None,
            "Did you mean text-classification",
        ),
        ("text-classification", InferenceOptions(num_beams=2), None, "--num-beams: .* generates no text"),
        ("text-classification", InferenceOptions(max_length=513), None, "at most 512 tokens"),
        ("text-classification", InferenceOptions(), "1kB", "weights alone take"),
        ("token-classification", InferenceOptions(prefix="say "), None, "--prefix: .* reads words"),
        ("causal-lm", InferenceOptions(max_new_tokens=1024), None, "only 1024 positions"),
    ],
)
def test_a_use_that_the_model_cannot_serve_is_refused(folder_for, task, options, limit, message):
    with pytest.raises(InputError, match=message):
        Predictor(folder_for(task), options, limit)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "not a model's folder"),
        ("config.json", "{", "config.json: it cannot be read"),
        ("config.json", json.dumps({"architectures": ["BertForQuestionAnswering"]}), "Set --task"),
        ("model.safetensors", "torn", "cannot be loaded"),
        ("tokenizer*", None, "no tokenizer"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, name, content, message):
    for path in save_for("text-classification", tmp_path).glob(name):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        Predictor(tmp_path)


def test_a_row_without_its_role_is_named(folder_for):
    with pytest.raises(InputError, match=r"row 2 has no 'text', only \['body'\]"):
        list(Predictor(folder_for("dual-encoder")).predict([{"text": "w1"}, {"body": "w2"}]))
