"""When a supervisor counts as frozen, and when one is no longer started again."""

from dataclasses import dataclass

STOPPED_SECONDS = 10.0
SILENT_SECONDS = 120.0
_LONGEST_GAP_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass
class FreezeDetector:
    """Counts only time in which the one who looks was running, so a pause of the whole machine is no freeze."""

    stopped: float = 0.0
    silent: float = 0.0

    def look(self, seconds: float, *, has_beaten: bool, has_computed: bool, is_stopped: bool) -> str | None:
        """Takes what the supervisor has done in the last `seconds`. Returns how it is frozen, if it is."""
        seconds = min(seconds, _LONGEST_GAP_SECONDS)
        # A long call into a library can keep the thread that beats from running, but it takes processor time.
        self.silent = 0.0 if has_beaten or has_computed else self.silent + seconds
        self.stopped = self.stopped + seconds if is_stopped and self.silent else 0.0
        if self.stopped >= STOPPED_SECONDS:
            return f"was stopped by a signal for {STOPPED_SECONDS:.0f} s"
        return f"gave no sign of life for {SILENT_SECONDS:.0f} s" if self.silent >= SILENT_SECONDS else None


@dataclass
class RestartBudget:
    limit: int
    furthest_step: int = 0
    failures: int = 0  # in a row, with no new step between them

    def pause_after_failure(self, step: int) -> float | None:
        """The seconds to wait before the next start, or None to give up."""
        self.failures = 1 if step > self.furthest_step else self.failures + 1
        self.furthest_step = max(step, self.furthest_step)
        if self.failures > self.limit:
            return None
        return min(0.25 * (2.0 ** min(self.failures - 1, 16) - 1), _LONGEST_PAUSE_SECONDS)
