"""examples/fault_tolerant.py as real torchft replicas on loopback."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import torch

from launch import JOBS, environment, free_port
from servers import in_process, rows_recipe, status_of, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchft"), reason="torchft is missing; install lazydata[torchft]"),
    pytest.mark.xdist_group("distributed"),
]
ROWS = 800
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1"}
VICTIMS = ["before_commit", "after_commit", "beside_idle", "last"]


@contextmanager
def running(log, *command):
    """A process, which is killed at the end along with its children. It inherits no settings for torchft."""
    env = environment(CUDA_VISIBLE_DEVICES="", no_proxy="*")
    env = {name: value for name, value in env.items() if not name.startswith(("TORCHFT_", "OTEL_"))}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_replicas(folder):
    """Run the epoch to its end, and return the server's status."""
    bind, log = f"127.0.0.1:{free_port()}", folder / "replicas.log"
    lighthouse_command = [Path(sysconfig.get_path("scripts")) / "torchft_lighthouse", f"--bind={bind}"]
    lighthouse_command += ["--min_replicas=1", "--heartbeat_timeout_ms=2500"]
    with (
        running(folder / "lighthouse.log", *lighthouse_command) as lighthouse,
        in_process(rows_recipe(folder, [ROWS // 8] * 8), lanes=8, epochs=1, lease_seconds=5) as address,
    ):
        job = [JOBS / "dying_replicas.py", folder, str(ROWS), f"--server={address}", f"--lighthouse=http://{bind}"]
        with running(log, sys.executable, *job) as replicas:
            links = psutil.Process(lighthouse.pid).net_connections
            wait_until(lambda: lighthouse.poll() is not None or links(), 90)
            assert lighthouse.returncode is None, (folder / "lighthouse.log").read_text()
            assert {link.laddr.ip for link in links()} <= LOOPBACK
            with suppress(subprocess.TimeoutExpired):
                replicas.wait(200)
            assert replicas.returncode == 0, log.read_text()[-6000:]
        return status_of(address)


def test_each_row_is_trained_on_once_though_a_replica_is_killed_and_rejoins(tmp_path):
    status = run_replicas(tmp_path)

    weights, rejoined = (torch.load(tmp_path / f"{name}.pt") for name in ("survivor", "last"))
    assert weights["tally"].tolist() == [1] * ROWS
    torch.testing.assert_close(rejoined, weights, rtol=0, atol=0)
    assert status["acknowledged"] == ROWS

    logs = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in tmp_path.glob("*.jsonl")}
    steps = [entry for log in logs.values() for entry in log if entry["event"] != "killed"]
    assert sorted(id for entry in steps if entry["event"] == "committed" for id in entry["ids"]) == list(range(ROWS))
    assert all(logs[name][0]["healed"] and logs[name][0]["step"] > 1 for name in VICTIMS)

    for name, outcome in {"before_commit": "failed", "after_commit": "committed", "beside_idle": "committed"}.items():
        death = logs[name][-1]
        attempt = next(entry for entry in logs["survivor"] if entry["step"] == death["step"])
        assert death["event"] == "killed" and death["ids"]
        assert attempt["event"] == outcome
        assert name != "beside_idle" or not attempt["ids"]

    assert max(entry["listeners"] for entry in steps) >= 4  # The store, the manager, the checkpoints and gloo.
    assert {host for entry in steps for host in entry["hosts"]} <= LOOPBACK
    assert {urlsplit(url).hostname for entry in steps for url in entry["urls"]} <= LOOPBACK
    assert not any(entry["exports"] for entry in steps)
