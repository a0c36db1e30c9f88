"""Imports everything that a trial's process needs."""

import gc

from trials.worker import private_cuda

# A third of the libraries' import time is the collector walking objects that all stay alive.
gc.disable()
try:
    with private_cuda.left_unstarted():
        import datasets
        import threadpoolctl  # noqa: F401
        import transformers
        from transformers import AutoModel, AutoTokenizer  # noqa: F401
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        import trials.training.jobs
        import trials.training.smoke.job
        import trials.worker.frozen.guard  # noqa: F401

        get_checkpoint_conversion_mapping("bert")  # The first call compiles a thousand patterns, for all.
finally:
    gc.freeze()  # The collection after each out-of-memory error need not walk them either.
    gc.enable()

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
private_cuda.check_imports()
