"""Says how a hung job has ended, and leaves its stacks in its log."""

import contextlib
import re
from pathlib import Path

from trials.records import Ended
from trials.spec import TrialSpec
from trials.worker.input_staging import relocated

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_START_OF_A_PROCESS = re.compile(r'/multiprocessing/process\.py", line \d+ in run\n')
_NOT_THE_USERS = re.compile(rf"^<|/lib(64)?/python|-packages/|^{re.escape(str(Path(__file__).parents[2]))}/")


def stalled(spec: TrialSpec, stacks: str) -> Ended:
    place = _place_in(stacks)
    cause = f"it made no progress for {spec.stall_seconds:g} seconds (recovery.stall_seconds)"
    return Ended("failed", f"{cause} in {place}" if place else cause, "crash", stacks=stacks)


def log_stall(spec: TrialSpec, stacks: str) -> Ended:
    """Call it once the job's processes are dead, so that the stacks are the log's last lines."""
    ended, spec = stalled(spec, stacks), relocated(spec, 0)
    with contextlib.suppress(OSError):
        with spec.log_file.open("a", encoding="utf-8") as log:
            log.write(f"\nThe job was killed, because {ended.cause}.\n{stacks}\n")
        spec.storage.send(spec.log_file)
    return ended


def _place_in(stacks: str) -> str | None:
    """Returns where the job stands, if possible in the user's code, which a data loader's worker may run."""
    frames = [frame for process in stacks.split("\nProcess ") for frame in _own_frames(process)]
    frames.sort(key=lambda frame: bool(_NOT_THE_USERS.search(frame[0])))
    return next((f"{function} ({Path(file).name}:{line})" for file, line, function in frames), None)


def _own_frames(stacks: str) -> list[tuple[str, str, str]]:
    """Returns the frames of the main thread, which Python lists last, but not those from before the fork."""
    main_thread = stacks.rpartition("(most recent call first):")[2]
    return _FRAME.findall(_START_OF_A_PROCESS.split(main_thread)[0])
