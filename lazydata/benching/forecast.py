"""From the runs of one rank to what a machine's ranks would wait for data."""

from collections.abc import Sequence
from typing import Any

from lazydata.benching.runs import LONG_START_SHARE, Run, spread

_MOST_REPLAYED = 200_000


def forecast(top: Run, paced: Run, *, step_time: float, ranks: int, cores: int, queued: int) -> dict[str, Any]:
    """Return the share of the time that a rank would wait, and the cores that all `ranks` need.

    The `paced` run alone would flatter the loader: it has the machine to itself, and may live off its first shuffle
    windows to the end. So the share is the worst of four estimates, three of them from the run at the `top` rate.
    `queued` is the number of batches that the loader can hold ready.
    """
    batch_seconds, batch_cpu_seconds = top.seconds / len(top.waits), top.cpu_seconds / len(top.waits)
    cores_needed = ranks * batch_cpu_seconds / step_time
    paced_wait, paced_steps = sum(paced.waits[1:]), max(len(paced.waits) - 1, 1)
    shares = {
        "paced": paced_wait / (paced_wait + paced_steps * step_time),
        "rate": 1 - step_time / max(batch_seconds, step_time),
        "cores": 1 - cores / max(cores_needed, cores),
        "stalls": replayed_wait_share(top.waits[:_MOST_REPLAYED], step_time, queued),
    }
    return {
        "step_time": step_time,
        "wait_share": max(shares.values()),
        "wait_shares": shares,
        "cores_needed": cores_needed,
        "cores": cores,
        "batch_seconds": batch_seconds,
        "batch_cpu_seconds": batch_cpu_seconds,
        "is_rough": top.start_seconds > LONG_START_SHARE * top.seconds,
        "first_batch_seconds": paced.start_seconds,
        "waits": spread(paced.waits[1:]),
    }


def replayed_wait_share(making_times: Sequence[float], step_time: float, queued: int) -> float:
    """Return the share of its time that a loop waits, if batches take these times to make and `queued` can be ready."""
    taken_at, made_at, waited = [0.0], 0.0, 0.0
    for making_time in making_times:
        has_room_at = taken_at[-queued] if len(taken_at) >= queued else 0.0
        made_at = max(made_at, has_room_at) + making_time
        asked_at = taken_at[-1] + step_time
        waited += max(made_at - asked_at, 0.0)
        taken_at.append(max(made_at, asked_at))
    return waited / taken_at[-1] if waited else 0.0
