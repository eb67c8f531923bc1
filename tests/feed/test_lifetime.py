"""Faults reach the training loop, and nothing is left behind."""

import gc
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import ids, take, write_rows
from launch import environment
from lazydata.order.slots import SlotBatcher


@pytest.mark.slow
def test_dropped_loaders_leave_nothing_behind(tmp_path):
    stream = ld.source(write_rows(tmp_path, [200] * 20, group=100)).shuffle(50)

    def footprint(rounds):
        for _ in range(rounds):
            next(iter(stream.batches(4)))
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), psutil.Process().memory_info().rss

    threads, files, memory = footprint(10)
    later = footprint(100)
    assert later[0] <= threads
    assert later[1] <= files
    assert later[2] < memory + 100e6


def test_closing_frees_the_windows_without_a_garbage_collection(tmp_path):
    loader = ld.source(write_rows(tmp_path, [2000] * 8)).shuffle(1000).batches(4)
    gc.collect()
    gc.disable()
    try:
        with loader:
            take(loader, 16)
        assert not [found for found in gc.get_objects() if type(found) is SlotBatcher]
    finally:
        gc.enable()


@pytest.mark.parametrize("fault", [ValueError("bad row"), SystemExit(0), StopIteration()])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_in_user_code_names_the_row(tmp_path, fault, workers):
    def check(row):
        if row["id"] == 50:
            raise fault
        return row

    loader = ld.source(write_rows(tmp_path, [100])).map(check).batches(4)
    with pytest.raises(ld.LazyDataError, match=rf"part-000\.parquet, row 5[01]: .*{type(fault).__name__}"):
        take(DataLoader(loader, None, num_workers=workers), 100)


@pytest.mark.parametrize("format", ["parquet", "jsonl.gz"])
@pytest.mark.slow
def test_a_truncated_file_is_an_error_every_time(tmp_path, format):
    write_rows(tmp_path, [500, 500], format=format)
    cut = tmp_path / f"part-001.{format}"
    cut.write_bytes(cut.read_bytes()[:-200])
    iterator = iter(ld.source(tmp_path).batches(10, epochs=1))
    for _ in range(2):
        with pytest.raises(ld.LazyDataError, match="part-001"):
            list(iterator)


def test_the_state_survives_a_fault(tmp_path):
    folder, broken = write_rows(tmp_path, [2000]), [True]
    stream = ld.source(folder).filter(lambda row: 1 / (row["id"] != 1500 or not broken))
    loader, seen = stream.batches(10, epochs=1), []
    with pytest.raises(ld.LazyDataError):
        seen.extend(loader)
    broken.clear()
    resumed = stream.batches(10, epochs=1)
    resumed.load_state_dict(loader.state_dict())
    assert ids(seen) + ids(resumed) == list(range(2000))


def script(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_script_that_takes_one_batch_exits_cleanly(tmp_path):
    code = """
import os, sys
before = dict(os.environ)
import lazydata as ld
assert dict(os.environ) == before and "torch" not in sys.modules
batches = iter(ld.source(sys.argv[1]).shuffle(100_000).batches(4))
next(batches)
sys.exit(7)
"""
    with script(code, write_rows(tmp_path, [5000] * 4, group=500)) as process:
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (7, "")


def test_stats_tell_a_starved_trainer_from_a_fed_one(tmp_path):
    gate = threading.Semaphore(1)
    stream = ld.source(write_rows(tmp_path, [512]))
    loader = stream.filter(lambda batch: [gate.acquire()] * len(batch["id"]), batched="dict").batches(256, epochs=1)
    batches = iter(loader)
    next(batches)
    assert loader.stats()["wait_seconds"] == 0
    threading.Timer(0.3, gate.release).start()
    next(batches)
    assert loader.stats()["wait_seconds"] > 0
    assert 0 < loader.stats()["wait_share"] <= 1


def test_tensors_arrive_on_the_device(tmp_path):
    batch = next(iter(ld.source(write_rows(tmp_path, [8])).batches(4, device="meta")))
    assert batch["id"].device.type == "meta"
    assert batch["text"][0] == "row 0"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_gpu_batches_are_not_overwritten_while_work_is_queued(tmp_path):
    stream = ld.source(write_rows(tmp_path, [100_000], group=5000), columns=["id"]).shuffle(1000)
    sums = []
    for batch in stream.batches(512, steps=300, device="cuda"):
        assert batch["id"].is_cuda
        torch.cuda._sleep(2_000_000)  # The sum runs long after the batch was dropped and later ones were copied.
        sums.append(batch["id"].sum())
    assert [int(total) for total in sums] == [int(batch["id"].sum()) for batch in stream.batches(512, steps=300)]
