"""Local paths and fsspec URLs alike: opening them, and outlasting a store that fails for a while."""

import errno
import os
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from nightrun.errors import InputError, NightrunError, RunFailed

T = TypeVar("T")

CONNECT_SECONDS = 10
SILENCE_SECONDS = 30  # a transfer that moves no byte for this long is tried again
START_PATIENCE = 60.0  # somebody is watching a command start, and a mistyped endpoint looks like an outage
RUN_PATIENCE = 3600.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 15.0

_URL = re.compile(r"(\w+::)*([a-zA-Z][\w+.-]*)://")
_INSTALL = {"s3": "'nightrun[s3]'", "s3a": "'nightrun[s3]'", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_INSTALL |= {"abfs": "adlfs", "http": "aiohttp requests", "https": "aiohttp requests"}
_NO_LOGIN = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GatedRepoError")
_NOT_THERE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LOCAL_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class StorageAway(RunFailed):
    """A store failed for longer than we were prepared to wait."""


class LoginRefused(InputError):
    """A store, or the local file system, does not let us in."""


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def bare_path(location: str) -> str:
    """To take names from: without a URL's login and query, which may be a signature. In an archive, the file's own."""
    if not is_url(location):
        return location
    path = location.partition("::")[0].partition("://")[2]
    return re.sub(r"^[^/]*@", "", path.partition("?")[0] if location.startswith("http") else path)


def join(location: str, *names: str) -> str:
    return "/".join([location.rstrip("/"), *names])


def open_url(location: str) -> tuple[Any, str]:
    """The fsspec file system of a URL or a local path, and the path within it. Nothing is contacted yet."""
    import fsspec

    match = _URL.match(location)
    protocol = match[2] if match else "file"
    try:
        filesystem, path = fsspec.core.url_to_fs(os.path.expanduser(location), **_options(protocol))
    except ImportError as error:
        advice = f"Run: pip install {_INSTALL[protocol]}" if protocol in _INSTALL else f"{error}."
        raise InputError(f"{location} needs a package that is not installed. {advice}") from error
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot open {location}: {error}. Use a local path or a URL such as s3://bucket/folder."
        ) from error
    return filesystem, path


def _options(protocol: str) -> dict[str, Any]:
    if protocol not in ("s3", "s3a"):
        return {}
    import fsspec

    # `retry` does the waiting. A remembered listing would hide what other machines write.
    client = {"connect_timeout": CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS, "retries": {"total_max_attempts": 1}}
    own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"use_listings_cache": False, "config_kwargs": client | own}


def retry(
    action: Callable[[], T],
    location: str,
    *,
    patience: float | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> T:
    """Repeat `action`, with growing pauses, until it works or `patience` seconds have passed (`StorageAway`).

    What waiting cannot mend is raised at once: a missing file, a full disk, `LoginRefused` and our other errors.
    """
    patience = START_PATIENCE if patience is None else patience
    began, longest = time.monotonic(), FIRST_PAUSE
    while True:
        try:
            return action()
        except (NightrunError, MemoryError, *_NOT_THERE):
            raise
        except Exception as error:  # each store's client has classes of its own
            if isinstance(error, OSError) and error.errno in _LOCAL_TROUBLE:
                raise
            if _is_refusal(error):
                raise LoginRefused(
                    f"Access to {location} was refused ({reason(error)}). {_advice(location)}"
                ) from error
            if (waited := time.monotonic() - began) >= patience:
                raise StorageAway(
                    f"{location} has been out of reach for {waited:,.0f} s ({reason(error)}). "
                    "Check the address and the network, then run the same command again."
                ) from error
        pause(random.uniform(longest / 2, longest))  # so that a cluster's workers do not all return together
        longest = min(2 * longest, LONGEST_PAUSE)


def read_once(location: str, start: int | None = None, end: int | None = None) -> bytes:
    """A whole file, or a range of its bytes, in one request."""
    if not is_url(location):
        with open(os.path.expanduser(location), "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))
    filesystem, path = open_url(location)
    content: bytes = filesystem.cat_file(path, start=start, end=end)
    return content


def read_bytes(location: str, start: int | None = None, end: int | None = None) -> bytes:
    """`read_once`, tried again through a short outage."""
    return retry(lambda: read_once(location, start, end), location)


def run_in_thread(action: Callable[[], T], outcome: Future[T], name: str) -> None:
    """Not in an executor, whose threads hold up the process's exit for a request that never returns."""

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, PermissionError) or type(error).__name__ in _NO_LOGIN or status in (401, 403)


def reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _advice(location: str) -> str:
    if location.startswith(("s3://", "s3a://")):
        return (
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, FSSPEC_S3_ANON=true."
        )
    if location.startswith("hf://"):
        return "Set HF_TOKEN to a token that may read it."
    return "Check the login for that store." if is_url(location) else "Check its permissions."
