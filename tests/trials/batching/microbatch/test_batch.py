import torch

from trials.batching.microbatch.batch import Batch

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
TEXT = {"input_ids": MASK * 7, "attention_mask": MASK}


def shapes(inputs):
    return {key: tuple(value.shape) for key, value in inputs.items()}


def test_nested_inputs_are_trimmed_each_by_its_own_mask():
    other = {"input_ids": MASK.flip(0), "attention_mask": MASK.flip(0)}
    taken = Batch({"x1": TEXT, "x2": other, "names": ["a", "b", "c"], "scale": 2.0}).take([2], trim=True)
    assert (taken["x1"]["input_ids"].shape, taken["x2"]["input_ids"].shape) == ((1, 1), (1, 4))
    assert (taken["names"], taken["scale"]) == (["c"], 2.0)


def test_left_padding_stays():
    assert Batch({"input_ids": MASK, "attention_mask": MASK.flip(1)}).lengths(trim=True) == [(4,)] * 3


def test_labels_on_padding_are_kept():
    assert Batch(TEXT | {"labels": MASK * 7}).lengths(trim=True) == [(4,)] * 3


def test_an_unknown_tensor_along_the_tokens_prevents_trimming():
    taken = Batch(TEXT | {"weights": MASK.float()}).take([2], trim=True)
    assert set(shapes(taken).values()) == {(1, 4)}


def test_a_target_as_wide_as_its_source_is_trimmed_on_its_own():
    labels = torch.where(MASK.flip(0) == 1, 5, -100)
    taken = Batch(TEXT | {"labels": labels, "decoder_input_ids": MASK}, encoder_decoder=True).take([0], True)
    assert shapes(taken) == {
        "input_ids": (1, 4),
        "attention_mask": (1, 4),
        "labels": (1, 1),
        "decoder_input_ids": (1, 1),
    }
