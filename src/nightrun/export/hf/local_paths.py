"""Keeps paths out of an export's settings. Libraries note in them where a model or a tokenizer was loaded from."""

import json
import re
from pathlib import Path
from typing import Any

_PATH = re.compile(r"(/[^/\n]+/|~\w*/|\.\.?/|[A-Za-z]:[/\\])[^\n]*")
_ORIGINS = ("_name_or_path", "name_or_path")
_TOKENS = ("_token", "_tokens", "_tokens_decoder")  # a token may look like anything


def remove_local_paths(folder: Path) -> None:
    for file in (folder / name for name in ("config.json", "generation_config.json", "tokenizer_config.json")):
        if file.exists() and (clean := _without_paths(content := json.loads(file.read_bytes()))) != content:
            file.write_text(json.dumps(clean, indent=2) + "\n")


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(each) for each in value if not _is_path(each)]
    if not isinstance(value, dict):
        return value
    return {
        key: each if key.endswith(_TOKENS) else _without_paths(each)
        for key, each in value.items()
        if key.endswith(_TOKENS) or not (key in _ORIGINS or _is_path(each))
    }


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.fullmatch(value))
