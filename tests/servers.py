"""`lazydata serve` as a real process on loopback."""

import json
import re
import subprocess
import sys

from launch import environment, free_port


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
