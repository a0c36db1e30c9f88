"""Holds the Trainer of answer_questions.py, whose metrics need the examples behind its features."""

from transformers import Trainer
from transformers.trainer_utils import PredictionOutput


class SpanTrainer(Trainer):
    def __init__(self, *args, eval_examples=None, post_process=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.eval_examples, self.post_process = eval_examples, post_process

    def evaluate(self, eval_dataset=None, eval_examples=None, ignore_keys=None, metric_key_prefix="eval"):
        features = self.eval_dataset if eval_dataset is None else eval_dataset
        examples = self.eval_examples if eval_examples is None else eval_examples
        loader = self.get_eval_dataloader(features)
        _, metrics = self.score(loader, features, examples, ignore_keys, metric_key_prefix)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, predict_dataset, predict_examples, ignore_keys=None, metric_key_prefix="test"):
        loader = self.get_test_dataloader(predict_dataset)
        found, metrics = self.score(loader, predict_dataset, predict_examples, ignore_keys, metric_key_prefix)
        return PredictionOutput(found.predictions, found.label_ids, metrics)

    def score(self, loader, features, examples, ignore_keys, prefix):
        """The loop must not compute the metrics, because it has only logits and they need texts."""
        compute_metrics, self.compute_metrics = self.compute_metrics, None
        try:
            output = self.evaluation_loop(
                loader, description="Scoring", ignore_keys=ignore_keys, metric_key_prefix=prefix
            )
        finally:
            self.compute_metrics = compute_metrics
        found = self.post_process(examples, features, output.predictions, prefix)
        own = {f"{prefix}_{name}": value for name, value in compute_metrics(found).items()}
        return found, own | output.metrics
