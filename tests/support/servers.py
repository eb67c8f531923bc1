"""`lazydata serve` on loopback, as a real process or in this one."""

import json
import re
import secrets
import subprocess
import sys
import time
from contextlib import closing, contextmanager

from pyarrow import flight

from corpus import write_rows
from launch import environment, free_port
from lazydata.service.channel import Channel, Endpoint
from lazydata.service.runs import Settings
from lazydata.service.server import serving
from lazydata.service.wire import Status


class Served:
    """Starts on entry. After `kill` or `stop`, `start` brings it back on the same port and ledger."""

    def __init__(self, recipe, *options, env=None):
        self.port = free_port()
        self._command = [
            sys.executable,
            "-m",
            "lazydata",
            "serve",
            str(recipe),
            f"--port={self.port}",
            *map(str, options),
        ]
        self._env = env or environment()
        self.log = recipe.with_suffix(".log")

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout:
            line = self.process.stdout.readline()
        assert line.startswith("Serving"), self.log.read_text()
        self.address = re.search(r"grpc\S+", line)[0]
        self.web = (re.search(r"http://\S+", line) or [None])[0]
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def status(self):
        command = [sys.executable, "-m", "lazydata", "status", self.address, "--json"]
        return json.loads(subprocess.run(command, env=self._env, capture_output=True, check=True).stdout)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def rows_recipe(folder, sizes=(100,) * 4, extra="", **options):
    """A recipe for numbered rows, which are written beside it."""
    write_rows(folder / "rows", sizes, **options)
    (folder / "recipe.yaml").write_text("sources: {rows: {path: rows}}\n" + extra)
    return folder / "recipe.yaml"


@contextmanager
def in_process(recipe, *, network=None, **settings):
    """A server on threads of this process. Gives its address."""
    with serving(recipe, recipe.with_suffix(".ledger"), Settings(**settings), **network or {}) as (address, _):
        yield address


def status_of(address, token=None):
    with closing(Channel(Endpoint.checked(address, token, None), patience=5)) as channel:
        return channel.call("status", None, Status)[0].root


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


class RawPeer:
    """Speaks the protocol with a bare Flight client, and so can say what a loader never would."""

    def __init__(self, address):
        self.client = flight.FlightClient(address)
        self.identity = {"run": self.send("hello", b"")["run"], "peer": secrets.token_hex(16)}

    def send(self, verb, body):
        reply, *_ = self.client.do_action(flight.Action(verb, body))
        return json.loads(reply.body.to_pybytes())

    def call(self, verb, **fields):
        return self.send(verb, json.dumps(self.identity | fields).encode())

    def acquire(self, name="raw"):
        grant = self.call("acquire", name=name, batch_size=4)
        self.lease = {"lane": grant["lane"], "fence": grant["fence"]}
        return grant

    def fetch(self, offset=0, batches=1):
        return _only(self.call("fetch", **self.lease, offset=offset, batches=batches), "outcome", "fault")

    def report(self, acknowledged, **fields):
        report = self.lease | {"acknowledged": acknowledged, "delivered": acknowledged} | fields
        return _only(self.call("heartbeat", reports=[report]), "lost")


def _only(reply, *names):
    return {name: reply[name] for name in (*names, "error") if name in reply}
