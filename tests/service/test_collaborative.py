"""examples/collaborative.py as real hivemind peers on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import psutil
import pytest

from corpus import write_rows
from launch import EXAMPLES, environment
from servers import Served
from toy import toy_tokenizer

# Not importorskip: importing hivemind changes how torch shares tensors in this process.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("hivemind"), reason="hivemind is missing; install lazydata[hivemind]"),
    pytest.mark.xdist_group("distributed"),
    pytest.mark.timeout(600),
    pytest.mark.flaky(reruns=3, only_rerun="AveragerStuck"),
]
STUCK_ROUNDS = 5


class AveragerStuck(Exception):
    """Now and then hivemind's peers stop finding each other for good. That says nothing of the batches they are fed."""


class Peer:
    def __init__(self, folder, name, *options):
        self.out, self.log = folder / f"{name}.out", folder / f"{name}.log"
        command = [sys.executable, EXAMPLES / "collaborative.py", folder / "tokenizer", f"--name={name}", *options]
        command += ["--width=16", "--layers=1", "--batch-size=4", "--items-per-step=1536", "--matchmaking-seconds=1.5"]
        with self.out.open("w") as out, self.log.open("w") as log:
            env = environment(CUDA_VISIBLE_DEVICES="")
            self.process = subprocess.Popen(command, env=env, stdout=out, stderr=log, start_new_session=True)

    def until(self, condition):
        deadline = time.monotonic() + 150
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-4000:]
            time.sleep(0.1)
        return result

    def address(self):
        return self.until(lambda: re.search(r"--join (\S+)\n", self.out.read_text()))[1]

    def steps(self):
        """For each step that this peer made: the items that it put in, and the checksum of its weights."""
        found = re.findall(r"step (\d+): (\d+) items, loss [\d.]+, checksum (\S+)\n", self.out.read_text())
        return {int(step): (int(items), float(checksum)) for step, items, checksum in found}

    def steps_among(self, peers):
        """The steps whose gradients were averaged among so many peers, by hivemind's own account."""
        pattern = rf"Averaged gradients with {peers} peers.*?Transitioning to epoch (\d+)"
        return set(map(int, re.findall(pattern, self.log.read_text(), re.DOTALL))) & set(self.steps())

    def failed_rounds(self):
        """The number of rounds of averaging gradients that have failed since the last that worked."""
        return self.log.read_text().rpartition("Averaged gradients with")[2].count("Averaging gradients failed")

    def daemon(self):
        [daemon] = [each for each in psutil.Process(self.process.pid).children(True) if each.name() == "p2pd"]
        return daemon

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def recipe(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    write_rows(tmp_path / "rows", [200] * 4, group=50, documents=True)
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "sources: {toy: {path: rows/*.parquet}}\n"
        "task: {name: sop, tokenizer: tokenizer, max_length: 32}\n"
        "shuffle: 100\n"
    )
    return path


def assert_share_steps(first, late, *, count, after=0):
    """Wait for steps that both made from averaged gradients, and that left them with the same weights.

    Each began with random weights of its own. On a busy machine a round may time out, so not every step is such.
    """

    def checksums():
        if late.failed_rounds() >= STUCK_ROUNDS:
            raise AveragerStuck(first.log.read_text()[-4000:])
        shared = first.steps_among(2) & late.steps_among(2)
        pairs = [(first.steps()[step][1], late.steps()[step][1]) for step in shared if step > after]
        return {one for one, other in pairs if abs(one - other) < 2e-4}

    late.until(lambda: len(checksums()) >= count)


def assert_on_loopback_and_leave_cleanly(peers):
    daemons = [peer.daemon() for peer in peers]
    for daemon in daemons:
        assert {"-natPortMap=0", "-autonat=0", "-relay=0", "-autoRelay=0"} <= set(daemon.cmdline())
        assert {end.ip for link in daemon.net_connections() for end in (link.laddr, link.raddr) if end} == {"127.0.0.1"}
    for peer in peers:
        peer.process.terminate()
    for peer in peers:
        assert peer.process.wait(60) == 0, peer.log.read_text()[-4000:]
    for daemon in psutil.wait_procs(daemons, timeout=2)[1]:
        assert daemon.status() == psutil.STATUS_ZOMBIE


def test_peers_fed_by_a_server_share_steps_and_acknowledge_only_what_was_applied(recipe):
    with Served(recipe, "--lanes=4", "--lease-seconds=600") as server, ExitStack() as running:
        feed = f"--server={server.address}"
        first = running.enter_context(Peer(recipe.parent, "first", feed))
        first.until(first.steps)
        late = running.enter_context(Peer(recipe.parent, "late", feed, "--join", first.address()))
        assert_share_steps(first, late, count=2)
        assert min(late.steps()) > 1
        assert {peer["name"] for peer in server.status()["peers"]} == {"first", "late"}

        # Frozen, it misses steps, so on waking it throws away the batches that it holds.
        behind = late.out.read_text().count("fell behind")
        late.process.send_signal(signal.SIGSTOP)
        frozen_at = max(first.steps())
        first.until(lambda: max(first.steps()) >= frozen_at + 2)
        late.process.send_signal(signal.SIGCONT)
        late.until(lambda: late.out.read_text().count("fell behind") > behind)
        assert_share_steps(first, late, count=1, after=frozen_at + 2)

        assert_on_loopback_and_leave_cleanly([first, late])
        status = server.status()
    assert status["acknowledged"] == sum(items for peer in (first, late) for items, _ in peer.steps().values())
    assert status["lanes"]["leased"] == 0


def test_peers_with_no_server_share_steps(recipe):
    with Peer(recipe.parent, "first", f"--recipe={recipe}") as first:
        first.until(first.steps)
        with Peer(recipe.parent, "late", f"--recipe={recipe}", "--join", first.address()) as late:
            assert_share_steps(first, late, count=2)
            assert min(late.steps()) > 1
            assert_on_loopback_and_leave_cleanly([first, late])
