"""An agent's child process, with its output, its channel and its heartbeat."""

import codecs
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from nightrun.cluster import processes
from nightrun.cluster.idleness import Idleness
from nightrun.cluster.pulse import Pulse
from nightrun.events.reports import Progress
from nightrun.events.wire import Channel

_TAIL_CHARACTERS = 16_384
_FROZEN_BEATS = 10


class Child:
    def __init__(self, title: str, body: Callable[[Channel, Pulse], None], seconds: float | None = None) -> None:
        self.pulse = Pulse()
        ours, theirs = socket.socketpair()
        self.output, writer = os.pipe()
        self.pid = processes.fork_child(
            title, lambda: body(Channel(theirs), self.pulse), output=writer, keep=[theirs.fileno()]
        )
        theirs.close()
        os.close(writer)
        os.set_blocking(self.output, False)
        self.channel = Channel(ours)
        self.tail = ""
        self.script_pid: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a read may split a character
        self._frozen_beats, self._idleness = 0, Idleness(self.pid)
        self.kill_at = None if seconds is None else time.monotonic() + seconds

    def read_output(self) -> str | None:
        """What it has written since the last call; None once there can be no more."""
        try:
            data = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return ""
        text = self._decoder.decode(data, final=not data)
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
        return text if data else None

    def progress(self, worker: str) -> Progress:
        found = self.pulse.read(worker, frozen=processes.is_stopped(self.pid))
        idle_seconds = self._idleness.seconds((found.moves, found.polls))
        return replace(found, idle_seconds=idle_seconds) if idle_seconds else found

    @property
    def was_frozen(self) -> bool:
        return self._frozen_beats > 0

    def stays_frozen(self) -> bool:
        """Call it at each of the agent's beats, which a pause of the whole node stops too."""
        self._frozen_beats = self._frozen_beats + 1 if processes.is_stopped(self.pid) else 0
        return self._frozen_beats >= _FROZEN_BEATS

    def close(self) -> None:
        self.channel.close()
        os.close(self.output)
        self.pulse.close()
