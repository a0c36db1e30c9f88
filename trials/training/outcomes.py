"""Turns an exception into a trial's outcome, with its cause and what to change."""

import contextlib
import errno
import traceback
from pathlib import Path

from trials.batching import BatchCollapsed, CannotSplit
from trials.batching.errors import TeammateFailed
from trials.batching.memory import oom
from trials.batching.memory.share import SHARE
from trials.errors import InputError
from trials.masking import known
from trials.records import Ended
from trials.spec import TrialSpec
from trials.storage import StorageFailed
from trials.tasks import is_script
from trials.training.callbacks.divergence import Diverged
from trials.training.setup.user_script import is_library, is_users_file

MAX_ERROR_LENGTH = 600


def outcome_of_error(error: Exception | SystemExit, spec: TrialSpec) -> Ended:
    if isinstance(error, SystemExit):
        return Ended("failed", f"the script called sys.exit({error.code!r}){_place(error, spec)}")
    if isinstance(error, BatchCollapsed):
        advice = filter(None, (error.rescue, _remedies(error, spec), f"Cause: {error.cause}"))
        return Ended("collapsed", error.finding, advice=". ".join(advice))
    if isinstance(error, Diverged):
        return Ended("diverged", str(error), advice="Try a lower training.learning_rate")
    if isinstance(error, InputError | CannotSplit):
        return Ended("failed", str(error))
    if isinstance(error, StorageFailed):
        return Ended("failed", str(error), "storage")
    # It is masked first, since half a secret would not be found.
    text = " ".join(known.current().mask(f"{type(error).__name__}: {error}").split())[:MAX_ERROR_LENGTH]
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Ended("failed", f"the disk is full: {text}", "storage")
    kind = oom.classify(error)
    # For a killed data-loader worker, torch raises a plain RuntimeError.
    has_lost_a_loader = "DataLoader worker (pid" in text
    has_lost_a_rank = isinstance(error, TeammateFailed) and error.rank is None
    if kind is oom.ErrorKind.POISONED or has_lost_a_loader or has_lost_a_rank:
        return Ended("failed", text, "crash")
    if kind is oom.ErrorKind.NEEDS_RESTART:
        return Ended("failed", text, "memory")
    if kind is oom.ErrorKind.OUT_OF_MEMORY:
        text = f"out of memory where nothing can be redone, such as the optimizer's step: {text}"
        return Ended("failed", text)
    return Ended("failed", text + _place(error, spec))


def print_traceback() -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        traceback.print_exc()


def outgrown() -> Ended:
    cause = f"it has outgrown its {SHARE.fraction:.0%} of the GPU"
    return Ended("failed", cause, "share", "It goes on with a larger share")


def _place(error: BaseException, spec: TrialSpec) -> str:
    """Returns the traceback's last line in the user's own code."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if is_script(spec.task) and path.is_absolute() and not is_library(frame.filename):
            return f" ({path.name}:{frame.lineno})"  # It runs from a folder of the job's own.
        if is_users_file(path, spec.code_folder):
            return f" ({path.relative_to(spec.code_folder)}:{frame.lineno})"
    return ""


def _remedies(collapse: BatchCollapsed, spec: TrialSpec) -> str:
    remedies = ["raise memory.limit" if spec.memory.limit_bytes else "use a device with more memory"]
    if collapse.length is None:
        remedies.append("choose a smaller model" + (" or model.lora" if spec.splits else ""))
    else:
        remedies.append("lower data.max_length" if spec.splits else "shorten the rows")
    if collapse.settled_batch_size:
        remedies.append(f"lower memory.min_batch_size to {collapse.settled_batch_size}")
    return f"To make it fit, {', '.join(remedies[:-1])}, or {remedies[-1]}"
