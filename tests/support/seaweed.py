"""A real S3 server, SeaweedFS, on loopback only."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

KEY, SECRET = "made-up-access-key", "made-up-secret-for-this-test"
BUCKET, PUBLIC_BUCKET = "corpus", "public"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def isolate_client(patch):
    """Keeps the AWS client from reading configuration, using a proxy or asking a metadata service."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        patch.setenv(name, os.devnull)


class Seaweed:
    """Starts on entry. After `kill`, `start` brings it back on the same ports with the same objects."""

    def __init__(self, folder):
        self._folder = folder
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self._ports = {name: probe.getsockname()[1] for name, probe in zip(_PORTS, probes, strict=True)}
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{self._ports['s3.port']}"}
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))

    def start(self):
        flags = self._ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                ["weed", "-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder), "TMPDIR": str(self._folder)},
                stdout=log,
                stderr=log,
            )

    @property
    def pid(self):
        return self._process.pid

    def kill(self):
        self._process.kill()
        self._process.wait()

    def put(self, name, data, bucket=BUCKET):
        self._client.put_object(Bucket=bucket, Key=name, Body=data)
        return f"s3://{bucket}/{name}"

    def delete(self, name):
        self._client.delete_object(Bucket=BUCKET, Key=name)

    def __enter__(self):
        import botocore.config
        import botocore.exceptions
        import botocore.handlers
        import botocore.session

        self._client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )
        # After an empty upload with `Expect: 100-continue`, the next one on that connection stalls.
        self._client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        self.start()
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                existing = {bucket["Name"] for bucket in self._client.list_buckets()["Buckets"]}
                for bucket in BUCKET, PUBLIC_BUCKET:
                    if bucket not in existing:
                        self._client.create_bucket(Bucket=bucket)
                    self.put("ready", bytes(100_000), bucket)
                return self
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                time.sleep(0.2)
        self.kill()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-3000:]}")

    def __exit__(self, *_):
        self._client.close()
        self.kill()
