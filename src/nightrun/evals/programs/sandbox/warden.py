"""The script that runs one sandbox, holds it to its limits, and prints how it ended.

The kernel's own limits are not enough: most count one process, that on processes does not bind root, and cgroups are
seldom open to a user. So the warden traces every process in the sandbox, from outside. Each new one is stopped until it
has been counted, and so is each that gets more address space. The kernel kills them all if the warden dies.

It starts once for each program, so it imports little, and nothing of nightrun's.
"""

import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

_CONTINUE, _UNTIL_CALL_ENDS, _EVENT_MESSAGE, _SEIZE = 7, 24, 0x4201, 0x4206  # requests of ptrace
_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP = 1, 2, 3, 4, 7  # its events
_MARK_CALLS, _KILL_ON_EXIT = 1, 1 << 20  # its options, beside a bit for each event
_CALL_ENDED = signal.SIGTRAP | 0x80
_THREADS_TOO = 0x40000000  # for waitpid
_SET_PARENT_DEATH_SIGNAL, _ADOPT_ORPHANS = 1, 36  # for prctl

_INTERVAL = 0.02  # seconds between looks at the time and the folder
_LEAST_SECONDS = 0.001  # for each process, as the kernel's count of a short one is 0
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_THREADS_A_PROCESS, _MOST_FILES, _MOST_DESCRIPTORS, _STACK_BYTES = 4, 10_000, 128, 8 * 2**20
_KEPT_BYTES = 2000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class OverLimit(Exception):
    """The program has passed the limit that is named."""


def _fields(thread: int, file: str) -> list[bytes]:
    """Return the fields of a thread's file in /proc, after its name if it has one. A thread that is gone has none."""
    try:
        with open(f"/proc/{thread}/task/{thread}/{file}", "rb", buffering=0) as opened:
            return opened.read(4096).rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _process_of(thread: int) -> int | None:
    try:
        with open(f"/proc/{thread}/status", "rb") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))
    except (FileNotFoundError, ProcessLookupError):
        return None


class Usage:
    """What a program's threads use together. Each method raises `OverLimit` if that is too much."""

    def __init__(self, main: int, limits: dict[str, float]) -> None:
        self.main, self._limits = main, limits
        self._process = {main: main}  # of each thread, until it has ended and been waited for
        self._busy: dict[int, float] = {}  # each thread's seconds of processor time
        self._other_seconds = 0.0
        self._folder = os.open(f"/proc/{main}/root/tmp", os.O_PATH)

    @property
    def is_one_process(self) -> bool:
        return len(set(self._process.values())) == 1

    def add(self, thread: int) -> None:
        if thread in self._process or (process := _process_of(thread)) is None:
            return
        self._process[thread] = process
        self._other_seconds += _LEAST_SECONDS
        self._read_threads()
        most = self._limits["processes"]
        if len(set(self._process.values())) > most or len(self._process) > _THREADS_A_PROCESS * most:
            raise OverLimit("processes")
        self.check_memory()

    def check_memory(self) -> None:
        pages: dict[int, int] = {}
        for thread, process in self._process.items():
            if not pages.get(process):  # a thread that has ended shows none, while the others go on
                pages[process] = int((_fields(thread, "statm") or [b"0"])[0])
        if sum(pages.values()) * _PAGE > self._limits["memory"]:
            raise OverLimit("memory")

    def check_time(self, passed: float) -> None:
        """Count processor time, and the time in which every thread sleeps. Waiting for a core or a disk is free."""
        if self._read_threads() <= {b"S", b"Z"}:
            self._other_seconds += passed
        if self._other_seconds + sum(self._busy.values()) > self._limits["seconds"]:
            raise OverLimit("time")

    def check_folder(self) -> None:
        folder = os.fstatvfs(self._folder)
        used = (folder.f_blocks - folder.f_bfree) * folder.f_frsize
        if used >= self._limits["folder"] or folder.f_files - folder.f_ffree > _MOST_FILES:
            raise OverLimit("folder")

    def _read_threads(self) -> set[bytes]:
        """Note each thread's processor time, forget the threads that are gone, and return the states of the rest."""
        states = set()
        for thread in list(self._process):
            if fields := _fields(thread, "stat"):
                states.add(fields[0])
                self._busy[thread] = max(self._busy.get(thread, 0), (int(fields[11]) + int(fields[12])) / _TICKS)
            else:
                del self._process[thread]
                self._other_seconds += self._busy.pop(thread, 0)
        return states


class Warden:
    """Traces bubblewrap and all that it starts."""

    def __init__(self, limits: dict[str, float]) -> None:
        self.status: int | None = None  # of the program's first process, or of bubblewrap if it never got that far
        self._limits = limits
        self._traced: set[int] = set()
        self._usage: Usage | None = None  # from the start of Python on, so bubblewrap's own processes do not count
        self._bubblewrap = self._output_bytes = 0
        (self._output, self._output_end), (self._report, self._report_end) = os.pipe(), os.pipe()
        self._kept = {self._output: b"", self._report: b""}

    def start(self, command: list[str], seccomp: bytes) -> None:
        (rules, rules_end), (ready, ready_end) = os.pipe(), os.pipe()
        os.write(rules_end, seccomp)
        os.close(rules_end)
        if not (pid := os.fork()):
            try:
                os.close(ready_end)
                if os.read(ready, 1):  # or else the warden has died, and nothing would trace this
                    self._become([command[0], "--seccomp", str(rules), *command[1:], str(self._report_end)], rules)
            except (OSError, ValueError) as error:
                os.write(self._output_end, str(error).encode())
            finally:
                os._exit(1)
        self._bubblewrap = pid
        self._traced.add(pid)
        events = sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP))
        if _libc.ptrace(_SEIZE, pid, None, events | _MARK_CALLS | _KILL_ON_EXIT):
            raise OSError(f"ptrace: {os.strerror(ctypes.get_errno())}")
        os.write(ready_end, b"!")

    def _become(self, command: list[str], rules: int) -> None:
        os.dup2(self._output_end, 1)
        os.dup2(self._output_end, 2)
        os.set_inheritable(rules, True)
        os.set_inheritable(self._report_end, True)
        for kind, most in (
            (resource.RLIMIT_CORE, 1),  # unlike 0, this also stops a dump to the machine's crash reporter
            (resource.RLIMIT_STACK, _STACK_BYTES),
            (resource.RLIMIT_NOFILE, _MOST_DESCRIPTORS),
            (resource.RLIMIT_FSIZE, int(self._limits["folder"])),
            (resource.RLIMIT_AS, int(self._limits["memory"])),
        ):
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most, most) if hard < 0 or most <= hard else (hard, hard))
        os.execve(command[0], command, {})

    def watch(self) -> None:
        """Return when the program has ended, or raise `OverLimit`."""
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        looked = time.monotonic()
        while self.status is None:
            thread, status = os.waitpid(-1, os.WNOHANG | _THREADS_TOO)
            if thread:
                self._handle(thread, status)
            for ready in select.select([woken, *self._kept], [], [], 0 if thread else _INTERVAL)[0]:
                os.read(woken, 4096) if ready == woken else self._read(ready)
            if self._output_bytes > self._limits["output"]:
                raise OverLimit("output")
            if self._usage and time.monotonic() - looked >= _INTERVAL:
                # If the warden itself has had to wait, it cannot tell for how much of that time the program slept.
                self._usage.check_time(min(time.monotonic() - looked, 2 * _INTERVAL))
                self._usage.check_memory()  # a stack grows without asking
                self._usage.check_folder()
                looked = time.monotonic()
        if self._usage:
            self._usage.check_folder()

    def _handle(self, thread: int, status: int) -> None:
        usage = self._usage
        if not os.WIFSTOPPED(status):
            self._traced.discard(thread)
            if thread == (usage.main if usage else self._bubblewrap):
                self.status = os.waitstatus_to_exitcode(status)
            elif thread == self._bubblewrap:  # killed from outside, and the program with it
                self.status = -signal.SIGKILL
            return
        is_new, event, number = thread not in self._traced, status >> 16, os.WSTOPSIG(status)
        self._traced.add(thread)
        request = _CONTINUE
        if usage is None:
            if event == _EXEC and thread != self._bubblewrap:
                self._usage = Usage(thread, self._limits)
        elif is_new:
            usage.add(thread)
        elif event in (_FORK, _VFORK, _CLONE):
            # The parent's stop may come before the child's, and it must not get ahead of the count.
            child = ctypes.c_ulong()
            if not _libc.ptrace(_EVENT_MESSAGE, thread, None, ctypes.byref(child)):
                usage.add(child.value)
        elif event == _SECCOMP and not usage.is_one_process:  # the kernel holds a single process to the limit
            request = _UNTIL_CALL_ENDS
        elif event == _EXEC or number == _CALL_ENDED:
            usage.check_memory()
        _libc.ptrace(request, thread, None, 0 if event or number == _CALL_ENDED else number)

    def _read(self, pipe: int) -> None:
        data = os.read(pipe, 2**16)
        self._kept[pipe] = (self._kept[pipe] + data)[:_KEPT_BYTES]
        self._output_bytes += len(data)

    def end(self) -> dict[str, str]:
        """Kill what is left and wait until it is gone. Return the start of the output, and the driver's report."""
        # A thread that calls exec takes its process's id, and its own is then free for a stranger.
        left = [each for each in self._traced if _is_ours(each)]
        try:
            while True:
                while left:
                    os.kill(left.pop(), signal.SIGKILL)
                thread, status = os.waitpid(-1, _THREADS_TOO)
                left += [thread] * os.WIFSTOPPED(status)
        except ChildProcessError:
            pass
        for pipe in select.select([*self._kept], [], [], 0)[0]:
            self._read(pipe)
        output, report = (self._kept[pipe].decode(errors="replace") for pipe in (self._output, self._report))
        return {"output": output, "report": report}


def _is_ours(thread: int) -> bool:
    try:
        os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | _THREADS_TOO)
    except ChildProcessError:
        return False
    return True


def main() -> None:
    settings = json.loads(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    _libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    if os.getppid() != settings["parent"]:
        return
    if os.readlink("/proc/self") != str(os.getpid()):
        sys.exit("/proc belongs to another namespace of processes")
    warden, limit = Warden(settings["limits"]), None
    try:
        warden.start(sys.argv[2:], bytes.fromhex(settings["seccomp"]))
        warden.watch()
    except OverLimit as over:
        limit = str(over)
    finally:
        written = warden.end()
    print(json.dumps({"status": warden.status, "limit": limit, **written}))


if __name__ == "__main__":
    main()
