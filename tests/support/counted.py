"""Sources in which every token occurs once, so that batches show exactly what was lost or repeated."""

import json
from collections import Counter
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import transformers

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>"]


@cache
def counting_tokenizer(size=12_000):
    words = [*SPECIALS, *(f"w{id}" for id in range(len(SPECIALS), size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(zip(words, range(size), strict=True))))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = "pad_token", "unk_token", "cls_token", "sep_token", "mask_token", "eos_token"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **dict(zip(names, SPECIALS, strict=True)))


class Corpus:
    """A row's `id` is its first token."""

    def __init__(self, folder):
        self.folder, self.rows, self._next = folder, {}, len(SPECIALS)

    def add(self, name, files, format="parquet", group=7, prefix="part"):
        """`files` has the length of each row of each file. Returns the new rows."""
        (self.folder / name).mkdir(exist_ok=True, parents=True)
        known, added = self.rows.setdefault(name, []), []
        for lengths in files:
            rows = []
            for length in lengths:
                rows.append(list(range(self._next, self._next + length)))
                self._next += length
            path = self.folder / name / f"{prefix}-{rows[0][0]:06}.{format}"
            table = pa.table({"id": [row[0] for row in rows], "text": rows})
            if format == "parquet":
                pq.write_table(table, path, row_group_size=group)
            else:
                with pa.output_stream(path) as file:
                    file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
            added += rows
        known += added
        return added

    def path(self, name):
        return str(self.folder / name)

    def tokens(self, *names):
        return Counter(token for name in names for row in self.rows[name] for token in row)


def tokens_in(batches):
    found = Counter()
    for batch in batches:
        rows = batch["input_ids" if "input_ids" in batch else "text"]
        if "labels" in batch and "attention_mask" in batch:
            rows = batch["labels"].where(batch["labels"] >= 0, rows)
        for row in rows:
            found.update(token for token in (row if isinstance(row, list) else row.tolist()) if token >= len(SPECIALS))
    return found
