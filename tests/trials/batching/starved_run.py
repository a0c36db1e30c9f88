"""Trains where the operating system refuses memory. It runs alone, because the limit is the process's."""

import resource
import sys

import psutil
import torch

from tests.trials.batching.support import build_model, make_rows, make_trainer, trained_stock, weight_gap


def options():
    """A whole batch's logits take 64 * 32 * 20,000 * 4 bytes, or 164 MB, several times over."""
    model = build_model("llama", vocab_size=20_000)
    rows = make_rows("llama", 200, lengths=(24, 32))
    return {"model": model, "rows": rows, "args": {"per_device_train_batch_size": 64}}


if __name__ == "__main__":
    torch.backends.mkldnn.enabled = False  # it reports a refusal in words of its own
    stock = trained_stock(sys.argv[1], **options())  # also starts the threads, whose stacks count
    trainer = make_trainer(sys.argv[1], **options())
    allowance = psutil.Process().memory_info().data + 300_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (allowance, resource.RLIM_INFINITY))
    trainer.train()
    print(trainer.settled_batch_size, weight_gap(stock, trainer), trainer._oom_guard.last_failure.text)
