"""Fine-tunes an image classifier on a folder for each class, with random crops and flips."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from datasets import ClassLabel, Dataset, Features, Image
from PIL import ImageOps
from transformers import (
    AutoModelForImageClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    ViTImageProcessorPil,
    set_seed,
)


@dataclass
class Arguments:
    model_name_or_path: str
    data_dir: str
    train_val_split: float = 0.15
    crop_margin: int = 2


def read_images(folder):
    paths = sorted(Path(folder).glob("*/*.png"))
    features = Features(image=Image(), label=ClassLabel(names=sorted({path.parent.name for path in paths})))
    columns = {"image": list(map(str, paths)), "label": [path.parent.name for path in paths]}
    return Dataset.from_dict(columns, features)


def collate_fn(examples):
    return {
        "pixel_values": torch.stack([example["pixel_values"] for example in examples]),
        "labels": torch.tensor([example["label"] for example in examples]),
    }


def main():
    args, training_args = HfArgumentParser((Arguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(training_args.seed)
    dataset = read_images(f"{args.data_dir}/train").train_test_split(args.train_val_split)
    names = dataset["train"].features["label"].names
    processor = ViTImageProcessorPil.from_pretrained(args.model_name_or_path)
    model = AutoModelForImageClassification.from_pretrained(
        args.model_name_or_path, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True
    )

    def augmented(image):
        """Draws from torch, Python and NumPy, as the usual libraries of transforms do between them."""
        left, top = torch.randint(args.crop_margin + 1, (2,)).tolist()
        image = ImageOps.crop(image, (left, top, args.crop_margin - left, args.crop_margin - top))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        return image.rotate(np.random.uniform(-20, 20))

    def transform(change):
        def apply(batch):
            images = [change(image.convert("RGB")) for image in batch["image"]]
            return batch | {"pixel_values": list(processor(images, return_tensors="pt")["pixel_values"])}

        return apply

    dataset["train"].set_transform(transform(augmented))
    dataset["test"].set_transform(transform(lambda image: image))
    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
        compute_metrics=lambda p: {"accuracy": np.mean(p.predictions.argmax(1) == p.label_ids)},
        processing_class=processor,
        data_collator=collate_fn,
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("eval", trainer.evaluate())
    held_out = read_images(f"{args.data_dir}/test").with_transform(transform(lambda image: image))
    trainer.save_metrics("test", trainer.evaluate(held_out, metric_key_prefix="test"))
    trainer.create_model_card(tags=["vision"])


if __name__ == "__main__":
    main()
