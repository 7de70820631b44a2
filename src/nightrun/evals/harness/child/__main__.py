"""Answers each line of JSON on its input with one on its output, until the input ends."""

import json
import logging
import os
from functools import lru_cache
from typing import Any

from nightrun.errors import InputError
from nightrun.processes import die_with_parent


class _Warnings(logging.Handler):
    """Collects the first line of each warning that the harness logs."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage().strip().partition("\n")[0][:300]
        if "is not. using default" not in line:  # its own tasks, such as wikitext, rely on these defaults
            self.lines.append(line)


def main() -> None:
    die_with_parent()
    orders, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # tasks print

    from lm_eval import utils

    from nightrun.evals.harness.child.entry import Entry

    # The harness compiles a template anew for each use, which takes most of the time that it needs for prompts.
    utils.env.from_string = lru_cache(maxsize=1024)(utils.env.from_string)
    logging.getLogger("lm_eval").addHandler(warnings := _Warnings())
    entries: dict[int, Entry] = {}
    for line in orders:
        order, reply = json.loads(line), dict[str, Any]()
        entry = entries.setdefault(order["entry"], Entry())
        try:
            reply["result"] = getattr(entry, order["method"])(**order["arguments"])
        except InputError as error:
            reply["error"] = str(error)
        except Exception as error:  # a task is a program, and can fail in any way
            reply["error"] = f"The harness failed with {type(error).__name__}: {' '.join(str(error).split())[:600]}"
        print(json.dumps(reply | {"warnings": warnings.lines}, default=str), file=replies, flush=True)
        warnings.lines.clear()


if __name__ == "__main__":
    main()
