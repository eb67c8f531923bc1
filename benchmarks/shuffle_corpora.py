"""Generated corpora in the shapes that trouble a shuffle. Rows have an `id`, and a `label` that is their file's."""

from collections.abc import Sequence
from pathlib import Path

SHAPES = {
    "37 equal files": [1.0] * 37,
    "lognormal sizes": [],
    "one file of 11 row groups": [1.0],
    "one big file among 41 small": [41.0] + [1.0] * 41,
}


def shape(name: str, rows: int) -> list[int]:
    """The rows of each file."""
    import numpy as np

    shares = np.array(SHAPES[name] or np.random.default_rng(0).lognormal(0, 1, 40))
    return np.ceil(shares / shares.sum() * rows).astype(int).tolist()


def write(folder: Path, files: Sequence[int], row_bytes: int, ending: str, group_rows: int | None = None) -> Path:
    """Texts are random letters, so that no dictionary and no codec makes them much smaller."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    random, first = np.random.default_rng(0), 0
    letters = random.integers(ord("a"), ord("z") + 1, max(files) * row_bytes + len(files), np.uint8)
    for label, count in enumerate(files):
        buffers = [None, pa.py_buffer(np.arange(count + 1) * row_bytes), pa.py_buffer(letters[label:])]
        texts = pa.Array.from_buffers(pa.large_string(), count, buffers)
        path = folder / f"{label:03}.{ending}"
        if ending == "parquet":
            table = pa.table({"id": np.arange(first, first + count), "label": np.full(count, label), "text": texts})
            pq.write_table(table, path, row_group_size=group_rows)
        else:
            with pa.output_stream(path, buffer_size=1 << 20) as stream:
                for row, text in enumerate(texts.to_pylist(), first):
                    stream.write(f'{{"id": {row}, "label": {label}, "text": "{text}"}}\n'.encode())
        first += count
    return folder
