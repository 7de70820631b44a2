"""Gives the bucket the same set of checkpoints as the run directory."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightrun.checkpoint.remote import Bucket, Uploaded
from nightrun.checkpoint.retention import Retention, Version
from nightrun.checkpoint.store import Checkpoint, CheckpointStore, Damaged, folder_name, link_or_copy
from nightrun.course import Course


def kept_in_bucket(
    bucket: Bucket,
    uploaded: Sequence[Uploaded],
    store: CheckpointStore,
    retention: Retention,
    course: Course,
    safe_step: int,
    scratch: Path,
) -> list[Uploaded]:
    """What the bucket is to list: the first of `uploaded`, which is the run's newest, and then the others by step.

    A slow store skips checkpoints, so this uploads those of the store that are to last and are not there yet.
    """
    newest = uploaded[0]

    def is_earlier(version: Version) -> bool:  # or else a finished model that the run has gone back behind
        return version.step < newest.step or not course.holds(*version)

    there = {version: each for each in uploaded if is_earlier(version := Version(each.step, each.lineage))}
    here = {version: each for each in store.everything() if is_earlier(version := each.version(course))}
    first = Version(newest.step, newest.lineage)
    for version in sorted(retention.lasting({first, *there, *here}, course, safe_step) - {first, *there}):
        if copy := _whole_copy(here[version], scratch):
            there[version] = bucket.upload(copy, ())
    kept = retention.kept({first, *there}, course, safe_step) - {first}
    return [newest, *(there[version] for version in sorted(kept, reverse=True))]


def _whole_copy(checkpoint: Checkpoint, scratch: Path) -> Checkpoint | None:
    """Of hard links, which retention cannot take away."""
    shutil.rmtree(folder := scratch / "lasting", ignore_errors=True)
    copy = Checkpoint(folder / folder_name(checkpoint.step), checkpoint.step)
    with suppress(Damaged, FileNotFoundError, shutil.Error):
        shutil.copytree(checkpoint.folder, copy.folder, copy_function=link_or_copy)
        copy.verify()
        return copy
    return None
