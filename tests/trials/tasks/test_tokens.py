"""What the tasks with a loss by token feed the model, and what they score."""

import math

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.trials.tasks.support import (
    CLS,
    EOS,
    VOCABULARY,
    make_rows,
    make_spec,
    make_tokenizer,
    make_trainer,
    run,
    save_model,
    score_all,
    scores,
)
from trials.spec import Settings
from trials.tasks import find_task
from trials.training import jobs

SKIP = -100
W1, W2, W3, W4 = (VOCABULARY[f"w{number}"] for number in range(1, 5))


def task_with(name, tokenizer, max_length, labels=()):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return find_task(name)(Settings({"data": {"max_length": max_length}}), tokenizer, list(labels))


def test_a_pair_is_one_input_in_two_segments():
    task = task_with("text-classification", make_tokenizer("bert"), 6)
    encoded = task.encode({"text": ["w1 w2 w3 w4"], "text_pair": ["w4"], "label": [0]})
    assert encoded["input_ids"] == [[CLS, W1, W2, EOS, W4, EOS]]
    assert encoded["token_type_ids"] == [[0, 0, 0, 0, 1, 1]]


def test_only_a_words_first_token_has_its_tag():
    task = task_with("token-classification", make_tokenizer("bert"), 6)
    encoded = task.encode({"tokens": [["w1s", "", " ", "w2", "w3", "w4"]], "tags": [[1, 2, 3, 4, 5, 6]]})
    assert encoded["labels"] == [[SKIP, 1, SKIP, 4, 5, SKIP]]


def test_words_keep_the_spaces_that_a_byte_level_tokenizer_reads():
    core = Tokenizer(models.WordLevel({"a": 0, "Ġa": 1, "b": 2, "Ġb": 3, "e": 4}))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="e")
    encoded = task_with("token-classification", tokenizer, 6).encode(
        {"tokens": [["a", "b"]], "tags": [[7, 8]]}
    )
    assert (encoded["input_ids"], encoded["labels"]) == ([[0, 3]], [[7, 8]])


def test_an_entity_that_is_truncated_is_missed(spec_for):
    """Of three entities, the model reads one whole, one in part and one not at all, and errs nowhere."""
    rows = [{"tokens": ["w1", "w3", "w1", "w2", "w1"], "tags": ["B-x", "O", "B-x", "I-x", "B-x"]}]
    trainer = make_trainer(spec_for("token-classification", "data.max_length=5", train=rows, validation=rows))
    trainer.preprocess_logits_for_metrics = lambda logits, _: torch.tensor([[2, 0, 2, 0, 2]])
    metrics = scores(trainer, "token-classification")
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((1 / 2, 1 / 3))


@pytest.mark.parametrize(
    ("kind", "row", "ids", "labels"),
    [
        ("gpt2", ["w1 w2"], [W1, W2, EOS], [SKIP, W2, EOS]),
        ("llama", ["w1 w2"], [CLS, W1, W2, EOS], [SKIP, W1, W2, EOS]),
        ("gpt2", ["w1 w2 w3 w4 w1"], [W1, W2, W3, W4], [SKIP, W2, W3, W4]),
        ("gpt2", [""], [EOS], [SKIP]),
        ("gpt2", ["w1 w2", "w3"], [W1, W2, W3, EOS], [SKIP, SKIP, W3, EOS]),
        ("gpt2", ["w1 w2 w3 w4 w1", ""], [W3, W4, W1, EOS], [SKIP, SKIP, SKIP, EOS]),
        ("gpt2", ["w1 w2 w3 w4", "w1 w2 w3"], [W3, W4, W1, W2], [SKIP, SKIP, W1, W2]),
        ("llama", ["w1", "w2 w3 w4"], [CLS, W1, W2, W3], [SKIP, SKIP, W2, W3]),
        ("gpt2", ["", "w1"], [EOS, W1, EOS], [SKIP, W1, EOS]),
    ],
)
def test_what_a_language_model_reads_and_predicts(kind, row, ids, labels):
    rows = {role: [text] for role, text in zip(("text", "target"), row, strict=False)}
    encoded = task_with("causal-lm", make_tokenizer(kind), 4).encode(rows)
    assert (encoded["input_ids"], encoded["labels"]) == ([ids], [labels])


def test_the_real_eos_is_kept_where_it_is_also_the_pad(spec_for):
    trainer = make_trainer(
        spec_for("causal-lm", validation=[{"text": "w1", "target": "w2 w3"}, {"text": "w1", "target": ""}])
    )
    (batch,) = trainer.get_eval_dataloader()
    assert batch["input_ids"].tolist() == [[W1, W2, W3, EOS], [W1, EOS, EOS, EOS]]
    assert batch["labels"].tolist() == [[SKIP, W2, W3, EOS], [SKIP, EOS, SKIP, SKIP]]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_loss_and_perplexity_are_by_token(spec_for, kind):
    rows = [{"text": row["text"]} for row in make_rows("causal-lm", 12, 0)]
    trainer = make_trainer(spec_for("causal-lm", kind=kind, train=rows, validation=rows), max_rows=3)
    surprises, hits = [], []
    for ids in trainer.eval_dataset["input_ids"]:
        log_probabilities = trainer.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        surprises += [-log_probabilities[at, token].item() for at, token in enumerate(ids[1:])]
        hits += [log_probabilities[at].argmax().item() == token for at, token in enumerate(ids[1:])]
    mean = sum(surprises) / len(surprises)
    expected = {"loss": mean, "perplexity": math.exp(mean), "token_accuracy": sum(hits) / len(hits)}
    assert scores(trainer, "causal-lm") == pytest.approx(expected)


@pytest.mark.parametrize(("task", "kind"), [("causal-lm", "gpt2"), ("seq2seq", "t5")])
def test_evaluation_keeps_no_logits(tmp_path, task, kind):
    model = save_model(kind, tmp_path / "model", vocab_size=5000)
    peaks = []
    for copies in (1, 6):
        rows = make_rows(task, 32, 0) * copies
        trainer = make_trainer(
            make_spec(tmp_path / str(copies), task, model, "memory.limit=1GB", validation=rows)
        )
        kept = trainer.predict(trainer.eval_dataset).predictions
        arrays = kept if isinstance(kept, tuple) else [kept]  # A language model keeps a byte a token.
        assert sum(each.nbytes for each in arrays) <= len(rows) * 7 * 8
        peaks.append(trainer.peak_memory_mb)
    assert peaks[1] < 1.05 * peaks[0]


def test_generated_text_is_scored_against_the_reference_as_written(spec_for):
    targets = ["w1 w2 w3 w4 w5 w6 w7 w8", "w1 Größe w2"]  # One is truncated, and one has an unknown word.
    rows = [{"text": "w1", "target": target} for target in targets]
    trainer = make_trainer(spec_for("seq2seq", validation=rows))
    trainer.model.generate = lambda **_: torch.tensor([[0, W1, W2, W3, W4, EOS], [0, W1, W2, EOS, 0, 0]])
    metrics = scores(trainer, "seq2seq")
    assert metrics["bleu"] == pytest.approx(100 * math.exp(1 - 11 / 6) * (3 / 4) ** 0.25)
    assert metrics["chrf"] == score_all("seq2seq", targets, ["w1 w2 w3 w4", "w1 w2"])["chrf"]


@pytest.mark.parametrize("generation", ["{num_beams: 2, num_return_sequences: 2}", "{do_sample: true}"])
def test_generation_does_not_depend_on_memory(spec_for, generation):
    spec = spec_for("seq2seq", f"model.generation={generation}", "model.generation.suppress_tokens=[0]")
    ample, squeezed = make_trainer(spec), make_trainer(spec, max_rows=5)
    random_state = torch.get_rng_state()
    ample.prediction_step(ample.model, ample.data_collator([ample.eval_dataset[1]]), False)
    assert torch.equal(random_state, torch.get_rng_state())
    expected = scores(ample, "seq2seq")
    assert expected["chrf"] > 0
    assert scores(squeezed, "seq2seq") == pytest.approx(expected)
    assert squeezed.oom_count > 0


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ("{num_beams: 2, length_penalty: 2}", (2, 2, 6, None)),
        ("{num_beams: 1, length_penalty: 2, temperature: 0.5, max_length: 4}", (1, None, None, 4)),
    ],
)
def test_the_saved_model_keeps_its_prefix_and_generation(spec_for, generation, expected):
    options = [f"model.generation={generation}", "data.prefix='say '", "training.label_smoothing_factor=0.1"]
    spec = spec_for("seq2seq", *options, "model.lora={}", "training.max_steps=1")
    assert make_trainer(spec).train_dataset[0]["input_ids"] == [VOCABULARY["say"], EOS]
    run(jobs.train, spec)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(spec.model_dir)
    saved = model.generation_config
    assert (saved.num_beams, saved.length_penalty, saved.max_new_tokens, saved.max_length) == expected
    assert model.config.prefix == "say "
    assert transformers.AutoTokenizer.from_pretrained(spec.model_dir).model_max_length == 12


def test_impossible_generation_settings_fail_before_training(spec_for):
    sent = []
    ended = jobs.train(spec_for("seq2seq", "model.generation.num_return_sequences=3"), sent.append)
    assert (ended.outcome, sent) == ("failed", [])
    assert ended.reason.startswith("model.generation: ") and "num_return_sequences" in ended.reason


def test_an_override_that_would_discard_pretrained_weights_is_refused(spec_for):
    spec = spec_for("text-classification", "model.config.max_position_embeddings=1024")
    assert "changes the shape of bert.embeddings.position" in jobs.train(spec, lambda record: None).reason
