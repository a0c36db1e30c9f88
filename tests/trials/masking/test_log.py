import subprocess
import sys

import pytest

from tests.end_to_end.support import wait_for

PROGRAM = """
import ctypes, faulthandler, os, signal, subprocess, sys, time
from pathlib import Path
from trials.masking.known import Secrets
from trials.masking.log import MaskedLog

log = MaskedLog(Path(sys.argv[1]), Secrets(["letmein99"]))
print("python letmein99", flush=True)
ctypes.CDLL(None).dprintf(2, b"c letmein99 \\xff\\n")
subprocess.run(["echo", "child letmein99"])
log.flush()
assert Path(sys.argv[1]).read_bytes().endswith(b"child ***\\n")
os.write(1, b"halves letm")
time.sleep(0.05)
os.write(1, b"ein99\\n" + b"letmein99" * 150_000 + b"\\n")
faulthandler.dump_traceback()
os.write(2, b"last letmein99")
"""


@pytest.mark.parametrize(
    "end", ["os.killpg(0, signal.SIGKILL)", "log.close(os.open(os.devnull, os.O_WRONLY))"]
)
def test_all_output_arrives_masked_even_after_a_kill(tmp_path, end):
    (path := tmp_path / "trial.log").write_bytes(b"earlier\n")
    subprocess.run([sys.executable, "-c", PROGRAM + end, path], start_new_session=True)
    wait_for(lambda: path.read_bytes().endswith(b"last ***"), "the last words")
    *lines, long_line, stack, place, last = path.read_bytes().splitlines()
    assert lines == [b"earlier", b"python ***", b"c *** \xff", b"child ***", b"halves ***"]
    assert long_line == b"***" * 150_000
    assert b"most recent call first" in stack and b"<module>" in place and last == b"last ***"
