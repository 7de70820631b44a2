"""Where the tokens of a plain MDS shard lie in its file, so that any stretch of them can be read in place."""

from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nightrun.data import mds
from nightrun.data.verified_file import BLOCK_BYTES, VerifiedFile


class Layout:
    """Reads any stretch of a shard's tokens from its file."""

    def __init__(self, spans: mds.TokenSpans) -> None:
        self.dtype, self.tokens = spans.dtype, int(spans.lengths.sum())
        self._unsigned = np.dtype(f"<u{self.dtype.itemsize}")  # in which a negative id is at least `id_limit`
        self.id_limit = int(np.iinfo(self.dtype).max) + 1
        self._even = np.ptp(spans.lengths) == 0 and len(np.unique(np.diff(spans.starts))) == 1 and self.tokens
        # Samples of one length are the rule, and need no table.
        self._starts = spans.starts[:2].tolist() if self._even else spans.starts.data
        self._firsts = [0, int(spans.lengths[0])] if self._even else np.append(0, np.cumsum(spans.lengths)).data

    def read(self, file: VerifiedFile, offset: int, count: int) -> NDArray[np.unsignedinteger[Any]]:
        starts, firsts, width = self._starts, self._firsts, self.dtype.itemsize
        pieces, size = [], count * width
        while count:
            if self._even:
                sample, skipped = divmod(offset, firsts[1])
                start, length = starts[0] + sample * (starts[1] - starts[0]), firsts[1]
            else:
                sample = bisect_right(firsts, offset) - 1
                start, skipped, length = starts[sample], offset - firsts[sample], firsts[sample + 1] - firsts[sample]
            taken = min(count, length - skipped)
            pieces.append((start + skipped * width, taken * width))
            offset, count = offset + taken, count - taken
        first, end = pieces[0][0], sum(pieces[-1])
        if end - first > size + len(pieces) * BLOCK_BYTES:  # large columns lie between the pieces
            return np.frombuffer(b"".join([file.read(*piece) for piece in pieces]), self._unsigned)
        span = file.read(first, end - first)
        return np.frombuffer(b"".join([span[at - first : at - first + n] for at, n in pieces]), self._unsigned)


def layout_of(file: VerifiedFile, column: mds.Column) -> Layout:
    """From the table of offsets if that is enough: the samples' own headers lie all over the file."""
    samples = int.from_bytes(file.read(0, 4), "little")
    offsets = mds.sample_offsets(file.read(0, min(file.size, mds.offsets_end(samples))), file.size)
    lengths = mds.lengths_by_size(np.diff(offsets), column) if len(column.sizes) == 1 else None
    if lengths is None or not _is_flat(file, int(offsets[0]), column):
        return Layout(mds.token_spans(file.read(0, file.size), column))
    dtype = np.dtype(column.encoding.partition(":")[2] or "int64").newbyteorder("<")
    return Layout(mds.TokenSpans(dtype, offsets[1:] - lengths * dtype.itemsize, lengths))


def _is_flat(file: VerifiedFile, sample_start: int, column: mds.Column) -> bool:
    """A tokenizer returns an array of one row, whose longer header would pass for tokens of two bytes."""
    return column.encoding == "bytes" or file.read(sample_start + 4, 1)[0] >> 2 == 1
