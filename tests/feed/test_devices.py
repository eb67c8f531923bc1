"""Which thread copies a batch to its device, and which device carries what ranks tell each other."""

import json
import os
import threading

import pytest
import torch
import torch.distributed as dist

import lazydata as ld
from corpus import write_rows
from launch import run
from lazydata.feed.device import Transfer


def test_only_the_training_thread_uses_a_device_other_than_cuda(tmp_path, monkeypatch):
    threads, to = set(), torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda *given: threads.add(threading.current_thread()) or to(*given))
    batches = list(ld.source(write_rows(tmp_path, [20])).batches(4, epochs=1, device="meta"))
    assert [batch["id"].device.type for batch in batches] == ["meta"] * 5
    assert threads == {threading.current_thread()}


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_batches_reach_an_apple_gpu_while_it_computes(tmp_path):
    loader = ld.source(write_rows(tmp_path, [4000], group=500)).batches(8, epochs=1, device="mps")
    assert int(sum(batch["id"].sum() for batch in loader)) == sum(range(4000))


class Sent(Exception):
    """Ends an exchange at its first tensor, and holds that tensor's device."""


@pytest.mark.parametrize("ask", [lambda loader: next(iter(loader)), ld.Loader.gather_state], ids=["step", "gather"])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, "cuda:1"),
        ({"device": "cuda"}, "cuda:1"),
        ({"device": "cuda:3", "bound": "cuda:2"}, "cuda:3"),
        ({"bound": "cuda:2", "current": 3}, "cuda:2"),
        ({"current": 3}, "cuda:3"),
        ({"used": [0]}, "cuda:0"),
        ({"used": [0, 1]}, "cuda:1"),
        ({"count": 1}, "cuda:0"),
        ({"backends": "cpu:gloo,cuda:nccl"}, "cpu"),
    ],
)
def test_an_exchange_uses_the_device_of_its_rank(tmp_path, monkeypatch, ask, case, expected):
    def send(values, device):
        raise Sent(str(device))

    class Group:
        bound_device_id = torch.device(case["bound"]) if "bound" in case else None

    backends = case.get("backends", "cuda:nccl")
    answers = {"is_initialized": True, "get_rank": 1, "get_world_size": 2}
    for name, answer in (answers | {"get_backend": backends, "get_backend_config": backends}).items():
        monkeypatch.setattr(dist, name, lambda group=None, answer=answer: answer)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: case.get("current", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: case.get("count", 4))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index in case.get("used", []))
    monkeypatch.setattr("lazydata.feed.collate.Transfer", lambda device: Transfer(None))
    monkeypatch.setattr(torch, "tensor", send)
    rows = ld.source(write_rows(tmp_path, [8]))
    with pytest.raises(Sent, match=f"^{expected}$"):
        ask(rows.batches(2, epochs=1, tail="repeat", group=Group(), device=case.get("device")))


def exchanged(tmp_path, backend, **environment):
    run("exchange.py", write_rows(tmp_path / "rows", [21]), tmp_path, backend, ranks=2, **environment)
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_steps_make_no_call_on_a_gpu_group(tmp_path):
    seen = exchanged(tmp_path, "gloo")
    first, second = (found["plain"]["batches"] for found in seen)
    assert len(first) == len(second) and {id for batch in first + second for id in batch} == set(range(21))
    for rank, found in enumerate(seen):
        assert all(case["batches"] == found["plain"]["batches"] for case in found.values())
        assert [found[name]["calls"] for name in ("first", "second", "own group")] == [2, 0, 2]
        assert found["first"]["devices"] == found["unreachable"]["devices"] == [f"cuda:{rank}"]
        assert found["unreachable"]["calls"] > len(first)
        assert sum("GLOO_SOCKET_IFNAME" in message for message in found["unreachable"]["warnings"]) == 1


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_step_under_nccl_does_not_wait_for_the_gpu(tmp_path):
    first, second = exchanged(tmp_path, "nccl", GPUS=os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
    assert not first["waited"] and not second["waited"]
    assert first["state"] == second["state"]
