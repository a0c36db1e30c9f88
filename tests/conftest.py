import gc
import os

# Tiny models gain nothing from threads, and lose much when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Every OOM collects garbage, which need not walk the imported libraries each time.
    gc.freeze()
