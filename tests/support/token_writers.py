"""Token files of any size, laid out as their writers do. `tests/token_files/written` holds these to the real ones."""

import gzip
import struct

import numpy as np

EOS = 5  # That of the toy tokenizers.
_MEGATRON_CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}


def random_documents(count, longest=400, seed=0, end=(EOS,)):
    """Lists of ids that the toy tokenizers have, and that are not special."""
    rng = np.random.default_rng(seed)
    return [[*rng.integers(6, 300, length).tolist(), *end] for length in rng.integers(8, longest, count)]


def flat(documents):
    return [token for document in documents for token in document]


def write_raw(path, documents, dtype="uint16"):
    np.array(flat(documents), dtype).tofile(path)
    return path


def write_megatron_index(path, lengths, firsts, dtype="uint16"):
    lengths = np.asarray(lengths, "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _MEGATRON_CODES[dtype], len(lengths), len(firsts))
    path.write_bytes(header + lengths.tobytes() + offsets.tobytes() + np.asarray(firsts, "<i8").tobytes())


def write_megatron(folder, documents, dtype="uint16", name="a", sequence_length=10**9):
    lengths, firsts = [], [0]
    for document in documents:
        lengths += [min(sequence_length, len(document) - start) for start in range(0, len(document), sequence_length)]
        firsts.append(len(lengths))
    write_megatron_index(folder / f"{name}.idx", lengths, firsts, dtype)
    return write_raw(folder / f"{name}.bin", documents, dtype)


def write_datatrove(folder, documents, dtype="uint16", name="a"):
    ends = np.cumsum([len(document) for document in documents], dtype="<u8")
    ends.tofile(folder / f"{name}.ds.index")
    (folder / f"{name}.ds.metadata").write_text(f"toy|{np.dtype(dtype).itemsize}\n{len(flat(documents))}\n1 kT")
    return write_raw(folder / f"{name}.ds", documents, dtype)


def write_olmo(folder, documents, dtype="uint32", name="a"):
    ends = np.cumsum([len(document) for document in documents]).tolist()
    lines = (f"{start},{end},id,toy.jsonl,1\r\n" for start, end in zip([0, *ends], ends, strict=False))
    (folder / f"{name}.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return write_raw(folder / f"{name}.npy", documents, dtype)


def write_llm_c(folder, documents, dtype="uint16", name="a", header=(20240520, 1, 0)):
    ids, (magic, version, width) = np.array(flat(documents), dtype), header
    path = folder / f"{name}.bin"
    path.write_bytes(struct.pack("<4i", magic, version, len(ids), width).ljust(1024, b"\0") + ids.tobytes())
    return path
