"""Uses a private name of `concurrent.futures`."""

from concurrent.futures import thread


def abandon_thread_pools() -> None:
    """Lets the process end without waiting for their threads, in which MLflow downloads and retries."""
    thread._threads_queues.clear()  # type: ignore[attr-defined]
