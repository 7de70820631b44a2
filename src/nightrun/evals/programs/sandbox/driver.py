"""The script inside a sandbox. It runs each part of a job in one module, and then reports how that ended.

A pass is the job's random token on a descriptor of its own, so no exit status or printed text can stand for it.
"""

import json
import os
import random
import sys
from types import ModuleType


def main() -> None:
    job, report, pid = json.load(sys.stdin), int(sys.argv.pop()), os.getpid()
    write, leave, own_pid = os.write, os._exit, os.getpid  # the program may replace what is in `os`
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A verdict must be the same each time and on each machine. Some of HumanEval's tests draw random inputs.
    random.seed(0)
    vars(os).update(cpu_count=lambda: 2, process_cpu_count=lambda: 2)
    if sys.version_info >= (3, 14):  # whose own way of starting a pool needs a socket
        import multiprocessing

        multiprocessing.set_start_method("fork")
    # It is not `__main__`, so a program's own demonstration does not run.
    module = sys.modules["program"] = ModuleType("program")
    write(report, b"started\n")
    try:
        for name, source in job["parts"]:
            exec(compile(source, name, "exec"), vars(module))
        ending = job["token"]
    except BaseException as error:
        ending = type(error).__name__
    if own_pid() == pid:  # a forked copy also comes this way
        write(report, ending.encode() + b"\n")
    leave(0)


if __name__ == "__main__":
    main()
