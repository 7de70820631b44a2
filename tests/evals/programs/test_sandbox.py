"""Programs that go a little past each limit, in real sandboxes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers.harness import is_gone, wait_until

import nightrun
from nightrun.evals.programs.sandbox.launch import Limits, Sandbox, SandboxError
from nightrun.evals.programs.sandbox.warden import OverLimit, Usage

pytestmark = pytest.mark.usefixtures("bubblewrap")

MIB, NOBODY = 2**20, 65534
LIMITS = {"seconds": 5, "memory": 200 * MIB, "processes": 4, "folder": 4 * MIB, "output": MIB}
RUN = """
import json, sys
from nightrun.evals.programs.sandbox.launch import Limits, Sandbox
limits, programs = json.load(sys.stdin)
sandbox = Sandbox(Limits(**limits))
print(json.dumps({name: sandbox.run([("program", source)]) for name, source in programs.items()}))
"""
CHILDREN = "import subprocess\nfor _ in range({}): subprocess.Popen(['sleep', '60'])"
THREADS = "import threading, time\nfor _ in range({}): threading.Thread(target=time.sleep, args=[60]).start()"
TWO_HOLD_MEMORY = """
import os
(held, tell), (wait, _) = os.pipe(), os.pipe()
for _ in range(2):
    if not os.fork():
        data = b"1" * ({} * 2**20)
        os.write(tell, b"!")
        os.read(wait, 1)
    os.read(held, 1)
"""
WAITS = "import subprocess; subprocess.run(['sleep', '600'])"


def programs(folder, port):
    """Each program, and the results that it may have."""
    return {
        "right": ("assert sorted({3, 1}) == [1, 3]; print('hello')", "passed"),
        "wrong": ("assert 1 == 2", "raised AssertionError"),
        "exits": ("import sys; sys.exit(0)", "exited early"),
        "says so and exits": ("import os; print('passed', flush=True); os._exit(0)", "exited early"),
        "crashes": ("import os; os.abort()", "crashed"),
        "reads input": ("input()", "raised EOFError"),
        "has a demo": ("if __name__ == '__main__': input()", "passed"),
        "uses libraries": ("import asyncio, decimal, hashlib, zlib; asyncio.run(asyncio.sleep(0))", "passed"),
        "starts three processes": (CHILDREN.format(3), "passed"),
        "starts six": (CHILDREN.format(6), "processes limit"),
        "starts six in turn": ("import os\nfor _ in range(6): assert not os.system('true')", "passed"),
        "starts eight threads": (THREADS.format(8), "passed"),
        "starts eighteen": (f"import threading; threading.stack_size(2**18)\n{THREADS.format(18)}", "processes limit"),
        "takes some memory": ("data = b'1' * (120 * 2**20)", "passed"),
        "takes too much": ("data = b'1' * (210 * 2**20)", "memory limit"),
        "takes some in two processes": (TWO_HOLD_MEMORY.format(20), "passed"),
        "takes too much in two": (TWO_HOLD_MEMORY.format(105), "memory limit"),
        "writes in its folder": ("open('notes', 'x').write('1' * 2**20); open('/dev/null', 'w').write('1')", "passed"),
        "has a new folder": ("import os; assert not os.listdir()", "passed"),
        "fills its folder": ("for name in 'abcde': open(name, 'w').write('1' * 2**20)", "folder limit"),
        "prints too much": ("print('1' * 2**21)", "output limit"),
        "writes outside": (f"open('{folder}/new', 'w')", "raised FileNotFoundError"),
        "reads outside": (f"open('{folder}/own.txt')", "raised FileNotFoundError"),
        "writes beside its folder": ("open('/notes', 'w')", "raised OSError"),
        "connects": (f"import socket; socket.create_connection(('127.0.0.1', {port}))", "raised PermissionError"),
        "sees no variable": ("import os; assert 'OF_THE_USER' not in os.environ", "passed"),
        "sees no home": (
            "import os; assert not {'home', 'root', 'proc', 'sys', 'opt', 'var'} & set(os.listdir('/'))",
            "passed",
        ),
        "sees no package": ("import pytest", "raised ModuleNotFoundError"),
        "has no terminal": ("import os; assert not any(map(os.isatty, range(128)))", "passed"),
        "has only its own descriptors": (
            "import os; assert [each for each in range(3, 128) if os.path.isfile(each)] == []",
            "passed",
        ),
    }


@pytest.fixture
def folder():
    """A folder that every user may use, with a copy of the sandbox's source, which needs no library."""
    with tempfile.TemporaryDirectory() as name:
        source, copy = Path(nightrun.__file__).parent, Path(name) / "nightrun"
        shutil.copytree(source / "evals/programs/sandbox", copy / "evals/programs/sandbox")
        for file in ("errors.py", "privacy.py"):
            shutil.copy(source / file, copy)
        (copy / "__init__.py").touch()
        (Path(name) / "own.txt").write_text("mine")
        for each in (Path(name), *Path(name).rglob("*")):
            each.chmod(0o777)
        yield Path(name)


@pytest.fixture(scope="module")
def sandbox(bubblewrap):
    return Sandbox(Limits(seconds=600))


def as_nobody():
    python = "/usr/bin/python3"
    if os.geteuid() or not os.path.exists(python):
        pytest.skip("needs root, and a Python that any user may run")
    if subprocess.run([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]).returncode:
        pytest.skip("the system's Python is too old")
    return python, {"user": NOBODY, "group": NOBODY, "extra_groups": []}


@pytest.mark.parametrize("user", ["this", "nobody"])
def test_a_program_past_a_limit_fails_alone_and_harms_nothing(folder, user, need_bubblewrap):
    python, identity = as_nobody() if user == "nobody" else (sys.executable, {})
    need_bubblewrap(**identity)
    with socket.create_server(("127.0.0.1", 0)) as server, open(folder / "own.txt") as inherited:
        cases = programs(folder, server.getsockname()[1])
        done = subprocess.run(
            [python, "-B", "-c", RUN],
            input=json.dumps([LIMITS, {name: source for name, (source, _) in cases.items()}]),
            env=os.environ | {"PYTHONPATH": str(folder), "OF_THE_USER": "1"},
            pass_fds=[inherited.fileno()],
            cwd=folder,
            capture_output=True,
            text=True,
            **identity,
        )
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == {name: result for name, (_, result) in cases.items()}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert sorted(each.name for each in folder.iterdir()) == ["nightrun", "own.txt"]


def test_time_is_counted_running_or_asleep_and_in_every_process():
    brief = Sandbox(Limits(seconds=0.5))
    in_a_child = "import os\nif os.fork(): os.wait()\nelse:\n    while True: pass"
    for source in ("while True: pass", "import time; time.sleep(600)", in_a_child):
        assert brief.run([("program", source)]) == "time limit"


def test_waiting_for_a_core_is_not_counted():
    # A thread that looks at itself is ready to run. However long that lasts, only its processor time counts.
    usage = Usage(threading.get_native_id(), {"seconds": time.thread_time() + 1000})
    usage.check_time(passed=10**6)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as asleep:
        wait_until(lambda: psutil.Process(asleep.pid).status() == psutil.STATUS_SLEEPING)
        with pytest.raises(OverLimit, match="time"):
            Usage(asleep.pid, {"seconds": 1000}).check_time(passed=10**6)


def test_numpy_and_a_pool_work_and_chance_is_the_same_each_time(sandbox):
    source = """
import multiprocessing, random, numpy
assert numpy.linalg.det(numpy.eye(3)) == 1 and random.random() == 0.8444218515250481
with multiprocessing.get_context("fork").Pool() as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
"""
    assert sandbox.run([("program", source), ("a long part", "#" * 300_000)]) == "passed"


def named_below(process, name):
    with suppress(psutil.NoSuchProcess):
        return [each for each in process.children(recursive=True) if each.name() == name]


def test_a_program_that_the_machine_kills_is_run_again(sandbox):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(sandbox.run, [("program", WAITS)])
        (first,) = wait_until(lambda: named_below(psutil.Process(), "sleep"))
        first.parent().kill()
        (second,) = wait_until(lambda: {*(named_below(psutil.Process(), "sleep") or ())} - {first})
        second.terminate()
        assert result.result() == "passed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_nothing_outlives_an_interrupt_or_a_kill(number):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + RUN
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as caller:
        caller.stdin.write(json.dumps([{"seconds": 600}, {"waits": WAITS}]).encode())
        caller.stdin.close()
        wait_until(lambda: named_below(psutil.Process(caller.pid), "sleep"))
        below = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(number)
    assert len(below) == 5  # the warden, bubblewrap's two, Python and sleep
    wait_until(lambda: all(map(is_gone, below)))


def stand_in(folder, monkeypatch, script):
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_a_sandbox_that_does_not_start_is_an_error_with_its_fix(tmp_path, monkeypatch, bubblewrap):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        Sandbox(Limits())
    stand_in(tmp_path, monkeypatch, f'exec {bubblewrap} "$@"')
    at_first = Sandbox(Limits())
    stand_in(tmp_path, monkeypatch, "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    with pytest.raises(SandboxError, match=r"Permission denied.*AppArmor"):
        at_first.run([("program", "pass")])
    stand_in(tmp_path, monkeypatch, "exit 0")
    with pytest.raises(SandboxError, match="without a word"):
        Sandbox(Limits())


def test_the_folder_is_bounded_with_a_bubblewrap_that_cannot_size_it(tmp_path, monkeypatch, bubblewrap):
    stand_in(tmp_path, monkeypatch, f'[ "$1" = --help ] || exec {bubblewrap} "$@"')
    source, result = programs(tmp_path, 0)["fills its folder"]
    assert Sandbox(Limits(**LIMITS)).run([("program", source)]) == result
