"""A live run's directory, held open to tell when a person has deleted or moved it."""

import os
from contextlib import suppress

from nightrun.errors import RunFailed
from nightrun.rundir.layout import RunDir


class HeldFolder:
    """A run that went on without its folder could save nothing, and would write into the next run at that path."""

    def __init__(self, run: RunDir) -> None:
        self._path, self._descriptor = run.path, os.open(run.path, os.O_PATH | os.O_DIRECTORY)

    def check(self) -> None:
        """Raises `RunFailed` if it is gone. A file system that is only out of reach does not count."""
        if os.path.isdir(self._path):
            return
        with suppress(OSError):
            held = os.fstat(self._descriptor)
            if not held.st_nlink:
                raise RunFailed(f"{self._path} was deleted while it was being trained, so the run has ended.")
            if os.path.samestat(held, os.stat(now := os.readlink(f"/proc/self/fd/{self._descriptor}"))):
                raise RunFailed(
                    f"{self._path} was moved while it was being trained, so the run has ended. "
                    f"`nightrun train {now}` resumes it from its newest checkpoint."
                )

    def close(self) -> None:
        os.close(self._descriptor)
