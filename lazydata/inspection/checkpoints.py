"""Finds loaders' states in a folder of `torch.distributed.checkpoint`, and unpickles nothing.

Each `.distcp` file is a run of zip archives as `torch.save` writes them: first one for each plain value, then one for
each tensor. An archive begins with a pickle, which for a loader is one string of JSON. Its opcodes are only listed.
"""

import json
import mmap
import pickletools
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from lazydata.base.errors import LazyDataError
from lazydata.plan.state import STATE_FILE, State, read_state

_MEMBER, _DIRECTORY, _END = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
_MEMBER_HEADER = struct.Struct("<26xHH")  # The lengths of the name and of the padding.
_END_RECORD = struct.Struct("<16xI2x")  # The offset of the directory.
_BEYOND_4_GB = 0xFFFFFFFF
_BOOKKEEPING = ("PROTO", "FRAME", "BINPUT", "LONG_BINPUT", "MEMOIZE", "STOP")
_STATE_KEYS = {"version", "order", "recipe", "lanes"}


def states_at(path: Path) -> list[State]:
    """Return the state in a JSON file or a Trainer's checkpoint, or the distinct ones in a distributed checkpoint."""
    if (path / STATE_FILE).exists() or not (files := sorted(path.glob("*.distcp"))):
        return [read_state(path)]
    try:
        metadata = b"".join(file.read_bytes() for file in path.glob("*.metadata"))
        # A checkpoint that was written over one of more ranks leaves some of the old files behind.
        texts = {text for file in files if file.name.encode() in metadata for text in _strings_in(file)}
    except OSError as error:
        raise LazyDataError(f"cannot read the checkpoint {path}: {error.strerror}; check its files") from None
    if not metadata:
        raise LazyDataError(f"{path} has no .metadata, so its saving did not finish; use an earlier checkpoint")
    if not (states := list(filter(None, map(_state_in, sorted(texts))))):
        raise LazyDataError(
            f"found no loader's state in {path}; save the loader itself, as in dcp.save({{'loader': loader}}, ...). If "
            "the checkpoint is compressed, restore a loader with dcp.load, and inspect its state_dict()"
        )
    return states


def _strings_in(path: Path) -> Iterator[str]:
    """Yield the plain values of a `.distcp` file that begin with a string. The file is read up to its first tensor."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        with suppress(ValueError, struct.error):  # The file is cut short or damaged from here on.
            while data[start : start + len(_MEMBER)] == _MEMBER:
                data.seek(start + _MEMBER_HEADER.size + sum(_MEMBER_HEADER.unpack_from(data, start)))
                opcodes = _opcodes(data)
                _, first = next(opcodes, ("", None))
                if isinstance(first, str):
                    # A tuple of tensors begins as a tensor does, but is a plain value.
                    if first.startswith("torch._") and [name for name, _ in deque(opcodes, 1)] == ["REDUCE"]:
                        return
                    yield first
                start = _end_of_archive(data, start)


def _opcodes(data: mmap.mmap) -> Iterator[tuple[str, Any]]:
    """Yield the name and argument of each opcode that builds something, in the pickle at the position of `data`."""
    for opcode, argument, _ in pickletools.genops(cast(IO[bytes], data)):
        if opcode.name not in _BOOKKEEPING:
            yield opcode.name, argument


def _end_of_archive(data: mmap.mmap, start: int) -> int:
    """Return where the archive at `start` ends. A value in it may hold another archive, whose end does not count."""
    end = start
    while (end := data.find(_END, end + 1)) >= 0:
        (offset,) = _END_RECORD.unpack_from(data, end)
        if offset == _BEYOND_4_GB or data[start + offset : start + offset + len(_DIRECTORY)] == _DIRECTORY:
            return end + _END_RECORD.size
    return len(data)


def _state_in(text: str) -> State | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict) and value.keys() >= _STATE_KEYS:
            return value
    return None
