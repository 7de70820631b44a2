"""Starts the process that runs the harness, and calls it."""

import json
import os
import select
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from tempfile import TemporaryFile
from typing import IO, Any

import psutil

from nightrun.errors import InputError, NightrunError
from nightrun.text import printable

_POLL_SECONDS = 0.05
_MOST_WARNINGS = 10
# The first two report to Hugging Face which datasets are used. With the third, a metric of theirs runs generated code.
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_ALLOW_CODE_EVAL": "0"}
# A run neither forks a process for each core nor waits for the network.
_DURING_A_RUN = {"DISABLE_MULTIPROC": "1", "HF_HUB_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}


def harness_version() -> str:
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        raise InputError(
            "`harness:` tasks need lm-evaluation-harness. Install it with: pip install 'nightrun[harness]'"
        ) from None


class HarnessProcess:
    """The harness in a process of its own, where it can neither reseed our generators nor crash us."""

    def __init__(self, *, during_a_run: bool = False) -> None:
        harness_version()
        self._log, self._warned = TemporaryFile(), set[str]()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nightrun.evals.harness.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, **_ENVIRONMENT, "TQDM_DISABLE": "1", **(_DURING_A_RUN if during_a_run else {})},
        )
        self.close = weakref.finalize(self, _end, self._process, self._log, os.getpid())

    @property
    def is_open(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def call(
        self,
        entry: int,
        method: str,
        *,
        pause: Callable[[], None] = lambda: None,
        seconds: float | None = None,
        **arguments: Any,
    ) -> Any:
        """Call a method of the `Entry` with this number. `pause` is called while waiting, and may raise."""
        order = json.dumps({"entry": entry, "method": method, "arguments": arguments}).encode() + b"\n"
        try:
            reply = json.loads(self._exchange(order, pause, seconds))
        except BaseException:
            self.close()  # or its late reply would be taken for the next one
            raise
        for line in reply["warnings"]:
            if line not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(line)
                print(f"The harness warns: {printable(line)}", file=sys.stderr)
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]

    def _exchange(self, order: bytes, pause: Callable[[], None], seconds: float | None) -> bytes:
        assert self._process.stdin and self._process.stdout
        writing, reading = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(writing, False)
        ready, began, unsent, reply = select.poll(), time.monotonic(), memoryview(order), bytearray()
        ready.register(reading, select.POLLIN)
        ready.register(writing, select.POLLOUT)
        while not reply.endswith(b"\n"):
            pause()
            if seconds and time.monotonic() - began > seconds:
                raise NightrunError(f"The harness did not answer within {seconds:.0f} s.")
            events = dict(ready.poll(1000 * _POLL_SECONDS))
            if writing in events:
                with suppress(BlockingIOError, BrokenPipeError):
                    unsent = unsent[os.write(writing, unsent) :]
                if not unsent:
                    ready.unregister(writing)
            received = os.read(reading, 2**20) if reading in events else b""
            if not received and self._process.poll() is not None:
                self._log.seek(0)
                last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:500]
                raise NightrunError(f"The harness's process ended with status {self._process.returncode}. {last}")
            reply += received
        return bytes(reply)


def _end(process: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:
        return
    with process, log:
        with suppress(psutil.Error):  # it resamples on every core
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        process.kill()
