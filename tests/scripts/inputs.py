"""Writes the scripts' tiny random models, which have no dropout, and their data."""

import json
import random

import numpy
import transformers
from PIL import Image

from tests.trials.batching.real_trainers import LAYERS, TEXT, text, tokenizer

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ROWS = {"train": 32, "validation": 56, "test": 40}


def write_models(folder):
    transformers.set_seed(0)
    wide = {"initializer_range": 0.2}  # With the usual weights, every input has nearly the same output.
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    models = {
        "bert": transformers.BertModel(transformers.BertConfig(**TEXT | NO_DROPOUT | wide)),
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | wide)),
        "t5": transformers.T5ForConditionalGeneration(
            transformers.T5Config(**t5, vocab_size=TEXT["vocab_size"], decoder_start_token_id=0)
        ),
        "vit": transformers.ViTModel(
            transformers.ViTConfig(**LAYERS | NO_DROPOUT | wide, image_size=16, patch_size=4)
        ),
    }
    models["t5"].generation_config.suppress_tokens = [0, 2, 3]  # Or it would generate only padding.
    images = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    for name, model in models.items():
        model.save_pretrained(folder / name)
        (images if name == "vit" else tokenizer()).save_pretrained(folder / name)


def labelled():
    label = random.choice(["w8", "w9", "w10"])
    return {"text": f"{label} {label}{text(2, 24)}", "label": label}


def question():
    before, answer = text(1, 16).lstrip() + " ", text(1, 3).lstrip()
    context = before + answer + text(1, 16)
    return {"question": text(2, 4), "context": context, "answer": answer, "answer_start": len(before)}


def preference():
    return {"prompt": text(1, 8), "chosen": text(1, 14), "rejected": text(1, 14)}


def translation():
    source = text(4, 20)
    return {"source": source, "target": " ".join(source.split()[:0:-1])}


def write_data(folder):
    transformers.set_seed(0)
    for make in (labelled, question, preference, translation):
        (folder / make.__name__).mkdir()
        for split, count in ROWS.items():
            rows = "\n".join(json.dumps(make()) for _ in range(count))
            (folder / make.__name__ / f"{split}.jsonl").write_text(rows)
    for split, count in {"train": 40, "test": 56}.items():
        for at in range(count):
            pixels = numpy.random.randint(128, size=(18, 18, 3), dtype=numpy.uint8)
            pixels[..., at % 3] += 100
            (colour := folder / "images" / split / "rgb"[at % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(colour / f"{at}.png")
