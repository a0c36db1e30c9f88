import copy
from functools import cache

import pytest
import torch
import transformers
from transformers import DynamicCache, GenerationConfig

from tests.trials.inference.support import assert_same, injected_ooms, make_model, make_prompts, weight_bytes
from trials.inference import RowTooLarge, generate

BEAMS = {"num_beams": 4, "length_penalty": 0.3, "num_return_sequences": 2, "max_new_tokens": 9}
EARLY_ENDS = {"eos_token_id": [1, 5, 9, 13, 17, 21]}


def at_most(most):
    return lambda rows, _: rows <= most


def penalised_beams(model):
    return make_prompts(model, 3) | BEAMS | {"repetition_penalty": 1.3}


@cache
def stock_beams(kind):
    model = make_model(kind)
    return model.generate(**penalised_beams(model))


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "mamba", "t5", "bart"])
@pytest.mark.parametrize("most", [1, 3, 9])
def test_beams_are_split_with_identical_output(kind, most):
    model = make_model(kind)
    call, wanted = penalised_beams(model), stock_beams(kind)
    with injected_ooms(model, at_most(most)) as sizes:
        assert torch.equal(generate(model, **call), wanted)
    assert max(sizes) == {1: 1, 3: 2, 9: 8}[most]  # four beams where three fit go as two and two


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_groups_that_end_at_different_steps_are_padded_as_stock_pads_them(kind, beams):
    model = make_model(kind)
    call = make_prompts(model, 8) | EARLY_ENDS | {"num_beams": beams, "max_length": 20}
    wanted = model.generate(**call)
    names = list(make_prompts(model))
    widths = (
        model.generate(**call | {name: call[name][[row]] for name in names}).shape[1] for row in range(8)
    )
    first = next(widths)
    assert any(width != first for width in widths)
    with injected_ooms(model, at_most(1)):
        assert torch.equal(generate(model, **call), wanted)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("most", [2, 9])
def test_a_dict_of_outputs_has_all_but_the_cache(kind, most):
    model = make_model(kind)
    model.set_attn_implementation("eager")
    recorded = {f"output_{name}": True for name in ("scores", "logits", "attentions", "hidden_states")}
    call = make_prompts(model, 3) | BEAMS | recorded | {"return_dict_in_generate": True, "min_new_tokens": 9}
    wanted = model.generate(**call)
    with injected_ooms(model, at_most(most)):
        found = generate(model, **call)
    assert type(found) is type(wanted)
    assert_same(dict(found), {name: value for name, value in wanted.items() if name != "cache"})


def test_transition_scores_are_right_when_groups_end_early():
    model = make_model("gpt2")
    call = (
        make_prompts(model, 6) | EARLY_ENDS | BEAMS | {"return_dict_in_generate": True, "output_scores": True}
    )
    outputs = [model.generate(**call)]
    with injected_ooms(model, at_most(4)):
        outputs.append(generate(model, **call))
    assert_same(*(model.compute_transition_scores(o.sequences, o.scores, o.beam_indices) for o in outputs))


def test_with_ample_memory_there_is_one_stock_call():
    model = make_model("gpt2")
    call = make_prompts(model) | BEAMS | {"return_dict_in_generate": True}
    with injected_ooms(model, at_most(99)) as sizes:
        assert generate(model, **call).cache is not None
    assert set(sizes) == {20}


def test_a_real_limit_below_one_prompts_beams():
    model = make_model("gpt2")
    ids = torch.randint(4, 28, (2, 200))
    call = {"attention_mask": torch.ones_like(ids), "num_beams": 8, "max_new_tokens": 4}
    limit = weight_bytes(model) + 600_000
    with pytest.raises(torch.OutOfMemoryError) as stock:
        generate(model, ids[:1], memory_limit=limit, cache=DynamicCache(), num_beams=8, max_new_tokens=4)
    assert "A call with cache cannot be split" in stock.value.__notes__[-1]
    assert torch.equal(generate(model, ids, memory_limit=limit, **call), model.generate(ids, **call))


def test_the_size_is_remembered_by_the_model_alone_and_falls_with_length():
    model, other = make_model("gpt2"), make_model("gpt2")
    call = make_prompts(model, 16) | {"max_new_tokens": 2}
    with injected_ooms(model, at_most(4)) as sizes, injected_ooms(other, at_most(99)) as other_sizes:
        generate(model, **call)
        generate(model, **call)
        sizes.clear()
        generate(model, **call)
        assert set(sizes) == {4}
        sizes.clear()
        generate(model, **call | {"max_new_tokens": 12})
        assert set(sizes) == {2}
        generate(other, **call)
        assert set(other_sizes) == {16}


def test_micro_batches_shrink_within_a_search_and_keep_the_steps_taken():
    model = make_model("gpt2")
    call = make_prompts(model, 1) | BEAMS | {"min_new_tokens": 9}
    wanted = model.generate(**call)
    with injected_ooms(model, lambda rows, _: rows <= (2 if len(sizes) < 9 else 1)) as sizes:
        assert torch.equal(generate(model, **call), wanted)
    assert 2 in sizes
    assert sizes[-4:] == [1] * 4
    assert sum(rows for rows in sizes if rows > 0) == 1 + 8 * 4  # the prompt once, and no step twice


def test_finished_groups_are_not_run_again():
    model = make_model("gpt2")
    with injected_ooms(model, lambda rows, _: rows <= (4 if len(sizes) < 2 else 2)) as sizes:
        generate(model, **make_prompts(model, 8), max_new_tokens=1)
    assert sum(rows for rows in sizes if rows > 0) == 8


@pytest.mark.parametrize("beams", [1, 3])
def test_one_prompts_samples_do_not_depend_on_memory(beams):
    model = make_model("gpt2")
    call = make_prompts(model, 1) | {"do_sample": True, "num_return_sequences": 3, "num_beams": beams}
    call |= {"max_new_tokens": 8, "min_new_tokens": 8}
    torch.manual_seed(1)
    wanted = model.generate(**call)
    torch.manual_seed(1)
    with injected_ooms(model, lambda rows, _: rows == 1 or len(sizes) < 3) as sizes:
        assert torch.equal(generate(model, **call), wanted)
    assert sizes[:4] == [3, 3, 3, -3]


def test_samples_of_many_prompts_follow_their_own_prompts():
    model = make_model("gpt2")
    prompts = make_prompts(model)
    with injected_ooms(model, at_most(2)):
        found = generate(model, **prompts, do_sample=True, num_return_sequences=3, max_new_tokens=5)
    width = prompts["input_ids"].shape[1]
    assert torch.equal(found[:, :width], prompts["input_ids"].repeat_interleave(3, 0))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("gpt2", "config"),
        ("gpt2", "embeddings"),
        ("gpt2", "allowed tokens"),
        ("gpt2", "no cache"),
        ("gpt2", "static cache"),
        ("gpt2", "chunked prompt"),
        ("t5", "encoded"),
        ("t5", "decoder prompt"),
    ],
)
def test_other_forms_of_the_call(kind, form):
    model = make_model(kind)

    @torch.no_grad()
    def call():
        prompts = make_prompts(model, 3)
        masked = {"attention_mask": prompts["attention_mask"]} | BEAMS
        if form == "config":
            return prompts | {"generation_config": GenerationConfig(**BEAMS)}
        if form == "embeddings":
            return masked | {"inputs_embeds": model.get_input_embeddings()(prompts["input_ids"])}
        if form == "encoded":
            return masked | {"encoder_outputs": model.get_encoder()(**prompts)}
        extra = {
            "allowed tokens": {
                "prefix_allowed_tokens_fn": lambda row, _: list(range(4 + 8 * row, 12 + 8 * row))
            },
            "no cache": {"use_cache": False},
            "static cache": {"cache_implementation": "static"},
            "chunked prompt": {"prefill_chunk_size": 3},
            "decoder prompt": {"decoder_input_ids": torch.tensor([[0, 5], [0, 6], [0, 7]])},
        }
        return prompts | BEAMS | extra[form]

    wanted = model.generate(**call())
    with injected_ooms(model, at_most(2)):
        assert torch.equal(generate(model, **call()), wanted)


def test_lora_adapters_take_part():
    from peft import LoraConfig, get_peft_model

    base = make_model("t5")
    call = make_prompts(base, 2) | BEAMS
    plain = base.generate(**call)
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False, lora_alpha=400)
    model = get_peft_model(base, config).eval()
    wanted = model.generate(**call)
    with injected_ooms(base, at_most(1)):
        assert torch.equal(generate(model, **call), wanted)
    assert not torch.equal(plain, wanted)


def test_the_model_is_left_as_it_was():
    model = make_model("gpt2")
    call = make_prompts(model, 2) | BEAMS
    wanted, model_class, names = model.generate(**call), type(model), set(vars(model))
    with injected_ooms(model, at_most(1)):
        generate(model, **call)
    assert (type(model), set(vars(model)) - names) == (model_class, {"generation_sizes"})
    assert torch.equal(copy.deepcopy(model).generate(**call), wanted)


def test_a_beam_that_does_not_fit_alone_raises():
    model = make_model("gpt2")
    with (
        injected_ooms(model, at_most(0)),
        pytest.raises(RowTooLarge, match=r"index 0 .* even alone.*CUDA out of"),
    ):
        generate(model, **make_prompts(model, 2), **BEAMS)


@pytest.mark.parametrize("message", ["a bug", "Unable to find a valid cuDNN algorithm"])
def test_an_error_that_no_size_cures_is_raised_as_it_is(message):
    model = make_model("gpt2")
    with injected_ooms(model, at_most(0), message), pytest.raises(RuntimeError, match=message) as raised:
        generate(model, **make_prompts(model, 2), **BEAMS)
    assert not isinstance(raised.value, RowTooLarge)


def test_prompts_are_not_parted_from_a_processor_that_knows_them_by_place():
    model = make_model("gpt2")
    by_place = transformers.PrefixConstrainedLogitsProcessor(lambda prompt, _: [10 + prompt], 1)
    with (
        injected_ooms(model, lambda rows, _: rows <= 2),
        pytest.raises(RuntimeError, match="logits_processor"),
    ):
        generate(model, **make_prompts(model), logits_processor=[by_place], max_new_tokens=2)
