"""Tokenizes a new word: normalize by table, split into pieces, run the model, and work out the offsets."""

from typing import NamedTuple

from lazydata.text.fast import alphabet as abc
from lazydata.text.fast.machine import SCATTER, Pointer, helper
from lazydata.text.fast.models import DELEGATE, Work, bpe, unigram, wordpiece
from lazydata.text.fast.vocabulary import ADDED, BPE, ID_SHIFT, UNIGRAM, Vocabulary, descend, extend

WANTED_SLOTS = 1 << 13
_SPACE, _QUOTE, _MARKER, _NO_CODE = 32, 39, 0x2581, 0x110000


class Rules(NamedTuple):
    """The alphabet's tables and the pipeline's switches."""

    characters: Pointer
    pairs: Pointer
    line_break: int  # A second byte to cut before, besides the space.
    collapses: bool
    prefixes_all: bool
    prefixes_first: bool
    trims: bool
    keeps_first_space: bool


@helper
def want(wanted: Pointer, key: int) -> None:
    """Ask for a character or pair to be learned. A request lost to a collision is made again in the next round."""
    wanted[key * SCATTER >> 40 & WANTED_SLOTS - 1] = key + 1


@helper
def decode(data: Pointer, at: int) -> tuple[int, int]:
    """The code at `data[at]` and its length in bytes; `_NO_CODE` for broken UTF-8."""
    lead = data[at] + 0
    if lead < 0x80:
        return lead, 1
    second, third, fourth = data[at + 1] ^ 0x80, data[at + 2] ^ 0x80, data[at + 3] ^ 0x80
    if lead >> 4 == 0xE:
        code = (lead & 15) << 12 | second << 6 | third
        return code if second | third < 64 and code >= 0x800 and code >> 11 != 0x1B else _NO_CODE, 3
    if lead >> 5 == 6:
        return (lead & 31) << 6 | second if second < 64 and lead >= 0xC2 else _NO_CODE, 2
    code = (lead - 0xF0) << 18 | second << 12 | third << 6 | fourth
    return code if second | third | fourth < 64 and 0x10000 <= code < _NO_CODE else _NO_CODE, 4


@helper
def flags_of(characters: Pointer, wanted: Pointer, code: int) -> int:
    if code == _NO_CODE:
        return abc.KNOWN | abc.HARD
    if characters[code * abc.ROW] == 0:
        want(wanted, code)
        return 0
    return characters[code * abc.ROW]


@helper
def _verdict(pairs: Pointer, wanted: Pointer, left: int, right: int) -> int:
    key = left + 1 << 21 | right
    if key >> 41:
        return abc.TANGLED
    slot = key * SCATTER >> 40 & abc.PAIR_SLOTS - 1
    entry = pairs[slot]
    if entry >> 22 != key:
        entry = pairs[slot ^ 1]
    if entry >> 22 == key:
        return entry & 0x3FFFFF
    want(wanted, key)
    return abc.TANGLED


@helper
def _holds_added_token(vocabulary: Vocabulary, codes: Pointer, start: int, end: int) -> bool:
    trie, mask = vocabulary.trie, vocabulary.trie_mask
    for at in range(start, end):
        if not vocabulary.added_starts[codes[at] & 0xFF]:
            continue
        node, path = ADDED, ADDED << 24
        for symbol in range(at, end):
            path = extend(path, codes[symbol])
            node = descend(trie, mask, node, path, codes[symbol])
            if trie[node] == 0:
                break
            if trie[node] >> ID_SHIFT:
                return True
    return False


@helper
def _normalize(rules: Rules, work: Work, wanted: Pointer, length: int) -> int:
    """Turn the `length` characters in `work.ids` into symbols from index 1 on, and return where they end."""
    end, left, left_flags, proven = 1, -1, 0, True
    for source in range(length):
        code = work.ids[source]
        flags = flags_of(rules.characters, wanted, code)
        if flags & abc.HARD:
            return DELEGATE
        proven &= flags != 0
        verdict = abc.APART
        if flags & abc.LEANS and left_flags:
            if left < 0 or left_flags >> abc.COUNT_SHIFT == 0 or (flags & abc.STACKS and left_flags & abc.OPEN):
                return DELEGATE
            verdict = _verdict(rules.pairs, wanted, left, code)
        left, left_flags = code, flags
        if verdict == abc.TANGLED:
            proven = False  # Go on, to ask for all that the word needs in one round.
        elif verdict != abc.APART:
            if verdict < abc.FUSED:
                work.sources[end] = source
                end += 1
            work.codes[end - 1], work.kinds[end - 1] = verdict & abc.REPLACED - 1, abc.LETTER
            left = -1  # No pair describes what it has become.
        else:
            for item in range(flags >> abc.COUNT_SHIFT):
                symbol = rules.characters[code * abc.ROW + 1 + item]
                proven &= symbol != 0  # Another thread's writes may show in any order.
                if symbol >> 3 == _SPACE and rules.collapses and end > 1 and work.codes[end - 1] == _SPACE:
                    end -= 1
                work.codes[end], work.kinds[end], work.sources[end] = symbol >> 3, symbol & 7, source
                end += 1
    return end if proven else DELEGATE


@helper
def _split_by_kind(rules: Rules, vocabulary: Vocabulary, work: Work, end: int) -> int:
    codes, kinds = work.codes, work.kinds
    count, at, fresh = 0, 1, True
    while at < end and count >= 0:
        if kinds[at] == abc.DROPPED:
            at, fresh = at + 1, True
            continue
        if fresh and rules.prefixes_all and kinds[at] != abc.OPENER:
            at -= 1  # The place before is free: it is index 0 or dropped whitespace.
            kinds[at], work.sources[at] = abc.OPENER, work.sources[at + 1]
        kind, stop, fresh = kinds[at] + 0, at + 1, False
        if kind == abc.OPENER:
            codes[at], kind = _MARKER, abc.LETTER
        while stop < end and kinds[stop] == kind and kind != abc.ALONE:
            stop += 1
        if vocabulary.model == UNIGRAM:
            count = unigram(vocabulary, work, at, stop, count)
        else:
            count = wordpiece(vocabulary, work, at, stop, count)
        at = stop
    return count


@helper
def _contraction(codes: Pointer, at: int, end: int) -> int:
    """The length of 's, 't, 'm, 'd, 're, 've or 'll at `at`, else 0."""
    one = codes[at + 1] if at + 1 < end else 0
    two = codes[at + 2] if at + 2 < end else 0
    if one == ord("s") or one == ord("t") or one == ord("m") or one == ord("d"):
        return 2
    return 3 if ((one == ord("r") or one == ord("v")) and two == ord("e")) or one == two == ord("l") else 0


@helper
def _split_like_gpt2(vocabulary: Vocabulary, work: Work, at: int, end: int) -> int:
    codes, kinds, count = work.codes, work.kinds, 0
    while at < end and count >= 0:
        stop = at + _contraction(codes, at, end) if codes[at] == _QUOTE else at
        if stop == at:
            stop += 1 if codes[at] == _SPACE and at + 1 < end else 0
            kind = kinds[stop]
            while stop < end and kinds[stop] == kind:
                stop += 1
            if kind == abc.BLANK and stop < end:
                # A run of whitespace leaves its last character to what follows, unless that is all there is.
                last = stop - 1
                while codes[last] & 0xC0 == 0x80:
                    last -= 1
                stop = last if last > at else stop
        count, at = bpe(vocabulary, work, at, stop, count), stop
    return count


@helper
def _spread_bytes(data: Pointer, start: int, length: int, work: Work, symbols: int) -> None:
    """Replace each symbol by its bytes, working backwards so as to overwrite only what has been read."""
    source = symbols - 1
    for at in range(length, 0, -1):
        byte = data[start + at - 1]
        work.codes[at], work.kinds[at], work.sources[at] = byte, work.kinds[source + 1], source
        source -= 1 if byte & 0xC0 != 0x80 else 0


@helper
def _place(rules: Rules, work: Work, count: int, first: bool) -> None:
    """Turn each token's range of symbols into a range of the word's characters."""
    for token in range(count):
        low, high = work.firsts[token], work.stops[token]
        start, end = work.sources[low] + 0, work.sources[high - 1] + 1
        if rules.trims:
            leading = trailing = 0
            while low + leading < high and work.codes[low + leading] == _SPACE:
                leading += 1
            while high - trailing > low and work.codes[high - trailing - 1] == _SPACE:
                trailing += 1
            if not (first and start == 0 and leading == 1 and rules.keeps_first_space):
                start = min(start + leading, end)
            if end >= trailing:
                end = max(end - trailing, start)
        work.firsts[token], work.stops[token] = start, end


@helper
def spell(
    rules: Rules, vocabulary: Vocabulary, work: Work, wanted: Pointer, data: Pointer, start: int, size: int, first: bool
) -> tuple[int, int]:
    """Tokenize the `size` bytes at `start`, which are a text's `first` word or a later one, into `work`.

    Returns the numbers of tokens and of characters. The first is DELEGATE if the tables do not settle the word.
    """
    at, length = start, 0
    while at < start + size:
        work.ids[length], width = decode(data, at)
        at, length = at + width, length + 1
    end = _normalize(rules, work, wanted, length) if at == start + size else DELEGATE
    if (
        end == DELEGATE
        or _holds_added_token(vocabulary, work.ids, 0, length)
        or _holds_added_token(vocabulary, work.codes, 1, end)
    ):
        return DELEGATE, length
    if vocabulary.model == BPE:
        _spread_bytes(data, start, size, work, length)
        work.codes[0], work.kinds[0], work.sources[0] = _SPACE, abc.BLANK, 0
        prefixed = first and rules.prefixes_first and work.codes[1] != _SPACE
        count = _split_like_gpt2(vocabulary, work, 0 if prefixed else 1, size + 1)
    elif first and rules.prefixes_first:
        count = DELEGATE  # Metaspace decides by the offsets that the normalizer leaves.
    else:
        count = _split_by_kind(rules, vocabulary, work, end)
    _place(rules, work, count, first)
    return count, length
