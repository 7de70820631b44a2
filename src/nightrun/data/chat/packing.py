"""Packs a chat source's examples into samples, and reads a sample by its number.

Any change to which examples share a sample changes the weights of every run on chat data.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightrun.config.data import DataConfig
from nightrun.data.cache.files import cache_folder, digest_of, read_checked, write_checked
from nightrun.data.chat.marks import IGNORED, LAST, TRAINED, bare, labels
from nightrun.data.chat.pair_packing import fit_pairs
from nightrun.data.corpus import LongExamples, Packing, PreparedSource
from nightrun.data.tokenizers.tokenizer import Ids
from nightrun.errors import InputError

PACKING_FORMAT = 2
WINDOW = 8192  # examples that are packed together: enough to fill samples, and near the order of the files
_BLOCK_TOKENS = 2**22

Numbers = NDArray[np.int64]
Read = Callable[[Ids, PreparedSource, int], None]

MOST_DROPPED = 0.05  # the share of examples that may be too long; a single one never stops a run


class Counts(NamedTuple):
    """The number of samples in each split, and totals over both splits. A preference pair counts as one example."""

    training: int
    validation: int
    examples: int
    cut: int  # examples that were kept but lost their end
    dropped: int  # further examples that are too long, or have no target left after the cut
    first_dropped: int  # its number in the source, from 1
    longest: int  # tokens in the longest example, before any cut
    tokens: int
    targets: int


class PackedSamples(NamedTuple):
    """Sample `i` holds the examples from `firsts[i]` up to `firsts[i + 1]`. The validation samples come last."""

    counts: Counts
    firsts: Numbers
    starts: Numbers
    lengths: Numbers

    def examples(self, sample: int) -> Iterator[tuple[int, int]]:
        """Yield each example's first token and length. An example that is alone may have `seq_len` + 1 tokens."""
        own = slice(self.firsts[sample], self.firsts[sample + 1])
        return zip(self.starts[own].tolist(), self.lengths[own].tolist(), strict=True)


def load_or_pack(
    path: Path,
    source: PreparedSource,
    read: Read,
    *,
    seq_len: int,
    holdout: float,
    pack: bool,
    long_examples: LongExamples,
) -> PackedSamples:
    """Load the packing from `path`, or compute it in one pass over the source and store it there."""
    if rows := _load(path):
        return rows
    # Each row of these is an example, or the two of a pair, which are kept or dropped together.
    starts, lengths, targets = (each.reshape(-1, 1 + source.is_paired) for each in _measure(source, read, seq_len))
    is_long = lengths.max(1) > seq_len + 1
    is_kept = targets.all(1) & ~(is_long & (long_examples == "drop"))
    kept, dropped = np.flatnonzero(is_kept), np.flatnonzero(~is_kept)
    slots = np.minimum(lengths, seq_len)
    # Unlike for plain text, the holdout may be empty: each example of a small file may be a fact to learn.
    parts = np.split(kept, [max(1, len(kept) - round(len(kept) * holdout))])
    packed = [_packed(part, slots, seq_len) if pack else (part, np.ones_like(part)) for part in parts]
    order, sizes = (np.concatenate(column) for column in zip(*packed, strict=True))
    counts = Counts(
        training=len(packed[0][1]),
        validation=len(packed[1][1]),
        examples=len(kept),
        cut=int(is_long[kept].sum()),
        dropped=len(dropped),
        first_dropped=int(dropped[0]) + 1 if len(dropped) else 0,
        longest=int(lengths.max()),
        tokens=int(slots[kept].sum()),
        targets=int(targets[kept].sum()),
    )
    firsts = np.append(0, np.cumsum(sizes)) * lengths.shape[1]
    rows = PackedSamples(counts, firsts, starts[order].ravel(), np.minimum(lengths[order], seq_len + 1).ravel())
    with suppress(OSError):  # it only saves time
        write_checked(path, np.concatenate(rows, dtype="<i8").tobytes())
    return rows


def _load(path: Path) -> PackedSamples | None:
    if (content := read_checked(path)) is None:
        return None
    head, rest = np.split(np.frombuffer(content, "<i8"), [len(Counts._fields)])
    counts = Counts(*head.tolist())
    firsts, rest = np.split(rest, [counts.training + counts.validation + 1])
    return PackedSamples(counts, firsts, *np.split(rest, 2))


def _measure(source: PreparedSource, read: Read, seq_len: int) -> tuple[Numbers, Numbers, Numbers]:
    """Return each example's first token, its length, and its number of targets in the first `seq_len` + 1 tokens."""
    ends, run_edges, was_trained = [], [], False
    for first in range(0, source.tokens, _BLOCK_TOKENS):
        block = np.empty(min(_BLOCK_TOKENS, source.tokens - first), np.uint32)
        read(block, source, first)
        trained = (block & TRAINED) != 0
        ends.append(first + 1 + np.flatnonzero(block & LAST))
        run_edges.append(first + np.flatnonzero(np.diff(trained, prepend=was_trained)))
        was_trained = trained[-1]
    bounds = np.concatenate([[0], *ends])
    starts, lengths = bounds[:-1], np.diff(bounds)
    # Runs of targets start and end by turns. None spans two examples, as an example's first token is no target.
    begins, stops = np.concatenate([*run_edges, np.full(int(was_trained), source.tokens)]).reshape(-1, 2).T
    owners = np.searchsorted(starts, begins, side="right") - 1
    within = np.maximum(np.minimum(stops, starts[owners] + seq_len + 1) - begins, 0)
    return starts, lengths, np.bincount(owners, within, len(starts)).astype(np.int64)


def _packed(examples: Numbers, slots: Numbers, seq_len: int) -> tuple[Numbers, Numbers]:
    """Return the examples in the order of their samples, and how many each sample has."""
    order = [examples[:0]]
    sizes: list[int] = []
    for window in np.array_split(examples, max(1, len(examples) // WINDOW)):
        if slots.shape[1] == 2:
            samples = sorted(fit_pairs(slots[window].tolist(), seq_len), key=min)
        else:
            samples = sorted(map(sorted, _best_fit(slots[window, 0].tolist(), seq_len)))
        order.append(window[list(chain.from_iterable(samples))])
        sizes += map(len, samples)
    return np.concatenate(order), np.array(sizes, np.int64)


def _best_fit(lengths: list[int], room: int) -> list[list[int]]:
    """Pack by best fit: from the longest down, each example goes into the sample where it leaves the least room."""
    samples: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # ascending: the room that is left, and in which sample
    for example in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect_left(spaces, (lengths[example], 0))
        left, sample = spaces.pop(place) if place < len(spaces) else (room, len(samples))
        if sample == len(samples):
            samples.append([])
        samples[sample].append(example)
        insort(spaces, (left - lengths[example], sample))
    return samples


def pack_source(source: PreparedSource, config: DataConfig, seq_len: int, read: Read) -> Packing:
    """Pack a chat source for a run, and refuse it if too many of its examples do not fit `data.seq_len`."""
    settings: dict[str, Any] = {"seq_len": seq_len, **config.model_dump(include={"holdout", "pack", "long_examples"})}
    path = cache_folder(config.cache_dir) / f"{digest_of(PACKING_FORMAT, source.digest, sorted(settings.items()))}.rows"
    counts = load_or_pack(path, source, read, **settings).counts
    total, examples = counts.examples + counts.dropped, "pairs" if source.is_paired else "examples"
    if config.long_examples == "drop" and (not counts.examples or counts.dropped > max(1, MOST_DROPPED * total)):
        raise InputError(
            f"{counts.dropped:,} of its {total:,} {examples} are longer than data.seq_len ({seq_len:,}), which is too "
            f"many to leave out (the first is number {counts.first_dropped:,}). Raise data.seq_len; the longest "
            f"has {counts.longest:,} tokens. Or remove them, or set `data.long_examples: cut` to train on their starts."
        )
    if not counts.examples:
        raise InputError(
            f"No target is left to train on: in each of its {examples} ({counts.dropped:,}) the first answer starts "
            f"after data.seq_len ({seq_len:,}) tokens. Raise data.seq_len; the longest example has {counts.longest:,}."
        )
    return Packing(path=str(path), **settings, **counts._asdict(), paired=source.is_paired)


def read_row(
    examples: Iterable[tuple[int, int]],
    read: Read,
    source: PreparedSource,
    out: tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]],
) -> None:
    """Fill one row each of inputs, targets and documents. Padding has the end token's id and no target."""
    inputs, targets, documents = out
    inputs[:], targets[:], at = source.end_id, IGNORED, 0
    for number, (start, length) in enumerate(examples):
        marked, taken = np.empty(length, np.uint32), min(length, len(inputs))
        read(marked, source, start)
        inputs[at : at + taken], targets[at : at + length - 1] = bare(marked[:taken]), labels(marked[1:])
        documents[at : at + taken], documents[at + taken :] = number, number + 1
        at += taken
