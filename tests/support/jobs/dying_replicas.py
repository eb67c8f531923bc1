"""Runs examples/fault_tolerant.py as a survivor, and as a victim that is killed three times and always rejoins.

Takes a folder, the number of rows and the example's options. Each process leaves a log in the folder, and those that
end well leave their weights. The weights include `tally`, in which training on a row adds one at that row's id.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch._dynamo  # An optimizer imports this, which takes seconds. The replicas are forked so as to share that.

from launch import EXAMPLES
from lazydata.service.peer.client import RemoteLoader
from servers import wait_until

folder, row_count, options = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
forking = multiprocessing.get_context("fork")
survivor_is_alone, victim_is_joining = forking.Event(), forking.Event()
survivor_step, survivor_idle_steps = forking.RawValue("i"), forking.RawValue("i")
victim_awaits_batch = forking.RawValue("b")


def run_replica(name, batch_size):
    sys.path.insert(0, str(EXAMPLES))
    import fault_tolerant as example
    from torchft import Manager, otel

    announce, acknowledge, should_commit = RemoteLoader.announce, RemoteLoader.acknowledge, Manager.should_commit
    start_quorum = Manager.start_quorum
    batch_ids, announced_steps = [], []

    def log(event, **fields):
        with (folder / f"{name}.jsonl").open("a") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    def die(step):
        log("killed", step=step, ids=batch_ids)
        survivor_is_alone.clear()
        victim_is_joining.clear()
        os.kill(os.getpid(), signal.SIGKILL)

    class TallyingModel(example.Model):
        def __init__(self):
            super().__init__()
            self.tally = torch.nn.Parameter(torch.zeros(row_count))

        def forward(self, batch):
            batch_ids[:] = map(int, batch["id"])
            return super().forward(batch) - self.tally[batch_ids].sum() / example.LEARNING_RATE

    def start_quorum_and_tell(manager):
        batch_ids.clear()
        start_quorum(manager)
        if name != "survivor":
            victim_is_joining.set()

    def announce_or_die(loader, step):
        assert announce(loader, step)
        announced_steps.append(step)
        if name != "survivor":
            victim_awaits_batch.value = False
        if name == "before_commit" and len(announced_steps) == 3:
            die(step)
        return True

    def acknowledge_or_die(loader, step):
        is_due = {"after_commit": len(announced_steps) >= 3, "beside_idle": survivor_idle_steps.value >= 3}
        if is_due.get(name) and step in announced_steps:
            wait_until(lambda: survivor_step.value >= step, 60)
            die(step)
        acknowledge(loader, step)

    def should_commit_and_log(manager):
        step, participates = manager.current_step() + 1, manager.is_participating()
        is_committed = should_commit(manager)
        links = psutil.Process().net_connections()
        log(
            "committed" if is_committed else "failed",
            step=step,
            ids=batch_ids if participates else [],
            healed=not participates,
            hosts=sorted({end.ip for link in links for end in (link.laddr, link.raddr) if end}),
            listeners=sum(link.status == psutil.CONN_LISTEN for link in links),
            urls=[manager._manager.address(), manager._checkpoint_transport.metadata()],
            exports=bool(otel._LOGGER_PROVIDER or logging.getLogger("torchft_commits").handlers),
        )
        if name == "survivor" and is_committed:
            survivor_step.value = step
            survivor_idle_steps.value = 0 if batch_ids else survivor_idle_steps.value + 1
            if is_alone := manager.num_participants() == 1:
                survivor_is_alone.set()
                assert victim_is_joining.wait(120)
            if is_alone or victim_awaits_batch.value:  # It must not finish the epoch before the victim is back.
                time.sleep(0.3)
        return is_committed

    example.Model = TallyingModel
    RemoteLoader.announce, RemoteLoader.acknowledge = announce_or_die, acknowledge_or_die
    Manager.start_quorum, Manager.should_commit = start_quorum_and_tell, should_commit_and_log
    sys.argv[1:] = [*options, f"--name={name}", f"--batch-size={batch_size}", f"--out={folder / name}.pt"]
    example.main()


def start(name, batch_size):
    process = forking.Process(target=run_replica, args=(name, batch_size), daemon=True)
    process.start()
    return process


def expect_exit(process, code):
    process.join(120)
    assert process.exitcode == code, process


survivor = start("survivor", 16)
# With one row in a batch, the third victim is still in its lane when the survivor has finished all the others.
for name, batch_size in [("before_commit", 4), ("after_commit", 4), ("beside_idle", 1), ("last", 4)]:
    assert survivor_is_alone.wait(120)
    victim_awaits_batch.value = name != "last"  # No rows may be left for the last.
    expect_exit(start(name, batch_size), 0 if name == "last" else -signal.SIGKILL)
expect_exit(survivor, 0)
