"""Finds a `nightrun train` that is still preparing its data, and has not made its run directory yet."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

_LARGEST_CONFIG = 1 << 20


def command_starting(run_dir: Path) -> psutil.Process | None:
    """One of this user's, on this machine."""
    for process in psutil.process_iter(["cmdline", "uids"]):
        words, uids = process.info["cmdline"] or [], process.info["uids"]
        start = next((at for at, word in enumerate(words) if os.path.basename(word) == "nightrun"), len(words))
        if words[start + 1 : start + 2] == ["train"] and uids and uids.real == os.getuid():
            with suppress(psutil.Error, OSError, ValueError, RecursionError, yaml.YAMLError):
                folder = Path(process.cwd())
                named = _run_dir_of([word for word in words[start + 2 :] if not word.startswith("--")], folder)
                if named and os.path.realpath(folder / os.path.expanduser(named)) == os.path.realpath(run_dir):
                    return process
    return None


def _run_dir_of(arguments: list[str], folder: Path) -> str | None:
    if given := [word.removeprefix("run_dir=") for word in arguments if word.startswith("run_dir=")]:
        return given[-1]
    if not (arguments and (config := folder / arguments[0]).is_file() and config.stat().st_size <= _LARGEST_CONFIG):
        return None
    content = yaml.safe_load(config.read_bytes())
    return str(content["run_dir"]) if isinstance(content, dict) and "run_dir" in content else None


def is_at_work(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
