"""What the built-in tasks share: a tokenizer, and options that name the task in a state and for people."""

import copy
from collections import Counter, UserDict
from dataclasses import replace
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.gather import Gatherer
from lazydata.base.rows import DocumentMarks
from lazydata.base.values.column_facts import FactNumbers, StoreTokenizer, TokenFileIds, rows_by_facts
from lazydata.base.values.schemas import TEXT_OR_IDS
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.versions import Order
from lazydata.tasks.layout import Layout, padded_length
from lazydata.tasks.masking import masking_for
from lazydata.tasks.parts.stored_ids import column_in_terms_of, refuse_unread_ids, require_in_vocabulary
from lazydata.tasks.parts.token_columns import holds_ids
from lazydata.tasks.reading import RunningText
from lazydata.tasks.seams import with_seams_around
from lazydata.tasks.task import Task, constructor_parameters
from lazydata.text.encoder import Encoder
from lazydata.text.vocabulary import Vocabulary

_COLLATING_OPTIONS = ("mask", "whole_word", "views", "padding", "isolate", "shift")
_OF_IDS = TokenFileIds, StoreTokenizer


class _Arguments(UserDict[str, Any]):
    """The arguments of a constructor by name. Pickling leaves out any that cannot be pickled, such as an open file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Arguments, ({name: value for name, value in self.items() if _can_pickle(value)},)


class TokenizingTask(Task):
    """The base of the built-in tasks. Each sets `_name` and `_options`, which make up its `describe()`.

    A user's subclass of one sets neither. Its `describe()` also has its name and its own plain attributes.
    """

    _cuts_rows_at = 0
    _name: ClassVar[str]
    _options: dict[str, Any]
    """Flat JSON of all that shapes the instances, besides the tokenizer."""
    _given: _Arguments
    """What the constructor was given. That lacks the tokenizer, unless a user's constructor takes it."""
    _built_in: ClassVar[type["TokenizingTask"]]
    """The built-in task that this class is, or derives from."""
    _describes_subclass = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_name" in vars(cls) or not hasattr(cls, "_name"):
            cls._built_in = cls
        elif cls.build is not cls._built_in.build:
            cls._has_equal_epochs = Task._has_equal_epochs  # type: ignore[method-assign]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        task = super().__new__(cls)
        task._given = _Arguments(dict(zip(_positional_names(cls), arguments, strict=False)) if arguments else {})
        task._given |= options
        if cls.__init__ is cls._built_in.__init__:
            task._given.pop("tokenizer", None)
        return task

    def __init__(self, tokenizer: Any) -> None:
        self._encoder = Encoder(tokenizer)
        self._vocabulary = Vocabulary(self._encoder.tokenizer)

    def __repr__(self) -> str:
        """Show the tokenizer, the lengths, and the other options that differ from their defaults."""
        parameters = constructor_parameters(self._built_in)
        options = [
            f"{name}={value!r}"
            for name, value in self._options.items()
            if name in parameters and (name.startswith("max_") or value != parameters[name].default)
        ]
        options += [f"{name}={value!r}" for name, value in self._subclass_settings().items() if name != "subclass"]
        return f"{type(self).__name__}({', '.join([repr(self._encoder.tokenizer), *options])})"

    def describe(self) -> dict[str, Any]:
        built_in = {"task": self._name, "tokenizer": self._encoder.tokenizer.fingerprint, **self._options}
        return built_in | (self._subclass_settings() if self._describes_subclass else {})

    def _subclass_settings(self) -> dict[str, Any]:
        """Return the name of a user's subclass, and those of its public attributes that are numbers or strings."""
        if type(self) is self._built_in:
            return {}
        taken = {"task", "tokenizer", *self._options}
        attributes = {name: value for name, value in Task.describe(self).items() if name not in taken}
        return {"subclass": type(self).__name__, **attributes}

    def _as_released(self) -> Self:
        if type(self) is self._built_in:
            return self
        earlier = copy.copy(self)
        earlier._describes_subclass = False
        return earlier

    def _division(self) -> dict[str, Any]:
        return {name: value for name, value in self.describe().items() if name not in _COLLATING_OPTIONS}

    def _constructor_arguments(self) -> dict[str, Any]:
        takes_tokenizer = type(self).__init__ is self._built_in.__init__
        return {"tokenizer": self._encoder.tokenizer, **self._given} if takes_tokenizer else dict(self._given)

    def info(self) -> dict[str, Any]:
        return {"tokenizer": self._encoder.path}

    def prepare(self) -> None:
        self._encoder.prepare()
        # A null row reaches every kernel, but neither the word table nor a user's function.
        rows = pa.record_batch(dict.fromkeys(self.columns, pa.nulls(1)))
        self._built_in.build(self, rows, np.zeros(1, np.uint64), Counter())
        self.layout.prepare(self._vocabulary.id_type)

    def _build_chunk(
        self, rows: Chunk, order: Order, keep: tuple[str, ...], counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        if mixed := next((name for name in self.columns if rows.data[name].type == TEXT_OR_IDS), None):
            return self._build_apart(rows, mixed, order, keep, counts)
        facts = rows.origins[:, FACTS]
        data = self._with_facts(rows.data, facts, order) if facts.any() else rows.data
        return self._in_order(order).build(data, rows.keys, counts)

    def _build_apart(
        self, rows: Chunk, name: str, order: Order, keep: tuple[str, ...], counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Build the rows that have text in column `name` and those that have ids, so that `build` meets one kind."""
        texts, ids = rows.data[name].flatten()
        has_ids, place = ids.is_valid().to_numpy(zero_copy_only=False), rows.data.schema.get_field_index(name)
        batches, all_parents = [], []
        for column, picks in (texts, np.flatnonzero(~has_ids)), (ids, np.flatnonzero(has_ids)):
            if len(picks):
                data = rows.data.set_column(place, name, column).take(picks)
                alike = replace(rows, data=data, origins=rows.origins[picks])
                try:
                    instances, parents = self._build_chunk(alike, order, keep, counts)
                except RowError as error:
                    raise RowError(str(error), int(picks[error.index])) from error.__cause__
                batches.append(instances)
                all_parents.append(picks[parents])
        parents = np.concatenate(all_parents)
        by_row = np.argsort(parents, kind="stable")
        return Gatherer(batches)(by_row), parents[by_row]

    def _in_order(self, order: Order) -> "TokenizingTask":
        """Return the task as it builds in an order version. A task whose instances have changed overrides this."""
        return self

    def _with_facts(self, rows: pa.RecordBatch, facts: FactNumbers, order: Order) -> pa.RecordBatch:
        """Return the rows for `build`, given what each row's file says about its columns, or refuse them."""
        tokenizer, groups = self._encoder.tokenizer, list(rows_by_facts(facts))
        for name in dict.fromkeys(self.columns):
            is_running = np.zeros(len(rows), bool)
            for by_column, indices in groups:
                fact = by_column.get(name)
                # A stored run goes on with whatever store it had.
                if isinstance(fact, StoreTokenizer) and not order.block_sizes.is_lenient:
                    ids = column_in_terms_of(tokenizer, fact, rows[name], indices, name)
                    rows = rows.set_column(rows.schema.get_field_index(name), name, ids)
                elif isinstance(fact, TokenFileIds) and holds_ids(rows[name]):
                    require_in_vocabulary(tokenizer, rows[name], indices)
                    is_running[indices] = fact.is_running
                elif order.refuses_doubts and any(isinstance(other, _OF_IDS) for other in by_column.values()):
                    refuse_unread_ids(rows[name], indices, name)
            if is_running.any():
                rows = with_seams_around(rows, name, is_running)
        return rows

    def _read_running_text(self, end: int) -> None:
        """Take plain files as running text, and cut token files without an index at `end` and at BOS."""
        kind, bos = type(self), self._vocabulary.bos_id
        own_step = None if kind.build is self._built_in.build else f"{kind.__name__}.build"
        self._reading = RunningText(DocumentMarks(end, None if bos == end else bos), own_step)

    def _set_masking(self, max_length: int, mask: float, whole_word: bool, padding: str, **fields: Any) -> None:
        """Set the layout, with further `fields`, and the options that all masked tasks have."""
        masking = masking_for(self._vocabulary, mask=mask, whole_word=whole_word)
        fields |= {"pad_id": self._vocabulary.filler_id, "length": padded_length(padding, max_length)}
        self.layout = Layout(special_tokens_mask=masking is None, masking=masking, **fields)
        self._options = {"max_length": max_length, "mask": float(mask), "whole_word": whole_word}


def _positional_names(kind: type[Task]) -> list[str]:
    parameters = constructor_parameters(kind).values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:  # An object's own hooks may raise anything.
        return False
    return True


def column_name(option: str, name: object) -> str:
    """Return the value of an option that names a column, or refuse it if it is no string."""
    if not isinstance(name, str):
        raise LazyDataError(f"{option}={name!r} is not usable; pass the name of a column")
    return name
