"""Imports everything that a trial's process needs."""

import gc

# A third of the libraries' import time is the collector walking objects that all stay alive.
gc.disable()
try:
    import datasets
    import transformers
    from transformers import AutoModel, AutoTokenizer  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import trials.training.jobs
    import trials.training.smoke.job
    import trials.worker.frozen.guard  # noqa: F401

    get_checkpoint_conversion_mapping("bert")  # The first call compiles a thousand patterns, for all models.
finally:
    gc.freeze()  # The collection after each out-of-memory error need not walk them either.
    gc.enable()

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
