"""Tries in one double array: a step is one load, and the nodes near the roots lie together in the cache.

The child along `code` of the node with base `b` is `trie[b + code]`. It holds `base << 41 | id + 1 << 21 | code + 1`.
No two nodes share a base, so the code alone proves whose child it is. Leaves have base 0, which leads only to zeros.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, choose, helper
from lazydata.text.fast.pipeline import Unsupported

IN_NO_PIECE = 0xD800  # A surrogate, which ends any walk.
_CODE_BITS, _BASE_SHIFT = 21, 41
_CODE = (1 << _CODE_BITS) - 1
_MARGIN = 0x110000  # Zeros on both sides let any character be tried at any node. Unwritten pages cost no memory.
_BASES = 1 << 22
FIRST_NODE = _MARGIN + 1


@helper
def child(trie: Pointer, base: int, code: int) -> tuple[int, int]:
    """Return the base and the id + 1 of the child along `code`.

    The base is 0 if that child has no children, and the id + 1 is 0 if no piece ends there.
    """
    node = trie[base + code]
    node = choose(node & _CODE == code + 1, node, 0)
    return node >> _BASE_SHIFT, node >> _CODE_BITS & 0xFFFFF


def build_tries(groups: Sequence[tuple[Sequence[str], Sequence[int]]]) -> tuple[NDArray[np.int64], list[int]]:
    """Return the nodes of a trie for each group of pieces and their ids, and the base of each root.

    A group with no pieces has the base 0.
    """
    pieces = [piece for group_pieces, _ in groups for piece in group_pieces]
    roots = np.repeat(np.arange(len(groups)), [len(group_pieces) for group_pieces, _ in groups])
    edges, ends = _edges(pieces, roots, len(groups))
    parents, codes = edges >> _CODE_BITS, edges & _CODE
    values = np.zeros(len(groups) + len(edges), np.int64)
    values[ends] = np.array([number for _, ids in groups for number in ids], np.int64) + 1  # The last namesake wins.
    firsts = parents.searchsorted(np.arange(len(values) + 1))
    sizes = np.diff(firsts)
    # Nodes with one child fit anywhere, so they go last and fill the gaps.
    order = np.concatenate([np.flatnonzero(sizes > 1), np.flatnonzero(sizes == 1)])
    bases, taken = np.zeros(len(values), np.int64), np.zeros((2, _BASES + _MARGIN), np.bool_)
    if not _choose_bases(order, firsts, codes, bases, taken[0], taken[1], np.full(64, FIRST_NODE)):
        raise Unsupported("a very large vocabulary")
    places = bases[parents] + codes - FIRST_NODE
    nodes = np.zeros(places.max(initial=0) + 1, np.int64)
    nodes[places] = (bases << _BASE_SHIFT | values << _CODE_BITS)[len(groups) :] | codes + 1
    return nodes, bases[: len(groups)].tolist()


def with_margins(nodes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the array that `child` walks."""
    trie = np.zeros(FIRST_NODE + len(nodes) + _MARGIN, np.int64)
    trie[FIRST_NODE:-_MARGIN] = nodes
    return trie


def _edges(pieces: list[str], nodes: NDArray[np.int64], count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the edges of the tries, and the node at which each piece ends.

    The edges are ascending `parent << 21 | code`, of the nodes from number `count` on.
    """
    codes = np.frombuffer("".join(pieces).encode("utf-32-le"), np.int32)
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    starts, live = np.cumsum(lengths) - lengths, np.arange(len(pieces))
    levels = [np.empty(0, np.int64)]
    for depth in range(lengths.max(initial=0)):
        live = live[lengths[live] > depth]
        level, places = np.unique(nodes[live] << _CODE_BITS | codes[starts[live] + depth], return_inverse=True)
        nodes[live], count = count + places, count + len(level)
        levels.append(level)
    return np.concatenate(levels), nodes


@kernel
def _choose_bases(
    order: np.ndarray,
    firsts: np.ndarray,
    codes: np.ndarray,
    bases: np.ndarray,
    base_taken: np.ndarray,
    slot_taken: np.ndarray,
    cursors: np.ndarray,
) -> bool:
    """Give each node of `order` a base at which its children fit. Returns whether there was room for all."""
    for node in order:
        first, stop = firsts[node], firsts[node + 1]
        # Nodes of about one size search on from where the last of them stopped, which keeps the work linear.
        size_class = 0
        while stop - first >> size_class:
            size_class += 1
        base, edge = cursors[size_class] - codes[first], first
        while edge < stop:
            if base >= _BASES:
                return False
            if base_taken[base] or slot_taken[base + codes[edge]]:
                base, edge = base + 1, first
            else:
                edge += 1
        bases[node], base_taken[base], cursors[size_class] = base, True, base + codes[first]
        for edge in range(first, stop):
            slot_taken[base + codes[edge]] = True
    return True
