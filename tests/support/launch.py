"""Real processes for tests: plain scripts and torchrun jobs on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
JOBS = SUPPORT / "jobs"
ROOT = SUPPORT.parents[1]
EXAMPLES = ROOT / "examples"
# Scripts borrow from the tests that start them.
PYTHONPATH = os.pathsep.join(
    map(str, [ROOT, *(SUPPORT.parent / name for name in ("support", "sources", "tasks", "text"))])
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return os.environ | settings | {name: str(value) for name, value in extra.items()}


def run(script, *arguments, ranks=None, check=True, timeout=270, **extra):
    """Run a script (by default one in JOBS) on the CPU, under torchrun if `ranks` is given."""
    launcher = []
    if ranks:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        launcher += [f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, str(JOBS / script), *map(str, arguments)]
    env = environment(CUDA_VISIBLE_DEVICES="", **extra)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Not kill: torchrun must get the chance to end its ranks.
    result = subprocess.CompletedProcess(command, process.returncode, *output)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result
