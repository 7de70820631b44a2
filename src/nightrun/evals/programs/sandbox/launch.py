"""Starts a sandbox for each program, and turns how it ended into a verdict."""

import json
import os
import platform
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

from nightrun.errors import InputError
from nightrun.evals.programs.sandbox.python_files import PYTHON
from nightrun.evals.programs.sandbox.system_calls import MACHINES, filter_for

PASSED = "passed"
Parts = Sequence[tuple[str, str]]  # the name and the source of each part of a program, in the order to run them

_HERE = Path(__file__).parent
_TRIES = 3
_TRIAL = """
import importlib.util, math, tempfile
tempfile.TemporaryFile().write(b"1")
if importlib.util.find_spec("numpy"):
    import numpy
"""
_ENVIRONMENT = {
    "PATH": "/python/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # the order of a set of strings decides some verdicts
    # Threads and heaps by the number of cores would use up the limits on a large machine.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
}
_INSTALL = "`apt install bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`"
_NAMESPACES = (
    "bubblewrap must be allowed to make user namespaces. On Ubuntu 24.04 and later, give it an AppArmor profile with "
    "`userns`; elsewhere set the sysctl `user.max_user_namespaces` above 0. Start a Docker container with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`."
)
_TRACING = (
    "nightrun must be allowed to trace its own children. Set the sysctl `kernel.yama.ptrace_scope` to 0 or 1, and do "
    "not run it under strace or a debugger that follows children."
)


class SandboxError(InputError):
    """A sandbox did not start, which says nothing about the program that it was for."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"Generated code runs only in a sandbox, and none could be started: {cause}. {fix}")


@dataclass(frozen=True)
class Limits:
    """What one program may use, over all of its processes. Sizes are in bytes."""

    seconds: float = 10
    memory: int = 2**30
    processes: int = 16
    folder: int = 64 * 2**20
    output: int = 16 * 2**20


class Sandbox:
    """Runs programs within limits, each in a new sandbox. Making one tries it out. Threads may share it."""

    def __init__(self, limits: Limits) -> None:
        machine = platform.machine()
        if sys.platform != "linux" or machine not in MACHINES:
            raise SandboxError(f"this is {sys.platform} on {machine}", "Evaluate on Linux, on x86-64 or 64-bit Arm.")
        if not (bubblewrap := shutil.which("bwrap")):
            raise SandboxError("bubblewrap's `bwrap` is not on the PATH", f"Install it with {_INSTALL}.")
        self._command = _command(os.path.abspath(bubblewrap), limits)
        self._seccomp = filter_for(machine).hex()
        # A Python that is broken in the sandbox would fail right programs. The user's limits may be too low for numpy.
        self.limits = Limits()
        if (result := self.run([("trial", _TRIAL)])) != PASSED:
            raise SandboxError(f"a trial of Python and numpy in it ended with `{result}`", "Use another Python.")
        self.limits = limits
        self.run([])

    def run(self, parts: Parts, pause: Callable[[], None] = lambda: None) -> str:
        """Return `PASSED` if every part ran to its end, or else why not. `pause` may raise to end the program."""
        token = secrets.token_hex(16)
        job = json.dumps({"parts": parts, "token": token}).encode()
        for _ in range(_TRIES):
            ending = self._run_once(job, pause)
            started, report = ending["report"].partition("\n")[::2]
            # A machine that is short of memory may kill a right program, or fail to start its sandbox.
            if ending["limit"] or report or (started and ending["status"] != -signal.SIGKILL):
                break
        if not started:
            raise _not_started(ending)
        if ending["limit"]:
            return f"{ending['limit']} limit"
        if report == f"{token}\n":
            return PASSED
        if (error := report.strip()) == "MemoryError":
            return "memory limit"
        if error.isidentifier() and error != "SystemExit":
            return f"raised {error[:100]}"
        return "crashed" if ending["status"] < 0 else "exited early"

    def _run_once(self, job: bytes, pause: Callable[[], None]) -> dict[str, Any]:
        settings = json.dumps({"limits": asdict(self.limits), "seccomp": self._seccomp, "parent": os.getpid()})
        command = [sys.executable, "-I", "-S", str(_HERE / "warden.py"), settings, *self._command]
        try:
            # In a session of its own, with pipes for its only descriptors, nothing below it has the user's terminal.
            warden = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd="/", start_new_session=True)
        except OSError as error:
            return {"report": "", "limit": None, "output": str(error)}
        with ThreadPoolExecutor(1) as pool:
            try:
                # With a timeout, `communicate` would not go on sending a long job.
                talk = pool.submit(warden.communicate, job)
                while wait([talk], 0.1).not_done:
                    pause()
            finally:
                warden.terminate()
        printed, errors = talk.result()
        if warden.returncode:
            output = errors.decode(errors="replace") or f"its warden ended with status {warden.returncode}"
            return {"report": "", "limit": None, "output": output}
        return dict(json.loads(printed))


def _command(bubblewrap: str, limits: Limits) -> list[str]:
    try:
        usage = subprocess.run([bubblewrap, "--help"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    except OSError as error:
        raise SandboxError(f"{bubblewrap}: {error.strerror}", f"Install it anew with {_INSTALL}.") from error
    found = subprocess.run([sys.executable, "-P", _HERE / "python_files.py"], capture_output=True, text=True)
    if found.returncode:
        raise SandboxError(f"Python's files were not found ({_last_line(found.stderr)})", "Use another Python.")
    command = [bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--hostname", "sandbox", *json.loads(found.stdout.splitlines()[-1])]
    for name, value in _ENVIRONMENT.items():
        command += ["--setenv", name, value]
    # There is no /proc, /sys or /etc. Before 0.7, bubblewrap cannot size a folder, and the warden alone bounds it.
    command += ["--size", str(limits.folder)] * (b"--size" in usage)
    command += ["--tmpfs", "/tmp", "--chdir", "/tmp", "--symlink", "/tmp", "/dev/shm"]
    command += ["--dev-bind", "/dev/null", "/dev/null", "--dev-bind", "/dev/urandom", "/dev/urandom"]
    return [*command, "--remount-ro", "/", "--", PYTHON, "-s", "-P", "-c", (_HERE / "driver.py").read_text()]


def _not_started(ending: dict[str, Any]) -> SandboxError:
    if ending["limit"]:
        option = {"time": "seconds"}.get(ending["limit"], ending["limit"])
        return SandboxError(f"Python alone is over the {ending['limit']} limit", f"Raise --code-{option}.")
    cause = _last_line(ending["output"]) or "it ended without a word"
    if "ptrace" in cause:
        return SandboxError(cause, _TRACING)
    if cause.startswith("/proc "):
        return SandboxError(cause, "Give the container a /proc of its own, as `unshare --mount-proc` does.")
    if any(word in cause for word in ("namespace", "uid map", "not permitted", "denied", "ermissions")):
        return SandboxError(cause, _NAMESPACES)
    return SandboxError(cause, "See that `bwrap --unshare-all --ro-bind / / true` works, and that memory is free.")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].rstrip(".")
