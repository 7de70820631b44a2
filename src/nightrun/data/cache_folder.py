"""Where the cache is."""

import os
from pathlib import Path


def cache_folder(configured: str | None) -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nightrun")
    return Path(os.path.expanduser(configured or os.environ.get("NIGHTRUN_CACHE") or default)).resolve() / "tokens"
