"""Parquet files of any size that take no room: a few real row groups, over and over, under one footer."""

from bisect import bisect_right
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq


class Repeated:
    """The bytes of a file with `groups` row groups, which are `tables` in turn. It has a length and can be sliced."""

    def __init__(self, tables, groups, **options):
        self._parts, schema = [b"PAR1"], tables[0].schema
        stored = [_written(table, options) for table in tables]
        listed, position, rows = [], 4, 0
        for group in range(groups):
            body, footer = stored[group % len(tables)]
            listed.append(_moved(footer[4][1][1][0], position - 4))
            self._parts.append(body)
            position, rows = position + len(body), rows + len(tables[group % len(tables)])
        footer = _encoded(_STRUCT, stored[0][1] | {3: (_I64, rows), 4: (_LIST, (_STRUCT, listed))})
        self._parts.append(footer + len(footer).to_bytes(4, "little") + b"PAR1")
        self._starts = [0, *accumulate(map(len, self._parts))]
        self.footer_bytes, self.rows = len(footer), rows
        metadata = pq.read_metadata(pa.BufferReader(self._parts[-1]))
        self.column_bytes = {
            name: sum(metadata.row_group(group).column(column).total_compressed_size for group in range(groups))
            for column, name in enumerate(schema.names)
        }

    def __len__(self):
        return self._starts[-1]

    def __getitem__(self, span):
        start, stop, _ = span.indices(len(self))
        parts = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1))
        return b"".join(self._parts[n][max(0, start - self._starts[n]) : stop - self._starts[n]] for n in parts)


def _written(table, options):
    """The bytes of a table's one row group, and its file's footer."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=len(table), **options)
    data = sink.getvalue().to_pybytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[4:start], _decoded(_STRUCT, iter(data[start:]))


def _moved(group, by):
    def shifted(struct, *fields):
        return struct | {field: (_I64, struct[field][1] + by) for field in fields if struct.get(field, (0, 0))[1]}

    chunks = [shifted(chunk, 2) | {3: (_STRUCT, shifted(chunk[3][1], 9, 10, 11))} for chunk in group[1][1][1]]
    return shifted(group, 5) | {1: (_LIST, (_STRUCT, chunks))}


# Thrift's compact protocol. A struct is a dict from a field's id to its type and value; a list is a type and items.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def _number(data):
    byte = next(data)
    return byte & 127 | (_number(data) << 7 if byte > 127 else 0)


def _decoded(kind, data):
    if kind == _STRUCT:
        fields, field = {}, 0
        while byte := next(data):
            field = field + (byte >> 4) if byte >> 4 else _number(data) // 2
            fields[field] = byte & 15, None if byte & 15 <= _FALSE else _decoded(byte & 15, data)
        return fields
    if kind == _LIST:
        count, kind = divmod(next(data), 16)
        return kind, [_decoded(kind, data) for _ in range(_number(data) if count == 15 else count)]
    if kind in (_I16, _I32, _I64):
        value = _number(data)
        return value >> 1 ^ -(value & 1)
    return bytes(next(data) for _ in range(_number(data) if kind == _BINARY else 8 if kind == _DOUBLE else 1))


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _encoded(kind, value):
    if kind == _STRUCT:
        fields = (bytes([own]) + _varint(2 * field) + _encoded(own, item) for field, (own, item) in value.items())
        return b"".join(fields) + b"\0"
    if kind == _LIST:
        return (
            bytes([240 | value[0]]) + _varint(len(value[1])) + b"".join(_encoded(value[0], item) for item in value[1])
        )
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    return _varint(len(value)) + value if kind == _BINARY else value or b""
