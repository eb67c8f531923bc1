"""Tokenizes a new word: normalize by table, split into pretokens, run the model, and work out the offsets."""

from typing import NamedTuple

from lazydata.machine import SCATTER, Pointer, helper
from lazydata.text.fast import alphabet as abc
from lazydata.text.fast.lexicon import BYTE_BPE, CHARACTER_BPE, UNIGRAM, Lexicon
from lazydata.text.fast.models import DELEGATE, Work, bpe, unigram, whole_piece, wordpiece
from lazydata.text.fast.patterns import pretoken_stop
from lazydata.text.fast.trie import child

WANTED_SLOTS = 1 << 13
PLAIN_SLOTS = 1 << 13
_SPACE, _MARKER, _NO_CODE = 32, 0x2581, 0x110000
_START = 0xD800  # Stands to the left of a word. No text has this surrogate.


class Rules(NamedTuple):
    """The alphabet's tables and the pipeline's switches."""

    characters: Pointer
    pairs: Pointer
    plain: Pointer  # A cache of `(left << 21 | code) + 1 << 24 | symbol`, for characters that just become one symbol.
    left_mask: int  # 0 where no character depends on its left neighbour, and else -1.
    line_break: int  # A second byte to cut before, besides the space.
    collapses: bool
    prefixes_all: bool
    prefixes_first: bool
    prefixes_spaces: bool
    most_digits: int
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
def _judge(rules: Rules, wanted: Pointer, left: int, code: int, flags: int) -> int:
    """The verdict on a character after `left`: DELEGATE if none can be had, and TANGLED also while it is not known."""
    if flags & abc.HARD:
        return DELEGATE
    if flags == 0:
        return abc.TANGLED
    if not flags & abc.LEANS or left == _START:
        return abc.APART
    if left == _NO_CODE:
        return DELEGATE
    left_flags = rules.characters[left * abc.ROW]
    if left_flags == 0:
        return abc.TANGLED
    if left_flags >> abc.COUNT_SHIFT == 0 or (flags & abc.STACKS and left_flags & abc.OPEN):
        return DELEGATE
    return _verdict(rules.pairs, wanted, left, code)


@helper
def _holds_added_token(lexicon: Lexicon, codes: Pointer, start: int, end: int) -> bool:
    for at in range(start, end):
        node = lexicon.added
        for symbol in range(at, end):
            node, found = child(lexicon.trie, node, codes[symbol])
            if found:
                return True
            if not node:
                break
    return False


@helper
def _normalize(
    rules: Rules, lexicon: Lexicon, work: Work, wanted: Pointer, data: Pointer, at: int, stop: int
) -> tuple[int, int]:
    """Turn the bytes `at:stop` into symbols from index 1 on. Returns where they end, and the number of characters."""
    end, source, left, proven, may_be_added = 1, 0, _START, True, 0
    while at < stop:
        code, width = decode(data, at)
        work.ids[source] = code
        key = (left & rules.left_mask) << 21 | code
        slot = key * SCATTER >> 40 & PLAIN_SLOTS - 1
        plain = rules.plain[slot]
        if plain >> 24 == key + 1:
            work.codes[end], work.kinds[end], work.sources[end] = plain >> 3 & 0x1FFFFF, plain & 7, source
            end, left = end + 1, code
        else:
            flags = flags_of(rules.characters, wanted, code)
            verdict = _judge(rules, wanted, left, code, flags)
            if verdict == DELEGATE:
                return DELEGATE, 0
            suspect = lexicon.added_starts[code & 0xFF] + 0
            if verdict == abc.APART:
                for item in range(flags >> abc.COUNT_SHIFT):
                    symbol = rules.characters[code * abc.ROW + 1 + item]
                    proven &= symbol != 0  # Another thread's writes may show in any order.
                    if symbol >> 3 == _SPACE and rules.collapses and end > 1 and work.codes[end - 1] == _SPACE:
                        end -= 1
                    work.codes[end], work.kinds[end], work.sources[end] = symbol >> 3, symbol & 7, source
                    suspect |= lexicon.added_starts[symbol >> 3 & 0xFF]
                    end += 1
                is_single = proven and flags >> abc.COUNT_SHIFT == 1 and not suspect and key < 1 << 38
                if is_single and not (rules.collapses and work.codes[end - 1] == _SPACE and source):
                    rules.plain[slot] = key + 1 << 24 | rules.characters[code * abc.ROW + 1]
                left = code
            elif verdict == abc.TANGLED:
                proven, left = False, code  # Go on, to ask for all that the word needs in one round.
            else:
                if verdict < abc.FUSED:
                    work.sources[end] = source
                    end += 1
                work.codes[end - 1], work.kinds[end - 1] = verdict & abc.REPLACED - 1, abc.LETTER
                suspect, left = 1, _NO_CODE  # No pair describes what it has become.
            may_be_added |= suspect
        at, source = at + width, source + 1
    if not proven or at != stop:
        return DELEGATE, 0
    if may_be_added and (
        _holds_added_token(lexicon, work.ids, 0, source) or _holds_added_token(lexicon, work.codes, 1, end)
    ):
        return DELEGATE, 0
    return end, source


@helper
def _split_by_kind(rules: Rules, lexicon: Lexicon, work: Work, end: int) -> int:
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
        if lexicon.model == UNIGRAM:
            count = unigram(lexicon, work, at, stop, count)
        else:
            count = wordpiece(lexicon, work, at, stop, count)
        at = stop
    return count


@helper
def _width(code: int) -> int:
    return 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)


@helper
def _byte(code: int, width: int, index: int) -> int:
    """One of the `width` bytes of a character in UTF-8."""
    bits = code >> 6 * (width - 1 - index)
    return 0x80 | bits & 63 if index else bits | (0xFF00 >> width & 0xFF if width > 1 else 0)


@helper
def _spread_bytes(work: Work, end: int) -> int:
    """Replace each symbol by its bytes, working backwards so as to overwrite only what has been read."""
    stop = 1
    for symbol in range(1, end):
        stop += _width(work.codes[symbol] + 0)
    at = stop
    while at > end:
        end -= 1
        code, kind, source = work.codes[end] + 0, work.kinds[end], work.sources[end]
        width = _width(code)
        at -= width
        for index in range(width):
            work.codes[at + index] = _byte(code, width, index)
            work.kinds[at + index], work.sources[at + index] = kind, source
    return stop


@helper
def _split_by_pattern(rules: Rules, lexicon: Lexicon, work: Work, at: int, end: int) -> int:
    count = 0
    while at < end and count >= 0:
        stop = pretoken_stop(work.codes, work.kinds, at, end, rules.most_digits)
        found = whole_piece(lexicon, work.codes, at, stop) if lexicon.ignores_merges else -1
        if found < 0:
            count = bpe(lexicon, work, at, stop, count)
        else:
            work.ids[count], work.firsts[count], work.stops[count] = found, at, stop
            count += 1
        at = stop
    return count


@helper
def _split_at_fallbacks(lexicon: Lexicon, work: Work, start: int, end: int) -> int:
    """A character outside the vocabulary becomes its bytes, which never merge. BPE gets the stretches between them."""
    codes, count = work.codes, 0
    while start < end:
        stop = start
        while stop < end:
            codes[stop] = _MARKER if codes[stop] == _SPACE else codes[stop]
            found = whole_piece(lexicon, codes, stop, stop + 1)
            if found < 0:
                break
            codes[stop], stop = found, stop + 1
        if stop > start:
            count = bpe(lexicon, work, start, stop, count)
        if stop == end or count < 0:
            break
        code, start = codes[stop] + 0, stop + 1
        width = _width(code)
        for index in range(width):
            work.ids[count] = lexicon.byte_ids[_byte(code, width, index)]
            work.firsts[count], work.stops[count] = stop, start
            count += 1
    return count


@helper
def place(rules: Rules, work: Work, count: int, first: bool) -> None:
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
    rules: Rules, lexicon: Lexicon, work: Work, wanted: Pointer, data: Pointer, start: int, size: int, first: bool
) -> tuple[int, int]:
    """Tokenize the `size` bytes at `start`, which are a text's `first` word or a later one, into `work`.

    Returns the numbers of tokens and of characters. The first is DELEGATE if the tables do not settle the word.
    """
    end, length = _normalize(rules, lexicon, work, wanted, data, start, start + size)
    if end == DELEGATE:
        return DELEGATE, length
    if lexicon.model == BYTE_BPE or lexicon.model == CHARACTER_BPE:
        work.codes[0], work.kinds[0], work.sources[0] = _SPACE, abc.BLANK, 0
        spaced = work.codes[1] == _SPACE or work.kinds[1] == abc.OPENER
        at = 0 if first and rules.prefixes_first and (rules.prefixes_spaces or not spaced) else 1
        if lexicon.model == BYTE_BPE:
            count = _split_by_pattern(rules, lexicon, work, at, _spread_bytes(work, end))
        else:
            count = _split_at_fallbacks(lexicon, work, at, end)
    elif first and rules.prefixes_first:
        count = DELEGATE  # Metaspace decides by the offsets that the normalizer leaves.
    else:
        count = _split_by_kind(rules, lexicon, work, end)
    return count, length
