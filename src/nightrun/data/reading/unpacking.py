"""A file's content, whichever way it is compressed. The first bytes tell, as names often lie."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import zstandard

from nightrun.errors import InputError

BLOCK_BYTES = 2**20
_ZSTD_INPUT_BYTES = 2**11  # its library cannot cap one call's output, which this keeps to 64 MiB at the worst
_ZSTD_WINDOW = 2**31  # `zstd --long=31`, as large dumps use


def _blocks_of(library: Any, packed: "_Source") -> Iterator[bytes]:
    with library.open(packed) as plain:
        yield from iter(partial(plain.read, BLOCK_BYTES), b"")
    if not packed.ended:  # bz2 and lzma stop in silence at a later stream that they cannot start
        raise OSError("what follows the end of a stream is not another stream")


def _zstd_blocks(packed: "_Source") -> Iterator[bytes]:
    """Frame by frame, because zstandard's own file takes a frame that is cut short for a whole one."""
    library, frame = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW), None
    while data := packed.read(_ZSTD_INPUT_BYTES):
        while data := data if frame else data.lstrip(b"\0"):
            frame = frame or library.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError


_COMPRESSIONS: list[tuple[bytes, str, Callable[["_Source"], Iterator[bytes]]]] = [
    (rb"\x1f\x8b", "gzip", partial(_blocks_of, gzip)),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "zstd", _zstd_blocks),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", "bzip2", partial(_blocks_of, bz2)),
    (rb"\xfd7zXZ\x00", "xz", partial(_blocks_of, lzma)),
]


def content_of(stored: io.BufferedReader, location: str) -> io.BufferedReader:
    """The file itself if it is not compressed."""
    content = stored
    for _ in range(2):  # a download tool may have compressed a compressed file
        head = content.peek()[:16]
        for signature, name, unpack in _COMPRESSIONS:
            if re.match(signature, head):
                content = io.BufferedReader(_Unpacked(unpack(_Source(content)), name, location), BLOCK_BYTES)
    return content


class _Source:
    """Compressed bytes, and whether the library has read to their end."""

    def __init__(self, packed: io.BufferedReader) -> None:
        self._packed, self.ended = packed, False

    def read(self, size: int) -> bytes:
        data = self._packed.read(size)
        self.ended = not data
        return data


class _Unpacked(io.RawIOBase):
    """A library's output as a file whose errors say which file is damaged."""

    def __init__(self, blocks: Iterator[bytes], compression: str, location: str) -> None:
        self._blocks, self._compression, self._location = blocks, compression, location
        self._held = bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            while len(self._held) < len(buffer) and (block := next(self._blocks, None)) is not None:
                self._held += block
        except EOFError:
            raise InputError(
                f"{self._location} is cut short: its {self._compression} stream does not end. Copy it again."
            ) from None
        except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            raise InputError(f"{self._location} is damaged ({self._compression}: {error}). Copy it again.") from error
        size = min(len(buffer), len(self._held))
        buffer[:size] = self._held[:size]
        del self._held[:size]
        return size
