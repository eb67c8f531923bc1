"""Runs `tail="repeat"` on groups without a CPU back end. Each rank writes what it saw as JSON.

With "nccl" it needs a GPU for each rank. With "gloo" the groups only pose as NCCL's, and their calls are counted.
"""

import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import lazydata as ld

folder, out, backend = sys.argv[1:]
if backend == "nccl":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["GPUS"]  # The launcher hides them.
dist.init_process_group(backend, timeout=timedelta(seconds=30))
rank, rows = dist.get_rank(), ld.source(folder)


def repeated(**options):
    return rows.batches(2, epochs=1, tail="repeat", **options)


def on_gpus():
    """No current device is set, so NCCL would refuse two ranks on device 0."""
    loader = repeated()
    batches = iter(loader)
    next(batches)
    with torch.cuda.device(int(os.environ["LOCAL_RANK"])):
        torch.cuda._sleep(5_000_000_000)
        queued = torch.cuda.current_stream().record_event()
        next(batches)
        waited = queued.query()
    return {"waited": waited, "state": loader.gather_state()}


def on_cpus():
    devices, all_reduce, tensor = [], dist.all_reduce, torch.tensor

    def tensor_on_cpu(values, device=None):
        if device is not None and str(device) != "cpu":
            devices.append(device)
        return tensor(values)

    def epoch(**options):
        devices.clear()
        with mock.patch.object(dist, "all_reduce", wraps=all_reduce) as calls:
            batches = [batch["id"].tolist() for batch in repeated(**options)]
        return {"batches": batches, "calls": calls.call_count, "devices": sorted(set(map(str, devices)))}

    own, unreachable = dist.new_group([0, 1]), dist.new_group([0, 1])
    dist.new_group([0])  # The ranks now know of different numbers of groups.
    found = {"plain": epoch()}
    with (
        mock.patch.object(dist, "get_backend", return_value="nccl"),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, device_count=lambda: 2),
        mock.patch.object(torch, "tensor", tensor_on_cpu),
    ):
        found |= {"first": epoch(), "second": epoch(), "own group": epoch(group=own)}
        with (
            mock.patch("lazydata.feed.exchange._TRIAL_TIMEOUT", timedelta(seconds=1)),
            mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "missing"} if rank else {}),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            found["unreachable"] = epoch(group=unreachable) | {"warnings": [str(one.message) for one in caught]}
    dist.barrier(dist.new_group([0, 1]))
    return found


Path(out, f"{rank}.json").write_text(json.dumps(on_gpus() if backend == "nccl" else on_cpus()))
dist.destroy_process_group()
