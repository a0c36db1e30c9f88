"""Repeats a call to MLflow while its error may pass.

MLflow's own retries heed Retry-After, and `connection.py` turns them on. But they have no deadline, leave out
databases, and give up on a call that creates something once it may have arrived. This covers those.
"""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from orchestrator.tracking.failures.causes import StoreError, diagnosed

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
FIRST_WAIT, LONGEST_WAIT = 0.5, 8.0
_random = random.Random()  # The user's code may have seeded the module's own.


def waits(deadline: float) -> Iterator[float]:
    """Yields ever longer waits, for as long as they end before the deadline."""
    for tries in itertools.count():
        wait = min(FIRST_WAIT * 2 ** min(tries, 10), LONGEST_WAIT) * _random.uniform(0.5, 1)
        if time.monotonic() + wait > deadline:
            return
        yield wait


def retried(
    call: Callable[[], T],
    seconds: float | None = None,
    when: Callable[[StoreError], bool] = lambda failure: True,
) -> T:
    """Makes a call that may be repeated without harm, for `seconds` from its first failure."""
    pauses = None
    while True:
        try:
            return call()
        except Exception as error:
            if not (failure := diagnosed(error)).is_transient or not when(failure):
                raise
            if pauses is None:
                pauses = waits(time.monotonic() + (seconds or PATIENCE_SECONDS))
                if seconds is None:  # So long a silence would look like a hang.
                    _say(failure)
            if (wait := next(pauses, None)) is None:
                raise
        time.sleep(wait)


def _say(failure: StoreError) -> None:
    problem = f"MLflow answers with status {failure.status}" if failure.status else "a call to MLflow failed"
    logging.getLogger(__name__).warning(f"warning: {problem}. Trying again for {PATIENCE_SECONDS:g} seconds")


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """Makes the call in a thread, so that the time limit or a signal ends the wait even in native code.

    Raises TimeoutError. The call then goes on, so it must not be repeated.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"it gave no answer in {seconds:g} seconds")
    return outcome.result()
