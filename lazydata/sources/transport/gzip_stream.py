"""Decompresses gzip with ISA-L, which is about three times as fast as zlib."""

import io
import re
import sys
from functools import partial
from itertools import chain

import pyarrow as pa
from isal import igzip_lib

from lazydata.sources.base.session import KB, MB

# ISA-L does not check the flags that the format reserves, so those must be clear.
_GZIP_HEADER = re.compile(rb"\x1f\x8b\x08[\x00-\x1f]")
_HEADER_BYTES = KB
_LEAST_INPUT, _MOST_INPUT = 64 * KB, 256 * KB
# Each member takes a few steps of Python, so Arrow is the faster where they are smaller than this on average.
_SMALL_MEMBER_BYTES, _FEW_MEMBERS = 4 * KB, 64


class GzipStream(io.RawIOBase):
    """The decompressed bytes of `stored`, a seekable file of `stored_size` bytes, which is closed with this stream.

    ISA-L reads only sound gzip members, and zeros after the last. At anything else, such as a zlib stream or damage,
    Arrow's decoder takes over from the start of that member, and so gives every error. A paused stream holds under
    400 KB, or up to 1 MB more near the end of the file.
    """

    def __init__(self, stored: pa.NativeFile, stored_size: int) -> None:
        self._stored, self._stored_size = stored, stored_size
        self._decoder: igzip_lib.IgzipDecompressor | None = None
        self._arrow_decoder: pa.NativeFile | None = None
        self._members = 0
        self._member_start = 0  # This is a position in the stored file.
        self._member_bytes = 0  # This much has been decompressed of the present member.
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Return `size` bytes, or fewer only at the end. A negative size asks for all the rest."""
        missing = size if size >= 0 else sys.maxsize
        parts: list[bytes | memoryview] = []
        while missing and (part := self._next_part(min(missing, 8 * MB))):
            parts.append(part)
            missing -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        self._decoder = self._arrow_decoder = None
        self._stored.close()
        super().close()

    def _next_part(self, size: int) -> bytes | memoryview:
        """Return up to `size` bytes, and none only at the end."""
        if not self._unread:
            data = self._decompress(size)
            if len(data) <= size:
                return data
            self._unread = memoryview(data)
        part, self._unread = self._unread[:size], self._unread[size:] or memoryview(b"")
        return part

    def _decompress(self, size: int) -> bytes:
        """Return the next bytes, about `size` of them, from whichever decoder can give them."""
        while self._arrow_decoder is None:
            try:
                data = self._decompress_with_isal(size)
            except igzip_lib.IsalError:  # type: ignore[misc]  # Its stub declares an instance.
                data = None
            if data is None:
                self._hand_over_to_arrow()
            elif data:
                self._member_bytes += len(data)
                return data
        return self._arrow_decoder.read(size)

    def _decompress_with_isal(self, size: int) -> bytes | None:
        """Take one step, which may give no bytes. Return None if ISA-L has no more to give."""
        data, is_at_end = b"", False
        if self._decoder is None or self._decoder.eof:
            data = self._begin_member(self._decoder.unused_data if self._decoder else b"")
            if self._members > 1 and data[:1] == b"\0" and self._is_padding(data):
                self._arrow_decoder = pa.BufferReader(b"")
                return b""
            has_small_members = self._members > _FEW_MEMBERS + self._member_start // _SMALL_MEMBER_BYTES
            if has_small_members or not _GZIP_HEADER.match(data):
                return None
            self._decoder = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        elif self._decoder.needs_input:
            data = self._stored.read(min(max(size, _LEAST_INPUT), _MOST_INPUT))
            is_at_end = not data
        # A format may stop just before the end, as Arrow's does at its footer. The checksum is to be tested even so.
        is_near_end = self._stored.tell() + _LEAST_INPUT >= self._stored_size
        decompressed = self._decoder.decompress(data, size + MB if is_near_end else size)
        return None if is_at_end and not (decompressed or self._decoder.eof) else decompressed

    def _begin_member(self, unused: bytes) -> bytes:
        """Note the start of a member, and return its first stored bytes, given those that the last one left over."""
        self._members += 1
        self._member_start, self._member_bytes = self._stored.tell() - len(unused), 0
        # ISA-L can refuse a header that comes in two parts.
        return unused if len(unused) >= _HEADER_BYTES else unused + self._stored.read(_LEAST_INPUT)

    def _is_padding(self, data: bytes) -> bool:
        """Return whether `data` and the rest of the file are zeros, as when it was written to a device in blocks."""
        return not any(part.strip(b"\0") for part in chain([data], iter(partial(self._stored.read, _MOST_INPUT), b"")))

    def _hand_over_to_arrow(self) -> None:
        """Start Arrow's decoder at the present member, and bring it to where ISA-L has stopped."""
        self._stored.seek(self._member_start)
        self._decoder, self._arrow_decoder = None, pa.CompressedInputStream(self._stored, "gzip")
        for position in range(0, self._member_bytes, MB):
            self._arrow_decoder.read(min(MB, self._member_bytes - position))
