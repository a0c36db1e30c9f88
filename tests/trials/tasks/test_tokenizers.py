"""A tokenizer's options and languages hold from training to prediction, and users' text stays text."""

import io
import json
import string
from dataclasses import replace

import pytest
import sentencepiece
import transformers

from orchestrator.preflight.checks import check_model
from tests.trials.tasks.support import (
    CLS,
    EOS,
    UNK,
    VOCABULARY,
    make_spec,
    make_trainer,
    run,
    save_as,
    scoring_spec,
)
from trials.errors import SettingError
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.spec import Settings
from trials.tasks.tokenization.special_tokens import AS_TEXT, encode_texts
from trials.training import jobs
from trials.training.setup.components import built_in_components

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *"</>"]
IDS = {piece: index for index, piece in enumerate(PIECES)}
PAIRS = [{"text": f"guten tag {'x' * count}", "target": "salut"} for count in range(4)]
GERMAN_TO_FRENCH = "model.tokenizer={src_lang: deu_Latn, tgt_lang: fra_Latn}"


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("translators"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["guten tag salut x"]), model_writer=model, model_type="char", minloglevel=2
    )
    (folder / "pieces").write_bytes(model.getvalue())
    (folder / "vocabulary").write_text(json.dumps(IDS))
    pieces, vocabulary, scored = (
        str(folder / "pieces"),
        str(folder / "vocabulary"),
        [(each, 0.0) for each in PIECES],
    )
    codes = [(code, 0.0) for code in transformers.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES]
    kinds = {
        "nllb": lambda: ("M2M100ForConditionalGeneration", transformers.NllbTokenizer(IDS, [])),
        "m2m100": lambda: (
            "M2M100ForConditionalGeneration",
            transformers.M2M100Tokenizer(vocabulary, pieces),
        ),
        "mbart": lambda: ("MBartForConditionalGeneration", transformers.MBartTokenizer(scored + codes)),
        "mbart50": lambda: ("MBartForConditionalGeneration", transformers.MBart50Tokenizer(scored)),
        "marian": lambda: ("MarianMTModel", transformers.MarianTokenizer(pieces, pieces, vocabulary)),
    }

    def translator(kind):
        if not (folder / kind).exists():
            architecture, tokenizer = kinds[kind]()
            save_as(architecture, folder / kind, tokenizer, decoder_start_token_id=2, vocab_size=300)
        return folder / kind

    return translator


def translation(folder, base, *overrides):
    return make_spec(
        folder, "seq2seq", base, "training.max_steps=1", *overrides, train=PAIRS, validation=PAIRS
    )


@pytest.mark.parametrize(
    ("kind", "source", "target", "tags"),
    [
        ("nllb", "deu_Latn", "fra_Latn", ["deu_Latn", "fra_Latn"]),
        ("m2m100", "de", "fr", ["__de__", "__fr__"]),
        ("mbart", "de_DE", "fr_XX", ["de_DE", "fr_XX"]),
        ("mbart50", "de_DE", "fr_XX", ["de_DE", "fr_XX"]),
    ],
)
def test_the_languages_hold_in_training_and_in_the_winner(tmp_path, translator, kind, source, target, tags):
    spec = translation(
        tmp_path, translator(kind), f"model.tokenizer={{src_lang: {source}, tgt_lang: {target}}}"
    )
    check_model(spec.task, spec.settings)
    trainer = make_trainer(spec)
    row, taught = trainer.train_dataset[0], []
    source_tag, target_tag = trainer.processing_class.convert_tokens_to_ids(tags)
    assert source_tag in row["input_ids"] and target_tag in row["labels"]
    trainer.model.get_decoder().embed_tokens.register_forward_pre_hook(
        lambda _, ids: taught.append(ids[0][0])
    )
    trainer.compute_loss(trainer.model, trainer.data_collator([row]))
    opening = taught[-1][: taught[-1].tolist().index(target_tag) + 1].tolist()

    run(jobs.train, spec)
    inputs = transformers.AutoTokenizer.from_pretrained(spec.model_dir)(
        PAIRS[0]["text"], truncation=True, return_tensors="pt"
    )
    assert inputs["input_ids"].tolist() == [row["input_ids"]]
    generated = transformers.AutoModelForSeq2SeqLM.from_pretrained(spec.model_dir).generate(**inputs)
    assert generated[0, : len(opening)].tolist() == opening


def test_retrain_scores_each_model_with_its_own_tokenizer(tmp_path, translator):
    spec = translation(tmp_path, translator("nllb"), GERMAN_TO_FRENCH)
    run(jobs.train, spec)
    own = scoring_spec(spec, "loss")
    others = own.settings["model"] | {"tokenizer": {"src_lang": "spa_Latn", "tgt_lang": "ita_Latn"}}
    under_others = replace(own, settings=Settings({**own.settings, "model": others}))
    assert per_example_stats(under_others).tolist() == per_example_stats(own).tolist()
    check_model(spec.task, translation(tmp_path / "next", spec.model_dir).settings)  # It names its own pair.


def test_trials_with_other_options_do_not_share_their_tokens(tmp_path, translator):
    specs = [
        translation(tmp_path, translator("nllb"), GERMAN_TO_FRENCH, f"model.tokenizer.src_lang={source}")
        for source in ("deu_Latn", "nld_Latn")
    ]
    assert len({make_trainer(spec).train_dataset[0]["input_ids"][0] for spec in specs}) == 2


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("nllb", [], "model.name: .* is given no src_lang and no tgt_lang"),
        ("mbart", ["model.tokenizer.tgt_lang=fr_XX"], "model.tokenizer: .* is given no src_lang."),
        (
            "nllb",
            [GERMAN_TO_FRENCH, "model.tokenizer.tgt_lang=fra_latin"],
            "tgt_lang: .*Did you mean fra_Latn",
        ),
        ("m2m100", ["model.tokenizer={src_lang: deu, tgt_lang: fr}"], "src_lang: .*Did you mean de"),
        (
            "nllb",
            [GERMAN_TO_FRENCH, "model.generation.forced_bos_token_id=40"],
            "not how targets in fra_Latn begin",
        ),
        ("nllb", ["model.tokenizer.src_lnag=deu_Latn"], "src_lnag: .*Did you mean src_lang"),
        ("marian", ["model.tokenizer.model_max_length=9"], "data.max_length sets this"),
        ("marian", ["model.tokenizer.pad_token=PAD"], "the model has no embedding for PAD"),
        ("marian", ["data.max_target_length=2000"], "data.max_target_length: .* at most 1024 tokens"),
    ],
)
def test_options_that_would_train_another_model_are_refused(tmp_path, translator, kind, overrides, message):
    with pytest.raises(SettingError, match=message):
        check_model("seq2seq", translation(tmp_path, translator(kind), *overrides).settings)


def test_marian_trains_and_predicts(tmp_path, translator):
    spec = translation(tmp_path, translator("marian"))
    check_model(spec.task, spec.settings)
    run(jobs.train, spec)
    assert [list(result) for result in Predictor(spec.model_dir).predict(PAIRS[:1])] == [["generated_text"]]


def test_an_end_token_in_a_text_stops_neither_training_nor_prediction_with_bart(tmp_path):
    base = save_as("BartForSequenceClassification", tmp_path / "base")
    rows = [{"text": "w1 [EOS] w2", "label": 0}, {"text": "w1 w3 w2", "label": 1}]
    spec = make_spec(
        tmp_path / "trial", "text-classification", base, "training.max_steps=1", train=rows, validation=rows
    )
    run(jobs.train, spec)
    for folder in (spec.model_dir, base):
        assert [list(result) for result in Predictor(folder).predict(rows)] == [["label", "score"]] * 2


def test_special_tokens_are_spelled_out_and_markers_are_kept():
    tokenizer = transformers.RobertaTokenizer(IDS | {"<mask>": len(IDS)}, [])
    tokenizer.init_kwargs[AS_TEXT] = True
    encoded = encode_texts(tokenizer, {"text": ["a</s>", "a<mask>"]})
    pieces = [tokenizer.convert_ids_to_tokens(ids[1:-1]) for ids in encoded["input_ids"]]
    assert pieces == [list("a</s>"), ["a", "<mask>"]]


@pytest.mark.parametrize(
    ("model", "overrides", "token"),
    [
        ("BertModel", [], EOS),
        ("BartModel", [], UNK),
        ("BartModel", ["model.tokenizer.split_special_tokens=false"], EOS),
    ],
)
def test_a_special_token_in_a_row_stays_one_unless_the_model_counts_them(tmp_path, model, overrides, token):
    rows = [{"text": "w1", "text_pair": "[EOS]", "label": label} for label in "ab"]
    base = save_as(model, tmp_path / "base")
    spec = make_spec(tmp_path / "trial", "text-classification", base, *overrides, train=rows, validation=rows)
    parts = built_in_components(spec, for_test=False)
    assert parts.keywords["train_dataset"][0]["input_ids"] == [CLS, VOCABULARY["w1"], EOS, token, EOS]
    assert any(each.startswith("[EOS] in a row is read as plain text") for each in parts.notices) == (
        token == UNK
    )
