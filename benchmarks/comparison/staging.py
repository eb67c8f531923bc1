"""Puts each work's data in place as local files, so that every contender reads the same bytes."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from contenders.works import GZIP, PARQUET, Corpus, Work
from harness import Figures, Meter

_DEFAULT_MEGABYTES = 50
_ROWS_PER_GROUP, _LONG_ROWS_PER_GROUP = 1000, 100
_CHECK_EVERY = 100


def stage(meter: Meter, works: dict[str, Work], scratch: Path, megabytes: float | None) -> Figures:
    """Return under "works" each work with its files in place, or the message that says why it cannot run."""
    from lazydata import LazyDataError

    staged: dict[str, Work | str] = {}
    for name, work in works.items():
        try:
            staged[name] = _stage_work(replace(work, folder=scratch / name), megabytes)
        except LazyDataError as error:
            staged[name] = str(error)
    return {"works": staged}


def _stage_work(work: Work, megabytes: float | None) -> Work:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    import lazydata as ld
    from contenders.with_lazydata import Pipeline

    (work.folder / "flat").mkdir(parents=True)
    encoder = ld.Encoder(work.tokenizer)
    backend, wrapper = encoder.tokenizer.backend, encoder.tokenizer.wrapper
    if backend is None or wrapper is None:
        raise ld.LazyDataError("the peers need a fast tokenizer with its configuration; pass a Hub name or a folder")
    (work.folder / "tokenizer.json").write_text(backend.to_json(), encoding="utf-8")
    folders = [_as_parquet(work, number, megabytes) for number in range(len(work.corpora))]
    corpora = tuple(Corpus(str(f), weight=c.weight) for f, c in zip(folders, work.corpora, strict=True))
    work = replace(work, corpora=corpora, end_id=wrapper.eos_token_id, model=backend.kind)
    files = replace(work, format=PARQUET).files
    work = _flattened(work, files)

    columns = [name for name in work.columns if name != "answers"]
    tables = [pq.read_table(file, columns=columns) for file in files]
    texts = pa.concat_arrays([t[name].cast(pa.large_string()).combine_chunks() for t in tables for name in columns])
    ids = encoder.encode(texts)
    for row in range(0, len(texts), _CHECK_EVERY):
        if texts[row].is_valid and ids[row].as_py() != backend.encode(texts[row].as_py()).ids:
            raise ld.LazyDataError(f"text {row} got other ids than its tokenizer gives; please report this")
    ids = pa.concat_arrays([ids] * work.copies)
    np.save(work.folder / "ids.npy", ids.values.to_numpy().astype(np.min_scalar_type(encoder.tokenizer.size)))
    np.save(work.folder / "bounds.npy", ids.offsets.to_numpy())
    work = replace(
        work,
        tokens=len(ids.values),
        rows=sum(map(len, tables)) * work.copies,
        megabytes=texts.nbytes * work.copies / 1e6,
    )
    with Pipeline(work).loader as loader:  # Fills the caches of kernels and tokenizers.
        if next(iter(loader), None) is None:
            raise ld.LazyDataError("the corpus gives no batch; pass a larger one")
    return work


def _flattened(work: Work, files: list[str]) -> Work:
    """Put all files into the folder `flat`. A work with copies then reads them there, in its own format."""
    import pyarrow.parquet as pq

    flat = work.folder / "flat"
    for number, file in enumerate(files):
        first = flat / f"00-{number:05}.{work.format}"
        if work.copies == 1:
            first.symlink_to(file)
        elif work.format == GZIP:
            lines = "".join(json.dumps(row, default=str) + "\n" for row in pq.read_table(file).to_pylist())
            first.write_bytes(gzip.compress(lines.encode(), 1))
        else:
            pq.write_table(pq.read_table(file), first, row_group_size=_LONG_ROWS_PER_GROUP)
        for copy in range(1, work.copies):
            shutil.copyfile(first, flat / f"{copy:02}-{number:05}.{work.format}")
    return work if work.copies == 1 else replace(work, corpora=(Corpus(str(flat)),))


def _as_parquet(work: Work, number: int, megabytes: float | None) -> Path:
    """A local Parquet folder as it is; of anything else, or under a limit, a copy of the first rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    import lazydata as ld

    corpus = work.corpora[number]
    local = sorted(Path(corpus.location).glob("*.parquet"))
    if local and megabytes is None and corpus.column == "text" and {*work.columns} <= {*pq.read_schema(local[0]).names}:
        return Path(corpus.location).absolute()
    columns: Any = work.columns if work.task == "qa" else {corpus.column: "text"}
    rows = ld.source(corpus.location, corpus.config, split=corpus.split, columns=columns)
    room = (megabytes or _DEFAULT_MEGABYTES) * 1e6 / len(work.corpora)
    tables = []
    with rows.batches(10, epochs=1) as loader:
        for batch in loader:
            tables.append(pa.table(dict(batch)))
            room -= tables[-1].nbytes
            if room <= 0:
                break
    if not tables:
        raise ld.LazyDataError(f"{corpus.location} has no rows; pass another corpus")
    folder = work.folder / f"corpus-{number}"
    folder.mkdir()
    table = pa.concat_tables(tables, promote_options="default").combine_chunks()
    pq.write_table(table, folder / "train.parquet", row_group_size=_ROWS_PER_GROUP)
    return folder
