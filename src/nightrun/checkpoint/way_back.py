"""A checkpoint that holds unaudited work is of use elsewhere only with an earlier one, from which to redo that work."""

from pathlib import Path

from nightrun.checkpoint.store import FORMAT
from nightrun.files import read_versioned


def step_to_redo_from(checkpoint: Path) -> int | None:
    """The last step up to which a whole checkpoint's work has passed an audit, or None if all of it has."""
    debts = read_versioned(checkpoint / "state.json", FORMAT).get("unaudited", {})
    return min((debt["since"] for debt in debts.values()), default=None)
