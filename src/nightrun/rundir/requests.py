"""How another command asks a live supervisor for something: it leaves a small file."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

from nightrun.errors import InputError
from nightrun.files import read_versioned, write_versioned
from nightrun.rundir.layout import RunDir

FORMAT = 1


def leave_request(run: RunDir, node: str, verb: str) -> Path:
    path = run.requests / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    while True:
        with suppress(FileExistsError):
            run.requests.mkdir()
        try:
            write_versioned(path, FORMAT, {"node": node, "verb": verb}, durable=False)
            return path
        except FileNotFoundError:
            if os.path.lexists(run.requests):  # otherwise a cleaner of empty folders came in between
                raise


def take_requests(run: RunDir) -> list[tuple[str, str]]:
    """Each request's node and verb, oldest first."""
    requests, paths = [], []
    with suppress(OSError):  # the folder may go while it is listed
        paths = sorted(run.requests.glob("*.json"))
    for path in paths:
        with suppress(OSError, ValueError, KeyError, InputError):
            content = read_versioned(path, FORMAT)
            requests.append((str(content["node"]), str(content["verb"])))
        path.unlink(missing_ok=True)
    return requests
