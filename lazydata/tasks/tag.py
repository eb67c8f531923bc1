"""A label for each word, as for named entities or parts of speech."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, number_array, ragged
from lazydata.base.errors import LazyDataError, RowError, switch, whole_number
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys
from lazydata.base.values.column_facts import ClassNames, FactNumbers, rows_by_facts
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.versions import Order
from lazydata.tasks.layout import IDS, Layout, Padding, padded_length
from lazydata.tasks.masking import FLAGS, IGNORED, TEMPLATE
from lazydata.tasks.parts.framing import frame, pair_template, takes_types
from lazydata.tasks.parts.labels import Classes
from lazydata.tasks.parts.windows import ranks_within
from lazydata.tasks.tokenizing import TokenizingTask, column_name

_TEXT = pa.large_string()


class Tag(TokenizingTask):
    """Sentences with the ids of `tokenizer(words, is_split_into_words=True)`, and a label on each word's first token.

    Batches have `input_ids`, `attention_mask`, `token_type_ids` if the tokenizer gives them to its model, and `labels`,
    which are -100 on all other tokens. A sentence that is too long goes on in further instances, cut between words.
    A tokenizer that would run the words together, as byte-level BPE does, gets a space before each.

    Args:
        labels: The classes. A tag becomes its place in this list. A number that the row's file has a name for, as
            `datasets` writes them, stands for that name. Where no class is a number, any other is that place.
        words, tags: The columns, which hold lists of equal length.
        label_all_tokens: Whether a word's later tokens get its label too, with `I-X` in place of `B-X`.
        padding: "longest" or "max_length".
    """

    _name = "tag"
    _facts: FactNumbers = np.zeros(1, np.uint64)
    """What the files of the rows that are being built say about their columns: for each row, or once for all."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        labels: Sequence[str | int],
        words: str = "tokens",
        tags: str = "tags",
        max_length: int = 512,
        label_all_tokens: bool = False,
        padding: str = "longest",
        token_type_ids: bool | None = None,
    ) -> None:
        self._classes = Classes(labels)
        self.columns = (column_name("words", words), column_name("tags", tags))
        super().__init__(tokenizer)
        self._template = self._vocabulary.single
        max_length = whole_number("max_length", max_length, self._template.size + 1)
        self._room = max_length - self._template.size
        self._added_tokens = [token.content for token in self._encoder.tokenizer.added_tokens().values()]
        self._adds_spaces = self._vocabulary.runs_words_together
        self._later_labels = _later_labels(self._classes.names, switch("label_all_tokens", label_all_tokens))
        if token_type_ids is None:
            token_type_ids = takes_types(self._encoder.tokenizer.settings, pair_template(self._vocabulary))
        length = padded_length(padding, max_length)
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id,
            length=length,
            token_type_ids=switch("token_type_ids", token_type_ids),
            others=(Padding(column="labels", value=IGNORED, length=length),),
        )
        self._options = {
            "labels": self._classes.names,
            "words": words,
            "tags": tags,
            "max_length": max_length,
            "label_all_tokens": label_all_tokens,
        }

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        if len(self._facts) not in (1, len(rows)):
            raise LazyDataError(
                "the files differ in their class names, so a subclass must pass ld.Tag.build all its rows, in their "
                "order; leave rows out with .filter"
            )
        return self._instances(rows, np.broadcast_to(self._facts, len(rows)), counts)

    def _build_chunk(
        self, rows: Chunk, order: Order, keep: tuple[str, ...], counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        task, facts = copy.copy(self), rows.origins[:, FACTS]
        task._facts = facts[:1] if (facts == facts[:1]).all() else facts
        return task.build(rows.data, rows.keys, counts)

    def _has_equal_epochs(self) -> bool:
        return True

    def _instances(
        self, rows: pa.RecordBatch, facts: FactNumbers, counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Do as `build`, given what each row's file says about its columns."""
        (words, word_counts), (tags, tag_counts) = (_items_of(rows, name) for name in self.columns[:2])
        if len(uneven := np.flatnonzero(word_counts != tag_counts)):
            row = int(uneven[0])
            raise RowError(
                f"{self.columns[0]!r} has {word_counts[row]} words, but {self.columns[1]!r} has {tag_counts[row]} "
                "tags; give each word one tag, or filter the row out",
                row,
            )
        owners = np.repeat(np.arange(len(rows)), word_counts)
        places = self._places(tags, owners, facts)
        ids, sizes = self._word_tokens(words, owners, counts)
        if not sizes.all():
            owners, places, sizes = owners[sizes > 0], places[sizes > 0], sizes[sizes > 0]
        starts = np.append(0, np.cumsum(sizes))
        firsts = _first_words(owners, sizes, self._room)
        edges = starts[np.append(firsts, len(sizes))]
        spans = np.stack([edges[:-1], edges[1:]], axis=1)
        columns = frame(self._template, ids, np.zeros(len(ids), np.uint8), spans, self._vocabulary.id_type)

        text_labels = np.repeat(self._later_labels[places], sizes)
        text_labels[starts[:-1]] = places
        flags, offsets = ragged(columns[FLAGS])
        labels = np.full(len(flags), IGNORED, text_labels.dtype)
        labels[flags & TEMPLATE == 0] = text_labels

        parents, nulls = owners[firsts], rows[self.columns[0]].null_count
        counts["dropped.null_rows"] += nulls
        counts["dropped.blank_rows"] += len(rows) - nulls - int(np.count_nonzero(np.diff(parents, prepend=-1)))
        instances = {IDS: columns[IDS], FLAGS: columns[FLAGS], "labels": list_array(labels, offsets)}
        return pa.record_batch(instances), parents

    def _word_tokens(self, words: pa.Array, owners: Offsets, counts: Counter[str]) -> tuple[NDArray[np.int32], Offsets]:
        """Return the ids of all words end to end, and how many each has. `owners` has the row of each word."""
        if words.type not in (pa.string(), _TEXT, pa.null()):
            raise LazyDataError(
                f"column {self.columns[0]!r} holds lists of {words.type}, not of words; name another as words="
            )
        encoded = words.cast(_TEXT).fill_null("").dictionary_encode()
        distinct, choices = encoded.dictionary, encoded.indices.to_numpy()
        try:
            tokens = self._encoder.tokenize(self._with_spaces(distinct) if self._adds_spaces else distinct)
        except RowError as error:
            error.index = int(owners[np.argmax(choices == error.index)])
            raise
        ids, starts, whole = tokens.ids, tokens.bounds[:-1], np.diff(tokens.bounds)
        sizes = np.minimum(whole, self._room)
        uses = np.bincount(choices, minlength=len(distinct))
        counts["tokens"] += int(uses @ whole)
        counts["dropped.long_word_tokens"] += int(uses @ (whole - sizes))
        if tokenless := int(uses[whole == 0].sum()):
            has_unknown = self._vocabulary.unknown_id >= 0
            counts["repaired.tokenless_words" if has_unknown else "dropped.tokenless_words"] += tokenless
            starts, sizes = np.where(whole, starts, len(ids)), np.maximum(sizes, has_unknown)
            ids = np.append(ids, np.int32(self._vocabulary.unknown_id))
        sizes = sizes[choices]
        return ids[np.repeat(starts[choices], sizes) + ranks_within(sizes)], sizes

    def _with_spaces(self, words: pa.Array) -> pa.Array:
        """Return the words with a space before each that `add_prefix_space=True` would give one."""
        is_exempt = pc.or_(pc.starts_with(words, " "), pc.is_in(words, pa.array(["", *self._added_tokens], _TEXT)))
        return pc.if_else(is_exempt, words, pc.binary_replace_slice(words, 0, 0, " "))

    def _places(self, tags: pa.Array, owners: Offsets, facts: FactNumbers) -> Offsets:
        """Return the place of each tag among the classes, or refuse the first row with a tag that is none of them."""
        if pa.types.is_nested(tags.type):
            raise LazyDataError(f"column {self.columns[1]!r} has no single tag for each word; name another as tags=")
        encoded = (tags.cast(_TEXT) if tags.type == pa.null() else tags).dictionary_encode(null_encoding="encode")
        distinct = encoded.dictionary.to_pylist()
        file_names: list[ClassNames | None] = [None]
        namings = np.zeros(len(facts), np.int64)
        for by_column, indices in rows_by_facts(facts):
            if isinstance(stored := by_column.get(self.columns[1]), ClassNames):
                namings[indices] = len(file_names)
                file_names.append(stored)
        # Each tag is looked up once for each set of names that it occurs under.
        cases = number_array(namings[owners] * len(distinct) + encoded.indices.to_numpy()).dictionary_encode()
        choices, places = cases.indices.to_numpy(), []
        for choice, case in enumerate(cases.dictionary.to_pylist()):
            try:
                places.append(self._place(distinct[case % len(distinct)], file_names[case // len(distinct)]))
            except RowError as error:
                error.index = int(owners[np.argmax(choices == choice)])
                raise
        return np.array(places, np.int64)[choices]

    def _place(self, tag: Any, stored: ClassNames | None) -> int:
        """Return the place of a tag from a file that has the class names `stored`, or none."""
        name = tag if stored is None or tag is None else self._classes.name_for(tag, stored, 0)
        if name is None or (place := self._classes.place_of(name)) is None:
            raise RowError(
                f"the tag {tag!r:.80} is not one of {self._classes.names!r:.300}; add it to labels=, or filter the "
                "row out"
            )
        return place


def _later_labels(names: list[str], label_all_tokens: bool) -> NDArray[np.signedinteger]:
    """Return for each class the label of the tokens that follow a word's first."""
    places = {name: place for place, name in enumerate(names)}
    inside = [places.get(f"I-{name[2:]}", place) if name[:2] == "B-" else place for name, place in places.items()]
    return np.array(inside if label_all_tokens else [IGNORED] * len(names), np.min_scalar_type(-len(names)))


def _items_of(rows: pa.RecordBatch, name: str) -> tuple[pa.Array, Offsets]:
    """Return the items of a column of lists end to end, and how many each row has. A null row has none."""
    column = rows[name]
    if column.null_count == len(column):
        return pa.nulls(0), np.zeros(len(column), np.int64)
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        raise LazyDataError(
            f"column {name!r} holds {column.type}, not lists of one type with an item for each word; name another "
            "column, or convert this one with .map"
        )
    items = column.flatten()
    items = items.dictionary_decode() if pa.types.is_dictionary(items.type) else items
    return items, pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


@kernel
def _first_words(owners: Offsets, sizes: Offsets, room: int) -> Offsets:
    """Return the first word of each instance, which takes as many words of one row as have `room` tokens at most."""
    firsts = np.empty(len(sizes), np.int64)
    count = filled = 0
    for word in range(len(sizes)):
        if word == 0 or owners[word] != owners[word - 1] or filled + sizes[word] > room:
            firsts[count] = word
            count, filled = count + 1, 0
        filled += sizes[word]
    return firsts[:count]
