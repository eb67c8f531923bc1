"""A real `lazydata serve` on loopback, and calls to it with a bare Flight client."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pyarrow as pa
from pyarrow import flight

from golden_corpus import corpus

# For each stored ledger, named like its recipe: the server's flags, and the batches that a peer then takes.
RUNS = {
    "pairs": (["--lanes=3", "--seed=11"], 60),
    "causal": (["--lanes=3", "--epochs=2"], None),
}
COMMAND = [sys.executable, "-m", "lazydata"]


@contextmanager
def served(name, ledger, flags=None, program=COMMAND):
    """Gives the server's address, and ends with a kill."""
    recipe = corpus() / "recipes" / f"{name}.yaml"
    command = [*program, "serve", recipe, "--port=0", "--lease-seconds=600", f"--ledger={ledger}"]
    command += RUNS[name][0] if flags is None else flags
    environment = {key: value for key, value in os.environ.items() if key != "LAZYDATA_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = next(filter(None, (re.search(r"grpc://127\.0\.0\.1:\d+", line) for line in server.stdout)), None)
            assert address, "the server did not start"
            yield address[0]
        finally:
            server.kill()


def call(address, token, verb, request):
    """The reply, and what each batch after it holds."""
    options = flight.FlightCallOptions(timeout=120, headers=[(b"authorization", f"Bearer {token}".encode())])
    action = flight.Action(verb, b"" if request is None else json.dumps(request).encode())
    with flight.FlightClient(address) as client:
        reply, *encoded = (result.body for result in client.do_action(action, options))
    return {"reply": json.loads(reply.to_pybytes()), "batches": [_contents(*batch) for batch in _decoded(encoded)]}


def _decoded(encoded):
    """Each batch, and its keys and sources as bytes. The recorded release sent plain Arrow streams."""
    if not find_spec("lazydata.service.items"):
        return [pa.ipc.open_stream(buffer).read_next_batch_with_custom_metadata() for buffer in encoded]
    from lazydata.service.items import decode

    return [
        (data, {b"keys": keys.astype("<u8").tobytes(), b"sources": sources.astype("<i8").tobytes()})
        for data, keys, sources in decode(encoded)
    ]


def _contents(data, metadata):
    if "documents:" in data.schema.names:  # The recordings have the positions that these lengths stand for.
        positions = [[at for length in lengths for at in range(length)] for lengths in data["documents:"].to_pylist()]
        data = data.append_column("position_ids", pa.array(positions, pa.large_list(pa.uint8())))
    columns = {
        name: {
            "type": str(column.type),
            "digest": hashlib.sha256(json.dumps(column.to_pylist()).encode()).hexdigest()[:16],
        }
        for name, column in zip(data.schema.names, data.columns, strict=True)
    }
    return {"rows": len(data), "columns": columns, "metadata": {key.decode(): metadata[key].hex() for key in metadata}}
