"""Says how each script is run, plainly and as a trial."""

from dataclasses import dataclass, field

import transformers

# Adam magnifies rounding on gradients near zero, and clipping would hide a gradient of the wrong scale.
COMMON = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 48,
    "cache_dir": "{inputs}/cache",
    "model_name_or_path": "{inputs}/bert",
    "do_train": True,
    "do_eval": True,
}
# Only some models get from stock's accumulation the gradient of the one batch that it is folded into.
ACCUMULATING = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
FOLDED = "are folded into a batch size of 16"


@dataclass(frozen=True)
class Case:
    script: str
    args: dict
    limit: int  # It holds less than the batch.
    load: object
    metric: str = "loss"
    training: dict = field(default_factory=dict)  # The plain run has these on its command line.
    has_test_data: bool = True
    notices: tuple = ()
    split_dependent: tuple = ()  # The last notice names these metrics.


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


CASES = {
    "classification": Case(
        "classify_text.py",
        COMMON
        | {f"{split}_file": f"{{inputs}}/labelled/{split}.jsonl" for split in ("train", "validation", "test")}
        | {"do_predict": True, "load_best_model_at_end": True}
        | {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "accuracy"},
        400_000,
        transformers.AutoModelForSequenceClassification.from_pretrained,
        "accuracy",
    ),
    "question-answering": Case(
        "answer_questions.py",
        COMMON
        | {"data_dir": "{inputs}/question", "max_seq_length": 28, "doc_stride": 4, "do_predict": True}
        | {"num_train_epochs": 1},
        400_000,
        transformers.AutoModelForQuestionAnswering.from_pretrained,
        "span_score",
    ),
    "masked-lm": Case(
        "fill_masks.py",
        COMMON
        | {"train_file": "{inputs}/labelled/*.jsonl", "validation_split_percentage": 75}
        | {"mlm_probability": 0.3},
        500_000,
        transformers.AutoModelForMaskedLM.from_pretrained,
        has_test_data=False,
    ),
    "images": Case(
        "classify_images.py",
        COMMON
        | {"model_name_or_path": "{inputs}/vit", "data_dir": "{inputs}/images", "train_val_split": 0.2}
        | {"remove_unused_columns": False, "cache_dir": None, "dataloader_num_workers": 1}
        | ACCUMULATING,
        300_000,
        transformers.AutoModelForImageClassification.from_pretrained,
        notices=(FOLDED,),
    ),
    "dpo": Case(
        "align_with_dpo.py",
        COMMON
        | {"model_name_or_path": "{inputs}/llama", "dataset_name": "{inputs}/preference", "bf16": False}
        | ACCUMULATING
        | {"eval_strategy": "epoch"},
        40_000_000,  # TRL's buffer for the logits is as wide as a large vocabulary.
        transformers.AutoModelForCausalLM.from_pretrained,
        training={"beta": 0.3},
        has_test_data=False,
        notices=(FOLDED, "depend on how batches were split"),
        split_dependent=("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy"),
    ),
    "cached-loss": Case(
        "embed_sentences.py",
        {"model": "{inputs}/bert", "data": "{inputs}/translation", "optim": "sgd", "lr": 0.1}
        | {"mini_batch_size": 12},
        250_000,
        sentence_transformer,
    ),
    "translation": Case(
        "translate.py",
        COMMON
        | {"model_name_or_path": "{inputs}/t5", "data_dir": "{inputs}/translation", "do_predict": True}
        | {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2},
        800_000,
        transformers.AutoModelForSeq2SeqLM.from_pretrained,
    ),
}
