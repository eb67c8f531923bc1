"""The stage that lays a lane's documents end to end and cuts the result into sequences of one length."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, number_array, ragged
from lazydata.base.rng import draws
from lazydata.order.carryover.front import PartWay
from lazydata.order.checks import check_of_numbers, split_check, verify
from lazydata.order.chunk import (
    DOCUMENTS,
    KEY,
    MEMBERS,
    PHASE,
    SOURCE,
    START,
    STOP,
    Chunk,
    Cursor,
    CursorAt,
    members_column,
    stacked,
)
from lazydata.order.lane import Lane
from lazydata.order.notes import NEXT, NEXT_IN_DOCUMENT, NO_TOKEN, SOURCES, ids_to_note, noted_ids, sources_column
from lazydata.order.stage import Settings, Subdividing, Unfinished, Words
from lazydata.order.stages.read import has_several_sources


@dataclass(frozen=True)
class Cut(Subdividing):
    """Cuts the list column `input_ids`, and adds the column DOCUMENTS.

    Other columns come from the document in which a sequence begins. Only a finite lane's last sequence is short.
    Cursor: `[the input's cursor at a document, tokens taken from it, a check of the document]`.
    """

    length: int
    looks_ahead: bool = False
    """Whether each sequence gets the notes of the token that follows it."""

    name = "cut"
    added_by = removed_by = ("task",)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        (start, taken), check = split_check(cursor or [None, 0])
        is_unverified = taken > 0
        rest: Chunk | None = None  # The documents that the next sequence begins with.
        for documents in self.input.read(lane, start):
            if is_unverified:
                self._verify(check, documents, lane)
                is_unverified = False
            with lane.timed("pack"):
                documents = _after(rest, documents)
                sequences, document, taken = self._cut(documents, taken, lane, last=False)
                rest = documents.slice(document, len(documents)) if document < len(documents) else None
            if len(sequences):
                yield sequences
        if is_unverified:
            self._verify(check, None, lane)
        if rest is not None:
            yield self._cut(rest, taken, lane, last=True)[0]

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        (start, taken), check = split_check(cursor or [None, 0])
        if not taken:
            return None
        document = self.input.open(lane, start).take(1)
        self._verify(check, document, lane)
        if document is None:
            return None
        bounds = ragged(document.data["input_ids"])[1]
        return Unfinished(_members(document, bounds, taken, bounds.item(1)), 1 - taken / bounds.item(1), document.at(1))

    def describe(self) -> Settings:
        return {"length": self.length} | ({"looks_ahead": True} if self.looks_ahead else {})

    def words_for(self, setting: str) -> Words:
        return ("task",)

    @cached_property
    def _notes_sources(self) -> bool:
        return has_several_sources(self)

    def _verify(self, check: str | None, documents: Chunk | None, lane: Lane) -> None:
        current = None
        if documents is not None:
            current = check_of_numbers(_traits(documents, *ragged(documents.data["input_ids"]))[0])
        verify(check, current, lane, self.name)

    def _cut(self, documents: Chunk, taken: int, lane: Lane, *, last: bool) -> tuple[Chunk, int, int]:
        """Return the sequences, and the document and the token in it at which the next one begins."""
        ids, bounds = ragged(documents.data["input_ids"])
        taken = min(taken, int(bounds[1]))
        reach = max(len(ids) - 1, taken) if self.looks_ahead and not last else len(ids)
        edges = np.arange(taken, reach + 1, self.length)
        if last and edges[-1] < len(ids):
            edges = np.append(edges, len(ids))
        owners = bounds.searchsorted(edges, "right") - 1
        within = edges - bounds[owners]
        restarts = np.union1d(edges, bounds.clip(taken, edges[-1]))
        columns = {
            name: documents.data[name].take(owners[:-1]) for name in documents.data.schema.names if name != "input_ids"
        }
        columns["input_ids"] = list_array(ids[taken : edges[-1]], edges - taken)
        lengths, firsts = np.diff(restarts).astype(np.int32), restarts.searchsorted(edges)
        columns[DOCUMENTS] = list_array(lengths, firsts)
        if self._notes_sources:
            sources = documents.origins[bounds.searchsorted(restarts[:-1], "right") - 1, SOURCE]
            columns[SOURCES] = sources_column(sources, lengths, firsts)
        if self.looks_ahead:
            columns |= _following(documents.data, ids, edges[1:], owners[1:], within[1:])
        if lane.runtime.tracer:
            columns[MEMBERS] = members_column(_members(documents, bounds, *span) for span in pairwise(edges.tolist()))
        origins = documents.origins[owners[:-1]]
        origins[:, KEY] = draws(origins[:, KEY], within[:-1])
        # A sequence that spans a change of weights gets a phase between the two, so no shuffle moves it.
        origins[:, PHASE] += documents.origins[bounds.searchsorted(edges[1:]) - 1, PHASE]
        at = partial(_cursor, documents.at, owners, within, _traits(documents, ids, bounds))
        return Chunk(pa.record_batch(columns), origins, at, documents.epoch), int(owners[-1]), int(within[-1])


def _following(
    documents: pa.RecordBatch, ids: np.ndarray, ends: Offsets, owners: NDArray[np.intp], within: Offsets
) -> dict[str, pa.Array]:
    """Return the notes of the tokens at `ends`, which are the tokens `within` the documents `owners`."""
    following = ids_to_note(ids, ends, ends < len(ids))
    in_document = np.where(within > 0, following, NO_TOKEN)
    if NEXT_IN_DOCUMENT in documents.schema.names:  # Some are only stretches of their rows, and know how those go on.
        in_row = noted_ids(documents[NEXT_IN_DOCUMENT])[owners - 1]
        in_document = np.where(within > 0, following, in_row)
        following = np.where(in_document == NO_TOKEN, following, in_document)
    return {NEXT: number_array(following), NEXT_IN_DOCUMENT: number_array(in_document)}


def _members(documents: Chunk, bounds: Offsets, start: int, stop: int) -> NDArray[np.uint64]:
    """Return the origins of the documents with tokens in `start:stop`. Their spans narrow to those tokens."""
    first, last = int(bounds.searchsorted(start, "right")) - 1, int(bounds.searchsorted(stop))
    origins = documents.origins[first:last].copy()
    if len(origins) and origins.shape[1] > STOP:
        if stop < bounds[last]:
            origins[-1, STOP] = min(origins.item(-1, STOP), origins.item(-1, START) + stop - bounds.item(last - 1))
        origins[0, START] += start - bounds.item(first)
    return origins


def _after(rest: Chunk | None, documents: Chunk) -> Chunk:
    """Return `rest`, then `documents`. Only the first of `rest` can begin a sequence, so only its cursors are kept.

    Keeping the others would chain every chunk's cursors to those of the one before, without end.
    """
    if rest is None:
        return documents
    edges, skipped, at = [*map(rest.at, range(len(rest))[:2])], len(rest), documents.at
    return Chunk(*stacked([rest, documents]), lambda i: edges[i] if i < skipped else at(i - skipped), rest.epoch)


def _traits(documents: Chunk, ids: np.ndarray, bounds: Offsets) -> NDArray[np.uint64]:
    """Return a row for each document with what its check covers: its key, its length and its middle token."""
    middles = ids.take((bounds[:-1] + bounds[1:]) // 2, mode="clip") if len(ids) else np.zeros(len(documents))
    return np.stack([documents.keys, np.diff(bounds), middles], 1, dtype=np.uint64, casting="unsafe")


def _cursor(
    documents_at: CursorAt, owners: NDArray[np.intp], within: Offsets, traits: NDArray[np.uint64], index: int
) -> Cursor:
    document, taken = int(owners[index]), int(within[index])
    start, after = documents_at(document), partial(documents_at, document + 1)
    if not taken:
        return [start, 0]
    return PartWay([start, taken, check_of_numbers(traits[document])], after, taken / traits.item(document, 1))
