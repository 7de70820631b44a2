"""A training command in its own process, followed through the JSON line that it writes for each step."""

import ctypes
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import psutil

from benchmarks.frame import Failure, check

T = TypeVar("T")
REPOSITORY = Path(__file__).parent.parent
PATIENCE = 240.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


@dataclass(frozen=True)
class Step:
    number: int
    began: float  # Unix seconds, as the job reports them
    ended: float
    seen: float  # when this process read the line


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send(process: psutil.Process, number: int) -> None:
    """psutil refuses a pid that has been reused, so this can hit no stranger."""
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def adopt_orphans() -> None:
    """Orphans become our children, where we can count and end them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_with_the_benchmark() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


class Job:
    """A context manager: on the way out, the command and everything that it started are ended, other jobs too."""

    def __init__(
        self, command: Sequence[object], folder: Path, metrics: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.steps: list[Step] = []
        self.high_water = 0
        self.poll_seconds = 0.05  # watching takes CPU time from the job, so look often only where it matters
        self._command = list(map(str, command))
        # Peers and baselines are compared on the CPU, whatever else the machine has.
        self._environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(environment or {})}
        self._output, self._metrics, self._read_bytes = folder / "output.txt", metrics, 0
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        adopt_orphans()
        with self._output.open("a") as output:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=REPOSITORY,
                env=self._environment,
                start_new_session=True,
                preexec_fn=_end_with_the_benchmark,
            )
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + 10
        while (family := self.family()) and time.monotonic() < deadline:
            for process in family:
                send(process, signal.SIGKILL)
            self.process.wait(10)
            psutil.wait_procs(family, timeout=1)

    def family(self) -> list[psutil.Process]:
        """Every live process that descends from this benchmark."""
        return [process for process in psutil.Process().children(recursive=True) if is_alive(process)]

    def members(self, pids: Sequence[int]) -> list[psutil.Process] | None:
        """The processes with these pids, if all of them are alive and ours."""
        family = {process.pid: process for process in self.family()}
        return [family[pid] for pid in pids] if family.keys() >= set(pids) else None

    def read_steps(self) -> None:
        with suppress(FileNotFoundError), self._metrics.open("rb") as file:
            file.seek(self._read_bytes)
            for text in file.read().split(b"\n")[:-1]:
                self._read_bytes += len(text) + 1
                line = json.loads(text)
                self.steps.append(Step(line["step"], line["time"] - line["seconds"], line["time"], time.time()))
                self.high_water = max(self.high_water, line["step"])

    @property
    def steps_redone(self) -> int:
        return len(self.steps) - len({step.number for step in self.steps})

    def until(self, condition: Callable[[], T | None], what: str, patience: float = PATIENCE) -> T:
        deadline = time.monotonic() + patience
        while True:
            status = self.process.poll()
            self.read_steps()
            if value := condition():
                return value
            if status is not None:
                raise self._failure(f"the command ended with status {status} before {what}")
            if time.monotonic() > deadline:
                raise self._failure(f"waited {patience:.0f} s for {what}")
            time.sleep(self.poll_seconds)

    def until_step(self, number: int) -> None:
        """The patience is for each step, so a long run is fine and a stuck one is not."""
        while (reached := self.high_water) < number:
            self.until(lambda: self.high_water > reached, f"step {reached + 1}")

    def watch_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, "the measurement was over", seconds + PATIENCE)

    def wait(self, expect: int = 0) -> None:
        self.until(lambda: self.process.returncode is not None, "the command to end")
        if self.process.returncode != expect:
            raise self._failure(f"the command ended with status {self.process.returncode}, not {expect}")
        left = self.family()
        check(not left, f"processes outlived the command: {left}")

    def _failure(self, complaint: str) -> Failure:
        return Failure(f"{complaint}. Its last output:\n{self._output.read_text(errors='replace')[-2000:]}")
