"""Writes seqio caches with protobuf and the `tfrecord` package, so that no code of lazydata makes them."""

import json

from tfrecord.writer import TFRecordWriter

KINDS = {int: "int", float: "float", bytes: "byte"}


def write_split(folder, split, features, records, *, shards=1):
    """`features` maps names to (dtype, shape), and a record maps names to flat lists. Empty lists are left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        writer = TFRecordWriter(str(folder / f"{split}.tfrecord-{shard:05}-of-{shards:05}"))
        for record in records[len(records) * shard // shards : len(records) * (shard + 1) // shards]:
            writer.write({name: (values, KINDS[type(values[0])]) for name, values in record.items() if values})
        writer.close()
    write_metadata(folder, split, features, len(records), shards)
    return folder


def write_metadata(folder, split, features, examples, shards):
    declared = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in features.items()}
    info = {"features": declared, "num_shards": shards, "seqio_version": "0.0.6"}
    (folder / f"info.{split}.json").write_text(json.dumps(info if examples else {}))
    (folder / f"stats.{split}.json").write_text(json.dumps({"examples": examples}))
    (folder / "COMPLETED").touch()


def write_numbers(folder, split="train", *, count=6, shards=1):
    return write_split(folder, split, {"id": ("int32", [])}, [{"id": [i]} for i in range(count)], shards=shards)
