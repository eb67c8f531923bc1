"""The limits on one document, which every format enforces before it takes the memory or the stack."""

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel
from lazydata.sources.base.session import MB

MAX_DOCUMENT_BYTES = 256 * MB
MAX_NESTING = 100
TOO_LARGE = f"the document is over the limit of {MAX_DOCUMENT_BYTES // MB} MB; split it up, or check the file's format"
TOO_DEEP = f"the document is nested more deeply than the limit of {MAX_NESTING} levels; flatten or remove it"

_NEWLINE, _RETURN, _QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'\n\r"\\{}'
_SQUARE_TO_CURLY = 0x20


def is_too_deep(json_text: bytes) -> bool:
    """Return whether JSON values nest beyond the limit. Ask before Arrow parses them: it would overflow the stack."""
    data = np.frombuffer(json_text, np.uint8)
    opens = data | _SQUARE_TO_CURLY == _OPEN
    if np.count_nonzero(opens) <= MAX_NESTING:
        return False
    return _may_nest_beyond(data, opens, MAX_NESTING) and _nests_beyond(data, MAX_NESTING)


@kernel
def _may_nest_beyond(data: NDArray[np.uint8], opens: NDArray[np.bool_], limit: int) -> bool:
    """Return whether some row has more opening brackets than `limit`. This is much quicker than following the strings.

    A bracket straight after a closing brace and a line break is at the top level, or else the parser stops there.
    """
    words = opens[: len(opens) // 8 * 8].view(np.uint64)
    count = 0
    for word in range(len(words) + 1):
        if word < len(words) and not words[word]:
            continue
        for at in range(8 * word, min(8 * word + 8, len(opens))):
            if opens[at]:
                after_break = at > 2 and data[at - 1] == _NEWLINE
                starts_row = after_break and data[at - 2 - (data[at - 2] == _RETURN)] == _CLOSE
                count = 1 if starts_row else count + 1
                if count > limit:
                    return True
    return False


@kernel
def _nests_beyond(data: NDArray[np.uint8], limit: int) -> bool:
    """Return whether the brackets outside strings nest more deeply than `limit`."""
    depth = at = 0
    while at < len(data):
        byte = data[np.uint64(at)]
        at += 1
        if byte == _QUOTE:
            while at < len(data) and data[np.uint64(at)] != _QUOTE:
                at += 2 if data[np.uint64(at)] == _BACKSLASH else 1
            at += 1
        elif byte | _SQUARE_TO_CURLY == _OPEN:
            depth += 1
            if depth > limit:
                return True
        elif byte | _SQUARE_TO_CURLY == _CLOSE:
            depth -= 1
    return False
