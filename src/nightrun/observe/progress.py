"""The display of a run in progress: one live line in a terminal, plain lines in a pipe, or nothing."""

import io
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nightrun.config import Config
from nightrun.observe.logbook import one_line
from nightrun.observe.status import (
    MOST_METRICS_IN_A_LINE,
    activity,
    how_weights_differ,
    named_metrics,
    recent_loss,
    speed,
    validation_loss,
)
from nightrun.store.run import Status
from nightrun.text import count, duration, figure, plural, printable

_LINE_SECONDS = 5.0
_CLOSE_SECONDS = 2.0


def progress_line(status: Status) -> str:
    parts = [f"step {status.step:,}/{status.total_steps:,}"]
    if (loss := recent_loss(status)) is not None:
        parts.append(f"loss {figure(loss)}")
    if validation := validation_loss(status):
        parts.append(f"val {validation}")
    parts += named_metrics(status.val_metrics, "val ", 1) or named_metrics(status.metrics, most=1)
    if status.phase == "starting" and status.reference_scored is None:
        parts.append("starting workers")
    elif status.phase != "training" or status.reference_scored is not None:
        parts.append(activity(status))
    elif (pace := speed(status)) and status.seconds_left is not None:
        parts += [pace, f"{duration(status.seconds_left)} left"]
    return "  ".join(parts)


class Display:
    """The base of all displays, which shows nothing. Subclasses implement `say` and `show`."""

    def say(self, line: str, style: str = "") -> None:
        """Print a line that stays."""

    def show(self, line: str, done: float, total: float) -> None:
        """Report progress, in a line that the next report may replace."""

    def close(self) -> None:
        pass

    def preparing(self, source: str, done: int, total: int) -> None:
        self.show(printable(f"tokenising {source}: {count(done)} of {count(total)} bytes"), done, total)

    def began(self, headline: str, config: Config, *, resumed: bool) -> None:
        self.say(f"{'Resuming' if resumed else 'Training'} {printable(config.run_dir)}: {headline}")

    def status(self, status: Status) -> None:
        self.show(progress_line(status), status.step, status.total_steps)

    def entry(self, line: dict[str, Any]) -> None:
        if line["kind"] != "gave_up":  # the command's error message says that
            self.say(one_line(line), "yellow")

    def waiting_for_upload(self, url: str) -> None:
        self.say(printable(f"Waiting for the last checkpoint to reach {url}."))

    def ended(self, status: Status) -> None:
        if status.state == "finished":
            loss = recent_loss(status)
            losses = {"loss": None if loss is None else figure(loss), "validation loss": validation_loss(status)}
            figures = "".join(f", {name} {text}" for name, text in losses.items() if text)
            figures += "".join(
                f", {each}" for each in named_metrics(status.val_metrics, "validation ", MOST_METRICS_IN_A_LINE)
            )
            self.say(
                f"Finished {plural(status.step, 'step')}{figures}. Weights: sha256 {status.weights_sha256}", "green"
            )
            if differ := how_weights_differ(status):
                self.say(printable(differ), "yellow")


class _Threaded(Display):
    """A display that writes from a thread, so that a paused terminal or a full pipe cannot block the supervisor."""

    def __init__(self) -> None:
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(maxsize=10_000)
        self._thread = threading.Thread(target=self._write, name="display", daemon=True)
        self._thread.start()

    def _later(self, task: Callable[[], None] | None) -> None:
        with suppress(queue.Full):
            self._tasks.put_nowait(task)

    def _write(self) -> None:
        while task := self._tasks.get():
            with suppress(OSError, ValueError):  # the reader has gone; the run goes on
                task()

    def close(self) -> None:
        self._later(None)
        self._thread.join(_CLOSE_SECONDS)


class Lines(_Threaded):
    """The display for a pipe or a file, which prints a progress line every few seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at = time.monotonic()
        self._shown = ""
        self._descriptor: int | None = None
        with suppress(OSError, ValueError):
            if isinstance(sys.stdout, io.TextIOWrapper):  # and not a notebook's stand-in
                sys.stdout.flush()
                self._descriptor, self._encoding = sys.stdout.fileno(), sys.stdout.encoding

    def _print(self, text: str) -> None:
        """Write past Python's buffer, where a stuck or refused line would block or fail the interpreter's exit."""
        if self._descriptor is None:
            print(text, end="", flush=True)
            return
        rest = text.encode(self._encoding, "backslashreplace")
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def say(self, line: str, style: str = "") -> None:
        self.write(f"{line}\n")

    def write(self, text: str) -> None:
        self._later(lambda: self._print(text))

    def show(self, line: str, done: float, total: float) -> None:
        if time.monotonic() - self._shown_at >= _LINE_SECONDS and line != self._shown:
            self._shown_at, self._shown = time.monotonic(), line
            self.say(line)


class _LiveLine(_Threaded):
    """The display for a terminal, which redraws one progress bar in place."""

    def __init__(self) -> None:
        super().__init__()
        self._live = Live(
            console=Console(), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._later(self._live.start)

    def say(self, line: str, style: str = "") -> None:
        self._later(lambda: self._live.console.print(Text(line, style)))

    def show(self, line: str, done: float, total: float) -> None:
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(max(total, 1), done, width=16), Text(line, no_wrap=True))
        if self._tasks.empty():
            self._later(lambda: self._live.update(row, refresh=True))

    def close(self) -> None:
        self._later(self._live.stop)
        super().close()


def has_output() -> bool:
    return sys.stdout is not None and not sys.stdout.closed


def display_for(progress: bool) -> Display:
    """Choose the display that suits standard output, or a silent one without `progress`."""
    if not (progress and has_output()):
        return Display()
    return _LiveLine() if sys.stdout.isatty() else Lines()
