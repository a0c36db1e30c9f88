from tests.trials.batching.conftest import quick_garbage_collection  # noqa: F401
