"""Imports everything that a trial's process needs."""

import gc

from trials.worker import private_cuda

# A third of the libraries' import time is the collector walking objects that all stay alive.
gc.disable()
try:
    with private_cuda.left_unstarted():
        import datasets
        import transformers
        from transformers import AutoModel, AutoTokenizer  # noqa: F401
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        import trials.tasks.trainers.task_trainer
        import trials.training.cpu.kernels
        import trials.training.jobs
        import trials.training.smoke.job
        import trials.worker.frozen.guard  # noqa: F401
        from trials.training.callbacks.run_metadata import library_versions

        get_checkpoint_conversion_mapping("bert")  # The first call compiles a thousand patterns, for all.
        library_versions()  # They are those of the imports, even if a library is upgraded during the sweep.
finally:
    gc.freeze()  # The collection after each out-of-memory error need not walk them either.
    gc.enable()

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
private_cuda.check_imports()
