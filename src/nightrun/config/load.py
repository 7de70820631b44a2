"""From a YAML file or a run directory, and `KEY=VALUE` overrides, to a `Config`."""

from collections.abc import Sequence
from pathlib import Path

from nightrun.config.of_run import config_for_anywhere, run_named_by
from nightrun.config.parsing import (
    MAX_BYTES,
    MAX_DEPTH,
    apply_override,
    config_from,
    dump_config,
    read_content,
    with_overrides,
)
from nightrun.config.schema import Config

__all__ = ["MAX_BYTES", "MAX_DEPTH", "apply_override", "config_from", "dump_config", "load_config"]


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A run's own config.yaml means the folder that it lies in, whatever its `run_dir` says."""
    if run := run_named_by(path):
        return config_for_anywhere(path, run, overrides)
    return with_overrides(*read_content(Path(path)), Path(path), overrides)
