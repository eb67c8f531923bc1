"""`/healthz` and Prometheus `/metrics` over HTTP."""

import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.service.access import Authenticator, Refused, url_host
from lazydata.service.handler import CallHandler

_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def metrics(status: dict[str, Any]) -> str:
    """Return `status` in Prometheus's text format, without peers' names, which could make any number of series."""
    sources = {f'{{source="{name.translate(_LABEL_ESCAPES)}"}}': found for name, found in status["coverage"].items()}
    families = [
        ("peers", "gauge", {"": len(status["peers"])}),
        ("lanes", "gauge", {f'{{state="{state}"}}': count for state, count in status["lanes"].items()}),
        ("acknowledged_items_total", "counter", {"": status["acknowledged"]}),
        ("repeated_items_total", "counter", {"": status["repeats"]}),
        ("expired_leases_total", "counter", {"": status["expired_leases"]}),
        ("epochs_covered", "gauge", {label: found["epochs"] for label, found in sources.items()}),
        ("share_seen", "gauge", {label: found["seen"] for label, found in sources.items()}),
    ]
    lines = []
    for name, kind, series in families:
        lines += [f"# TYPE lazydata_{name} {kind}", *(f"lazydata_{name}{key} {value}" for key, value in series.items())]
    return "\n".join(lines) + "\n"


@contextmanager
def monitoring(host: str, port: int, handler: CallHandler, authenticator: Authenticator) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            code, text = self._answer()
            self.send_response(code)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(text.encode())

        def _answer(self) -> tuple[int, str]:
            if self.path != "/metrics":
                return (200, "ok\n") if self.path == "/healthz" else (404, "try /healthz or /metrics\n")
            try:
                authenticator.admit(self.headers["Authorization"])
                return 200, metrics(handler.status())
            except LazyDataError as error:
                return 401 if isinstance(error, Refused) else 503, f"{error}\n"

        def log_message(self, *_: Any) -> None:
            pass

    # http.server's covered looks up the host's name as it binds, which can take half a minute on macOS.
    class Server(ThreadingTCPServer):
        daemon_threads = True
        allow_reuse_address = sys.platform != "win32"  # There it would take a port that is in use.
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise LazyDataError(f"cannot listen on port {port} ({error.strerror}); choose another --http-port") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{url_host(host)}:{server.server_address[1]}"
        finally:
            server.shutdown()
