import pytest
import torch
from transformers import DataCollatorWithPadding

from tests.trials.tasks.support import make_tokenizer
from trials.tasks.trainers.padding import pad_rows


@pytest.mark.parametrize("label", [2, 0.5, [0.0, 1.0]])
@pytest.mark.parametrize("case", ["usual", "left padding", "another input", "no mask"])
def test_a_batch_is_that_of_the_stock_collator(case, label):
    tokenizer = make_tokenizer("bert")
    tokenizer.pad_token = "[EOS]"
    tokenizer.padding_side = "left" if case == "left padding" else "right"
    options = {
        "return_special_tokens_mask": case == "another input",
        "return_attention_mask": case != "no mask",
    }
    rows = [{**tokenizer(text, "w3", **options), "labels": label} for text in ("w1", "w1 w2 w5 w6", "")]
    ours, stock = pad_rows(tokenizer, rows), DataCollatorWithPadding(tokenizer)(rows)
    assert list(ours) == list(stock)
    torch.testing.assert_close(ours, dict(stock), rtol=0, atol=0)
