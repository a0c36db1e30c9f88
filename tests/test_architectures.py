"""The survey of architectures runs, and would notice a wrong step."""

import json
import os
import sys
from pathlib import Path

import pytest

from benchmarks import architectures
from tests import preloaded
from trials.batching import AutoBatchMixin


def test_an_encoder_a_decoder_and_both_are_exact(tmp_path):
    out, err = tmp_path / "out", tmp_path / "err"
    out.touch(), err.touch()
    tasks = "--task", "token-classification", "--task", "seq2seq"
    command = [sys.executable, "-m", "benchmarks.architectures", "bert", "llama", "bart", *tasks, "--json"]
    environment = os.environ | preloaded.SETTINGS
    survey = preloaded.ForkedProcess(command, Path(__file__).parents[1], environment, out, err)
    assert survey.wait() == 0, err.read_text()
    assert [(each["architecture"], each["result"]) for each in json.loads(out.read_text())["cases"]] == [
        ("BertForTokenClassification", "exact"),
        ("LlamaForTokenClassification", "exact"),
        ("BartForConditionalGeneration", "exact"),
    ]


def test_a_gradient_that_is_one_percent_off_differs(monkeypatch):
    class Off(AutoBatchMixin):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            model.lm_head.weight.grad *= 1.01
            return loss

    monkeypatch.setattr(architectures, "AutoBatchMixin", Off)
    reports = []
    architectures.compare(architectures.Case("causal-lm", "llama", "LlamaForCausalLM"), reports.append)
    assert (reports[-1].result, reports[-1].reason) == ("differs", "lm_head.weight is off by 1.0%")


@pytest.mark.parametrize(
    "case",
    [
        ("text-regression", "axk2", "AXK2ForSequenceClassification"),
        ("preference", "glm_moe_dsa", "GlmMoeDsaForCausalLM"),
    ],
)
def test_sparse_attention_keeps_the_padding_that_breaks_its_ties(case):
    reports = []
    architectures.compare(architectures.Case(*case), reports.append)
    assert reports[-1].result == "exact"
