"""How ranks exchange a number: on the CPU if they can, and otherwise on each rank's own device."""

import os
import secrets
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_TRIAL_TIMEOUT = timedelta(seconds=60)
_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""The gloo group of the same ranks as each group without a CPU back end, or None if they could not connect."""


def exchange_device(group: Any, given: Any = None) -> Any:
    """Return the device for the tensors that this rank sends through `group`. `given` is the loader's `device=`."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for device in given, (group or dist.group.WORLD).bound_device_id:
        if device is not None and device.type in kinds and device.index is not None:
            return device
    return torch.device(kinds[0], _own_index(getattr(torch, kinds[0], None)))


def _own_index(devices: Any) -> int | None:
    """Return the number of this rank's device. `devices` is a module such as `torch.cuda`.

    Device 0 is current both where the user chose it and where they chose none. It counts as chosen if the process has
    memory there and none on the device of its `LOCAL_RANK`.
    """
    if not hasattr(devices, "current_device"):
        return None
    current, local = int(devices.current_device()), int(os.environ.get("LOCAL_RANK", 0))
    if current or not 0 < local < devices.device_count():
        return current
    reserved = getattr(devices, "memory_reserved", lambda index: 0)
    return 0 if reserved(0) and not reserved(local) else local


def largest_in_group(number: int, group: Any, device: Any) -> int:
    """Return the largest `number` of any rank. On a GPU, this waits for all the work that is queued there."""
    largest = torch.tensor([number], device=device)
    dist.all_reduce(largest, op=dist.ReduceOp.MAX, group=group)
    return int(largest.item())


def any_in_group(flag: bool, group: Any, given: Any = None) -> bool:
    """Return whether `flag` is true on any rank. Only the first call for a group waits for the GPU.

    A side stream would not do, as NCCL runs a group's calls in order, and so this one after the last step's gradients.
    """
    group = group or dist.group.WORLD
    if group not in _side_groups and (device := exchange_device(group, given)).type != "cpu":
        _side_groups[group] = _connect_side_group(group, device)
    if (side_group := _side_groups.get(group)) is None:
        return bool(largest_in_group(int(flag), group, exchange_device(group, given)))
    return _count_flags(flag, side_group) > 0


def _count_flags(flag: bool, side_group: Any) -> int:
    count = torch.tensor([int(flag)], device="cpu")
    side_group.allreduce([count]).wait()
    return int(count)


def _connect_side_group(group: Any, device: Any) -> Any:
    """Return a gloo group of the ranks of `group`, or None on all of them if any cannot connect.

    `new_group` would need the ranks outside `group` too, or else that all have made equally many groups, and would
    change the names of the user's later groups. So the ranks meet in the group's store, and torch keeps no record.
    """
    # The store may outlive a restart of the job, and still hold the addresses of that time.
    meeting = largest_in_group(secrets.randbits(62), group, device)

    def connect(name: str, timeout: timedelta) -> Any:
        store = dist.PrefixStore(f"lazydata/{meeting}/{name}", dist.distributed_c10d._get_process_group_store(group))
        return dist.ProcessGroupGloo(store, dist.get_rank(group), dist.get_world_size(group), timeout)

    # Gloo has one timeout for connecting and for waiting. A trial with a short one finds a network that it cannot use.
    fault = None
    try:
        trial = connect("trial", _TRIAL_TIMEOUT)
        _count_flags(True, trial)
    except (RuntimeError, AttributeError) as error:  # The second, if torch was built without gloo.
        fault = error
    if not largest_in_group(int(fault is not None), group, device):
        return connect("steps", _timeout_of(group, device))
    warnings.warn(
        f"the ranks could not connect by gloo ({fault or 'another rank failed'}), so with tail='repeat' each step "
        "waits for the GPU; set GLOO_SOCKET_IFNAME to a network that all ranks share, or use steps=N",
        stacklevel=1,
    )
    return None


def _timeout_of(group: Any, device: Any) -> timedelta:
    """Return how long to wait for a slow rank: torch's usual time, or the group's if the user has set a longer one."""
    try:
        return max(dist.default_pg_timeout, group._get_backend(device).options._timeout)
    except (RuntimeError, AttributeError):  # Not every back end tells.
        return dist.default_pg_timeout
