"""Reads what the head node tells a running job, without ever making the job wait."""

from multiprocessing.connection import Connection


class Commands:
    """Each message on the pipe is a new share of the GPU. The pipe's end asks the job to save and stop."""

    def __init__(self, pipe: Connection, share: float | None) -> None:
        self._pipe = pipe
        self._share = share
        self._is_interrupted = False

    def is_interrupted(self) -> bool:
        self._read()
        return self._is_interrupted

    def share(self) -> float | None:
        self._read()
        return self._share

    def _read(self) -> None:
        try:
            while not self._is_interrupted and self._pipe.poll():
                self._share = self._pipe.recv()
        except (EOFError, OSError):
            self._is_interrupted = True
