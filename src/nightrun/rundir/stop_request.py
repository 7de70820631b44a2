"""How `nightrun stop` asks a supervisor to save and stop, from any machine that sees the run directory."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nightrun.rundir import presence
from nightrun.rundir.layout import RunDir
from nightrun.rundir.presence import Presence

_LOOK_SECONDS = 0.1


def _path(run: RunDir, holder: Presence) -> Path:
    """It names the holder, so no later one obeys it. It is empty, so a full disk has room for it."""
    return run.path / f".stop-{holder.holder}"


def request_stop(run: RunDir, holder: Presence) -> None:
    _path(run, holder).touch()


def clear_stop_requests(run: RunDir) -> None:
    for path in run.path.glob(".stop-*"):
        with suppress(OSError):
            path.unlink()


def stop_requests(run: RunDir) -> Callable[[], str | None]:
    """For the holder of the lock: a function that gives a reason once it has been asked to stop."""
    clear_stop_requests(run)  # `stop` repeats one that is meant for this holder
    look_at, own, is_asked = 0.0, presence.read(run), False

    def reason() -> str | None:
        nonlocal look_at, own, is_asked
        if not is_asked and (now := time.monotonic()) >= look_at:
            look_at, own = now + _LOOK_SECONDS, own or presence.read(run)
            with suppress(OSError):
                is_asked = own is not None and _path(run, own).exists()
        return "`nightrun stop` asked for it" if is_asked else None

    return reason
