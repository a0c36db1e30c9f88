import itertools

import pytest
import torch
import transformers

from tests.trials.inference.support import assert_same, injected_ooms, make_model, make_texts, weight_bytes
from tests.trials.tasks.support import make_tokenizer
from trials.inference import RowTooLarge, batcher, run_pipeline

TEXTS = make_texts(40)
GREEDY = {"do_sample": False, "max_new_tokens": 6}


def make_pipe(task="text-classification", kind="bert", head="SequenceClassification", **changes):
    tokenizer = make_tokenizer(kind)
    tokenizer.mask_token, tokenizer.model_max_length = "say", 512
    return transformers.pipeline(task, model=make_model(kind, head, **changes), tokenizer=tokenizer)


def check(pipe, rows, is_batched=True, **options):
    wanted = [pipe(row, **options) for row in rows]
    with injected_ooms(pipe.model, lambda count, _: count <= 5) as seen:
        assert_same(list(run_pipeline(pipe, iter(rows), window=32, **options)), wanted)
    assert (max(seen) > 1) == is_batched


@pytest.mark.parametrize("options", [{}, {"top_k": None}, {"truncation": True, "max_length": 5}])
def test_classification(options):
    check(make_pipe(), TEXTS, **options)


def test_pairs_and_rows_that_are_lists():
    check(make_pipe(), [{"text": one, "text_pair": other} for one, other in itertools.pairwise(TEXTS)])
    check(make_pipe(), [TEXTS[:3], "w1", TEXTS[3:9]])


def test_a_decoder_without_a_pad_token_classifies_row_by_row():
    check(make_pipe(kind="gpt2"), TEXTS[:10], is_batched=False)


def test_tagging_in_overlapping_chunks():
    pipe = make_pipe("token-classification", head="TokenClassification")
    check(pipe, [text.split() for text in TEXTS[:12]], is_split_into_words=True)
    pipe.tokenizer.model_max_length = 8
    check(pipe, TEXTS[:20], aggregation_strategy="simple", stride=2)


def test_zero_shot():
    pipe = make_pipe("zero-shot-classification", label2id={"no": 0, "entailment": 1})
    check(pipe, TEXTS[:10], candidate_labels=["w1", "w2 w3", "w4"], hypothesis_template="{}")


def test_fill_mask():
    check(make_pipe("fill-mask", head="MaskedLM"), [f"{text} say" for text in TEXTS[:20]])


def test_features_hold_no_padding():
    check(make_pipe("feature-extraction", head=""), TEXTS[:20], return_tensors=True)


@pytest.mark.parametrize(
    "options",
    [
        GREEDY | {"return_tensors": True, "eos_token_id": [1, 5, 9, 13]},
        GREEDY | {"num_beams": 2, "num_return_sequences": 2},
        GREEDY | {"repetition_penalty": 2.0, "pad_token_id": 1},
        {"do_sample": False, "max_length": 15},
    ],
)
def test_generated_text_does_not_depend_on_padding(options):
    check(make_pipe("text-generation", "gpt2", None), TEXTS[:16], **options)


def test_a_pipelines_beams_are_split():
    check(make_pipe("text-generation", "gpt2", None), TEXTS[:3], **GREEDY, num_beams=8)


def test_a_custom_pipeline_gets_no_padding():
    class Summing(transformers.FeatureExtractionPipeline):
        def postprocess(self, outputs):
            return float(outputs[0].mean(1)[0, 0])

    check(Summing(model=make_model("bert", ""), tokenizer=make_tokenizer("bert")), TEXTS)


def test_200_rows_of_which_one_is_too_large_even_alone():
    pipe, texts = make_pipe(), make_texts(200, 30)
    texts[77] = "w1 " * 500
    wanted = pipe(texts, batch_size=8)
    limit = weight_bytes(pipe.model) + 100_000
    found = list(run_pipeline(pipe, texts, memory_limit=limit, errors="yield", window=64))
    error = found.pop(77)
    assert (type(error), error.index, error.length) == (RowTooLarge, 77, 502)
    assert_same(found, [[each] for each in wanted[:77] + wanted[78:]])

    before = []
    with pytest.raises(RowTooLarge, match="index 77 does not fit in memory even alone"):
        before.extend(run_pipeline(pipe, texts, memory_limit=limit))
    assert_same(before, found[:77])


def test_each_row_runs_once_however_memory_falls():
    pipe = make_pipe()
    with injected_ooms(pipe.model, lambda rows, _: rows <= (8 if len(seen) < 6 else 2)) as seen:
        assert len(list(run_pipeline(pipe, TEXTS * 3))) == 120
    assert min(seen) < 0
    assert sum(rows for rows in seen if rows > 0) == 120


def test_an_endless_stream_is_read_one_window_ahead():
    numbers = itertools.count()
    results = run_pipeline(make_pipe(), (TEXTS[number % 40] for number in numbers), window=10)
    assert len(list(itertools.islice(results, 25))) == 25
    assert next(numbers) == 30
    assert list(run_pipeline(make_pipe(), [])) == []


@pytest.mark.parametrize(("seconds", "is_batched"), [(lambda rows: rows**2, False), (lambda _: 1, True)])
def test_the_size_follows_throughput_and_not_what_fits(monkeypatch, seconds, is_batched):
    pipe = make_pipe()
    with injected_ooms(pipe.model, lambda *_: True) as seen:
        monkeypatch.setattr(batcher, "perf_counter", lambda: sum(map(seconds, seen)))
        list(run_pipeline(pipe, ["w1 w2"] * 150))
    assert len(seen) < 12 if is_batched else seen.count(1) > 100


def test_without_a_limit_a_cpu_micro_batch_stays_within_the_free_ram(monkeypatch):
    pipe = make_pipe()
    monkeypatch.setattr("trials.batching.memory.device.free_ram", lambda: 600_000)
    monkeypatch.setattr(batcher, "UNCOUNTED_TOKENS", 0)
    monkeypatch.setattr(batcher, "perf_counter", itertools.count().__next__)  # so larger is always faster
    with injected_ooms(pipe.model, lambda *_: True) as seen:
        assert len(list(run_pipeline(pipe, ["w1 " * 100] * 100))) == 100
    assert 1 < max(seen) < 16


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("w1 w2", {}, "iterable of rows"),
        ([], {"batch_size": 8}, "Remove batch_size"),
        ([], {"errors": "skip"}, "'raise' or 'yield'"),
        ([], {"window": 0}, "at least 1"),
        ([], {"memory_limit": "lots"}, "not an amount of memory"),
    ],
)
def test_misuse_is_refused_at_the_call(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_pipeline(make_pipe(), inputs, **options)


def test_the_caller_runs_outside_the_limit():
    pipe = make_pipe()
    for _ in run_pipeline(pipe, TEXTS[:2], memory_limit=weight_bytes(pipe.model) + 100_000):
        assert torch.ones(10**6).sum() == 10**6
        assert torch.is_grad_enabled()


def test_a_bad_row_or_a_broken_source_loses_none_of_the_rows_before_it():
    def breaking():
        yield from TEXTS
        raise OSError("the source broke")

    pipe = make_pipe()
    for rows, message in (([*TEXTS, "w1 " * 900, "w2"], "index 40"), (breaking(), "the source broke")):
        found = []
        with pytest.raises((RuntimeError, OSError), match=message):
            found.extend(run_pipeline(pipe, rows))
        assert_same(found, [pipe(text) for text in TEXTS])


def test_finished_outputs_do_not_count_against_the_limit():
    pipe = make_pipe("feature-extraction", head="")
    rows = ["w1 w2 w3 " * 10] * 200
    assert len(list(run_pipeline(pipe, rows, memory_limit=weight_bytes(pipe.model) + 100_000))) == 200


def test_a_decoder_that_counts_its_padding_is_not_padded():
    pipe = transformers.pipeline(
        "text-generation", make_model("bart", "CausalLM", encoder_layers=2), tokenizer=make_tokenizer("llama")
    )
    assert list(run_pipeline(pipe, TEXTS, **GREEDY)) == [pipe(text, **GREEDY) for text in TEXTS]
