"""Packs preference pairs into samples of two rows, so that each example may be as long as a row.

A pair has one example in each row of its sample: the longer one in the row that has more room at that point.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

_MOST_TRIED = 64  # samples with room for a pair's longer example, beside the emptiest


def fit_pairs(lengths: list[list[int]], room: int) -> list[list[int]]:
    """Return each sample's pairs, in the order in which they went in. It is a best fit, from the longest down."""
    samples: list[list[int]] = []
    spaces: list[tuple[int, int, int]] = []  # ascending: the room in the emptier row, in the other, and the sample
    for pair in sorted(range(len(lengths)), key=lambda each: -max(lengths[each])):
        short, long = sorted(lengths[pair])
        first = bisect_left(spaces, (long, 0, 0))
        roomy = range(first, len(spaces))
        place = next((each for each in (*roomy[:_MOST_TRIED], *roomy[-1:]) if spaces[each][1] >= short), None)
        more, less, sample = (room, room, len(samples)) if place is None else spaces.pop(place)
        if place is None:
            samples.append([])
        samples[sample].append(pair)
        if min(left := (more - long, less - short)) > 0:
            insort(spaces, (max(left), min(left), sample))
    return samples


def rows_of_pairs(lengths: Sequence[int], room: int) -> tuple[list[int], list[int]]:
    """Return the examples of each row, by their places in `lengths`, which has a sample's examples pair by pair."""
    rows: tuple[list[int], list[int]] = [], []
    used = [0, 0]
    for first in range(0, len(lengths), 2):
        longer_first = sorted((first, first + 1), key=lambda each: -lengths[each])
        for row, example in zip(sorted((0, 1), key=used.__getitem__), longer_first, strict=True):
            rows[row].append(example)
            used[row] += min(lengths[example], room)
    return rows
