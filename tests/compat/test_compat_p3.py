import numpy as np
import pytest

from lazydata import LazyDataError
from lazydata.compat.p3 import find_task_splits_and_features, load_cached_task
from seqio_cache import write_numbers, write_split


def test_discovery_gives_finished_tasks_and_their_splits_in_order(tmp_path):
    for split in "test", "challenge.v1", "validation", "train", "adversarial":
        write_numbers(tmp_path / "wsc.fixed", split)
    write_numbers(tmp_path / "wsc.fixed", "empty", count=0)
    write_numbers(tmp_path / "glue" / "rte")
    write_numbers(tmp_path / "nothing", count=0)
    (write_numbers(tmp_path / "unfinished") / "COMPLETED").unlink()
    rte = {"splits": ["train"], "features": ["id"]}
    assert find_task_splits_and_features(tmp_path) == {
        "glue/rte": rte,
        "wsc.fixed": {"splits": ["train", "validation", "test", "adversarial", "challenge.v1"], "features": ["id"]},
    }
    assert find_task_splits_and_features(tmp_path / "glue" / "rte") == {"rte": rte}


def test_discovery_refuses_damage(tmp_path):
    with pytest.raises(LazyDataError, match="not a folder"):
        find_task_splits_and_features(tmp_path / "a")
    (write_numbers(tmp_path / "a", shards=2) / "train.tfrecord-00000-of-00002").unlink()
    with pytest.raises(LazyDataError, match="00000-of-00002"):
        find_task_splits_and_features(tmp_path)
    write_split(write_numbers(tmp_path / "a"), "test", {"x": ("int32", [])}, [{"x": [1]}])
    with pytest.raises(LazyDataError, match=r"differ in the features \['id', 'x'\]"):
        find_task_splits_and_features(tmp_path)


def test_examples_come_as_python_or_numpy_values(tmp_path):
    features = {"grid": ("int32", [None, 2]), "ragged": ("int32", [None, None]), "text": ("string", [])}
    records = [
        {"grid": [1, 2, 3, 4], "ragged": [1, 2, 3], "_rl:0:ragged": [1, 2], "text": ["é".encode()]},
        {"text": [b""]},
    ]
    examples = load_cached_task(write_split(tmp_path, "test", features, records, shards=2), "test")
    assert len(examples) == 2
    assert list(examples) == [
        {"grid": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]], "text": "é"},
        {"grid": [], "ragged": [], "text": ""},
    ]
    full, empty = examples.as_numpy_iterator()
    np.testing.assert_array_equal(full["grid"], np.int32([[1, 2], [3, 4]]), strict=True)
    assert [row.tolist() for row in full["ragged"]] == [[1], [2, 3]]
    assert (full["text"], len(empty["grid"])) == ("é".encode(), 0)


def test_seqios_legacy_cache(data):
    task = data / "seqio" / "cached_plaintext_task"
    features = ["inputs", "inputs_pretokenized", "targets", "targets_pretokenized"]
    assert find_task_splits_and_features(task) == {task.name: {"splits": ["train"], "features": features}}
    first = next(load_cached_task(task, "train").as_numpy_iterator())
    assert (first["inputs"].dtype, first["inputs_pretokenized"]) == (np.int32, b"complete: this")
