"""Trains a language model on preference pairs, with the habits of TRL's scripts."""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config


@dataclass
class Arguments(ScriptArguments):
    cache_dir: str | None = None


def main(script_args, training_args, model_args):
    set_seed(training_args.seed)
    name, peft_config = model_args.model_name_or_path, get_peft_config(model_args)
    dataset = load_dataset(script_args.dataset_name, cache_dir=script_args.cache_dir)
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(name),
        None if peft_config else AutoModelForCausalLM.from_pretrained(name),
        args=training_args,
        train_dataset=dataset[script_args.dataset_train_split],
        eval_dataset=dataset[script_args.dataset_test_split] if training_args.eval_strategy != "no" else None,
        processing_class=AutoTokenizer.from_pretrained(name),
        peft_config=peft_config,
    )
    trainer.train()
    trainer.accelerator.print("Training is over.")
    if training_args.eval_strategy != "no":
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    trainer.save_state()
    trainer.save_model(training_args.output_dir)
    if training_args.push_to_hub:
        trainer.push_to_hub(dataset_name=script_args.dataset_name)


if __name__ == "__main__":
    main(*TrlParser((Arguments, DPOConfig, ModelConfig)).parse_args_and_config())
