"""A loopback server that stands in for the Hugging Face Hub and for a plain file server.

    with StandinHub() as hub:
        hub.add_repo("wikimedia/wikipedia", {"20231101.bn": folder})
        url = hub.add_file(path)
        printed = hub.run("import lazydata as ld; ...")

The Hub client reads `HF_ENDPOINT` at import, so code that names a repo runs in a subprocess, through `run` or with
`environment()`. Data files redirect to signed URLs on a second port, as the Hub's do to its content network.
Like the Hub's, such a URL serves only the range that it was resolved with, if any, and calls count against quotas.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from launch import PYTHONPATH

# The dataset viewer ignores HF_ENDPOINT and has no environment variable. Scripts that call `datasets` run this first.
VIEWER_OFF = "import datasets.config; datasets.config.USE_PARQUET_EXPORT = False\n"
ANONYMOUS_QUOTAS = {"api": 500, "resolve": 3000}  # In 5 minutes.
_LONG_AGO = "2026-01-01T00:00:00.000Z"


@dataclass
class Request:
    kind: str  # "api", "resolve", "signed" or "file"
    method: str
    path: str
    range: str | None
    authorization: str | None
    status: int = 0
    bytes_sent: int = 0


@dataclass
class Fault:
    """What `StandinHub.hook` returns to spoil one request."""

    delay: float = 0.0
    status: int | None = None
    headers: dict = field(default_factory=dict)
    cut: bool = False  # Hang up halfway through the body.
    drop: bool = False  # Hang up without an answer.
    ignore_range: bool = False
    trickle: float = 0.0  # Send the first 100 bytes of the body one at a time, with this pause.


@dataclass
class Repo:
    files: dict  # From the path in the repo to a Path, bytes or a `Repeated`.
    commit: str
    token: str | None
    private: bool
    conversion: "Repo | None" = None
    listings: dict = field(default_factory=dict)


class StandinHub:
    """`log` lists every `Request`. `delay` is added to each, and `hook(request)` may return a `Fault`."""

    def __init__(self, *, delay=0.0, page_size=1000, quotas=ANONYMOUS_QUOTAS, period=300):
        self.quotas, self.period = quotas, period
        self._spent, self._started, self._counting = Counter(), time.monotonic(), threading.Lock()
        self.delay = delay
        self.page_size = page_size
        self.hook = lambda request: None
        self.log = []
        self.repos = {}
        self.buckets = {}
        self.files = {}
        self.page_host = None  # Where the next page of a bucket's listing is said to be, if not here.
        self.signature = 0
        self.stopping = threading.Event()
        self._home = tempfile.TemporaryDirectory()
        self._servers = [_Server(self), _Server(self)]
        self.url, self.signed_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.stopping.set()
        for server in self._servers:
            server.stop()
        self._home.cleanup()

    def add_repo(self, name, content, *, token=None, private=False):
        """Serve a folder as it is, or `{config: folder}` under a card that takes splits from the file names.

        With `token` the repo is gated, or with `private` as well hidden. Returns the commit.
        """
        if isinstance(content, dict):
            files, configs = {}, []
            for config, folder in content.items():
                found = _files_in(folder)
                files |= {f"{config}/{path}": file for path, file in found.items()}
                splits = [split for split in ("train", "validation", "test") if any(p.startswith(split) for p in found)]
                patterns = {split: f"{config}/{split}*" for split in splits} or {"train": f"{config}/*"}
                data_files = [{"split": split, "path": pattern} for split, pattern in patterns.items()]
                configs.append({"config_name": config, "data_files": data_files})
            files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
        else:
            files = {"README.md": b"A dataset.\n", **_files_in(content)}
        return self._add(name, files, token, private)

    def add_configs(self, name, configs):
        """Serve `{config: (its pattern, {path: content})}`. Returns the commit."""
        card = [{"config_name": config, "data_files": pattern} for config, (pattern, _) in configs.items()]
        files = {path: file for _, own in configs.values() for path, file in own.items()}
        return self._add(name, files | {"README.md": f"---\nconfigs: {json.dumps(card)}\n---\n".encode()})

    def _add(self, name, files, token=None, private=False):
        commit = _digest(name, [(path, _size(file)) for path, file in sorted(files.items())])
        self.repos[name] = Repo(files, commit, token, private)
        return commit

    def add_bucket(self, name, files, *, token=None):
        """Serve `{path: bytes}`, which a test may change later. With `token` the bucket is private."""
        self.buckets[name] = files, token

    def add_conversion(self, name, folder):
        """Serve `{config}/{split}/0000.parquet` files as the repo's `refs/convert/parquet`. Returns the commit."""
        self.repos[name].conversion = Repo(_files_in(folder), _digest(name, "conversion"), None, False)
        return self.repos[name].conversion.commit

    def add_file(self, path, *, redirect=False):
        """Serve one file with ranges, directly or through a signed URL. Returns its URL."""
        key = f"/files/{len(self.files)}/{Path(path).name}"
        self.files[key] = Path(path), redirect
        return self.url + quote(key)

    def charge(self, kind):
        """Count a call. If that is over its quota, the `Fault` that says so."""
        period, passed = divmod(time.monotonic() - self._started, self.period)
        with self._counting:
            self._spent[kind, period] += 1
            if self._spent[kind, period] <= self.quotas.get(kind, math.inf):
                return None
        name = "resolvers" if kind == "resolve" else kind
        return Fault(status=429, headers={"RateLimit": f'"{name}";r=0;t={math.ceil(self.period - passed)}'})

    def expire_signed_urls(self):
        self.signature += 1

    def requests(self, *kinds):
        return [request for request in self.log if not kinds or request.kind in kinds]

    @property
    def data_bytes_sent(self):
        return sum(request.bytes_sent for request in self.requests("signed", "file"))

    def environment(self):
        """For a client process: this Hub, an empty cache, no token, no proxy and no download counter."""
        kept = {k: v for k, v in os.environ.items() if not re.match(r"HF_|HUGGING|\w+_proxy$", k, re.IGNORECASE)}
        return kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": self._home.name,
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [PYTHONPATH, kept.get("PYTHONPATH")])),
        }

    def run(self, script, *arguments, timeout=240):
        """Run Python source against this Hub and return what it printed. It may import modules from `tests`."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "client.py")
            path.write_text(VIEWER_OFF + textwrap.dedent(script), encoding="utf-8")
            command = [sys.executable, path, *map(str, arguments)]
            done = subprocess.run(
                command, env=self.environment(), cwd=folder, capture_output=True, text=True, timeout=timeout
            )
        if done.returncode:
            raise RuntimeError(f"the client exited with {done.returncode}:\n{done.stderr}")
        return done.stdout


def _files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*")) if path.is_file()}


def _listing(files, folder, recursive):
    prefix, entries = f"{folder}/" if folder else "", {}
    for path, file in files.items():
        parts = path.removeprefix(prefix).split("/") if path.startswith(prefix) else []
        for depth in range(1, len(parts) + 1)[: None if recursive else 1]:
            name = prefix + "/".join(parts[:depth])
            kind, size = ("file", _size(file)) if name == path else ("directory", 0)
            entries[name] = {"type": kind, "path": name, "size": size, "oid": _digest(name, size)}
    return [*entries.values()]


def _bucket_listing(files, prefix, recursive):
    """The Hub matches `prefix` as text, and lists folders only if it does not recurse."""
    entries = {}
    for path in sorted(path for path in files if path.startswith(prefix)):
        name = path if recursive or (end := path.find("/", len(prefix) + 1)) < 0 else path[:end]
        entries[name] = {"type": "directory", "path": name, "uploadedAt": _LONG_AGO}
        if name == path:
            content = files[path]
            entries[name] |= {"type": "file", "size": len(content), "xetHash": _xet_hash(content), "mtime": _LONG_AGO}
    return [*entries.values()]


@functools.lru_cache(64)
def _xet_hash(content):
    return hashlib.sha256(content).hexdigest()


def _size(file):
    return file.stat().st_size if isinstance(file, Path) else len(file)


def _digest(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


class _Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 128

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub = hub
        self.connections = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def stop(self):
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.hub = self.server.hub
        url = urlsplit(self.path)
        path, self.query = unquote(url.path), {name: values[0] for name, values in parse_qs(url.query).items()}
        kinds = {"datasets": "resolve", "buckets": "resolve", "signed": "signed", "files": "file"}
        kind = kinds.get(path.split("/")[1], "api")
        self.entry = Request(kind, self.command, path, self.headers["Range"], self.headers["Authorization"])
        self.hub.log.append(self.entry)
        self.fault = self.hub.charge(kind) or self.hub.hook(self.entry) or Fault()
        if self.hub.stopping.wait(self.hub.delay + self.fault.delay) or self.fault.drop:
            self.close_connection = True
        elif self.fault.status:
            self.answer(self.fault.status, self.fault.headers)
        elif kind == "signed" and self.query.get("signature") != f"secret{self.hub.signature}":
            self.answer(403)
        elif kind == "signed" and self.query.get("range", self.entry.range) != self.entry.range:
            self.answer(403, body=b"Auth failed: invalid range")
        else:
            self.route(path.removeprefix("/signed"))

    do_HEAD = do_GET

    def route(self, path):
        path = path.replace("/refs/convert/parquet", "/conversion")
        if path in self.hub.files:
            return self.serve(*self.hub.files[path])
        if match := re.fullmatch(r"(?:/api)?/buckets/([^/]+/[^/]+)(?:/(resolve|tree)/?(.*))?", path):
            return self.bucket(*match.groups())
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?", path)
        name, action, revision, inside = match.groups() if match else [None] * 4
        repo = self.hub.repos.get(name)
        allowed = repo and (self.entry.kind == "signed" or self.holds(repo.token))
        if not repo or (repo.private and not allowed):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if repo.conversion and revision in ("conversion", repo.conversion.commit):
            repo = repo.conversion
        elif revision not in (None, "main", repo.commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            return self.list(repo, inside)
        if action != "resolve":
            return self.answer(200, body=json.dumps({"id": name, "sha": repo.commit}).encode())
        if not allowed:
            return self.answer(403 if self.entry.authorization else 401, {"X-Error-Code": "GatedRepo"})
        if inside not in repo.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.commit})
        return self.serve(repo.files[inside], not inside.endswith((".md", ".py")), {"X-Repo-Commit": repo.commit})

    def bucket(self, name, action, inside):
        """Answer as `HfApi.bucket_info`, `list_bucket_tree` and `get_bucket_file_metadata` expect."""
        files, token = self.hub.buckets.get(name, (None, None))
        if files is None or not (self.entry.kind == "signed" or self.holds(token)):
            return self.answer(404 if self.entry.authorization else 401, {"X-Error-Code": "RepoNotFound"})
        if action is None:
            info = {"id": name, "private": bool(token), "createdAt": _LONG_AGO, "size": 0, "totalFiles": len(files)}
            return self.answer(200, body=json.dumps(info).encode())
        if action == "tree":
            recursive = self.query.get("recursive", "").lower() == "true"
            return self.page(_bucket_listing(files, inside, recursive), recursive, self.hub.page_host or self.hub.url)
        if inside not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        xet = {"X-Xet-Hash": _xet_hash(files[inside]), "X-Xet-Refresh-Route": f"{self.hub.url}/api/xet-read-token"}
        return self.serve(files[inside], True, {} if self.entry.kind == "signed" else xet)

    def holds(self, token):
        return token is None or self.entry.authorization == f"Bearer {token}"

    def list(self, repo, folder):
        recursive = self.query.get("recursive", "").lower() == "true"
        if (folder, recursive) not in repo.listings:
            repo.listings[folder, recursive] = _listing(repo.files, folder, recursive)
        entries = repo.listings[folder, recursive]
        if not entries:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.page(entries, recursive, self.hub.url)

    def page(self, entries, recursive, host):
        start = int(self.query.get("cursor", 0))
        stop = start + self.hub.page_size
        following = f"{host}{urlsplit(self.path).path}?recursive={recursive}&cursor={stop}"
        headers = {"Link": f'<{following}>; rel="next"'} if stop < len(entries) else {}
        return self.answer(200, headers, json.dumps(entries[start:stop]).encode())

    def serve(self, file, redirect, headers=None):
        size = _size(file)
        version = (str(file), file.stat().st_mtime_ns) if isinstance(file, Path) else file[:4096]
        etag = f'"{_digest(size, version)}"'
        headers = {"ETag": etag, "Accept-Ranges": "bytes", **(headers or {})}
        if redirect and self.entry.kind != "signed":
            target = f"{self.hub.signed_url}/signed{quote(self.entry.path)}?signature=secret{self.hub.signature}"
            target += f"&range={quote(self.entry.range)}" if self.entry.range else ""
            return self.answer(302, headers | {"Location": target, "X-Linked-Size": size, "X-Linked-Etag": etag})
        start, stop, status = 0, size, 200
        if not self.fault.ignore_range and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.entry.range or "")):
            start, stop, status = int(asked[1]), min(size, int(asked[2] or size) + 1), 206
            if start >= size:
                return self.answer(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if not isinstance(file, Path):
            return self.answer(status, headers, file[start:stop])
        with file.open("rb") as stream:
            stream.seek(start)
            return self.answer(status, headers, stream.read(stop - start))

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        if self.fault.cut:
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "HEAD":
            body = b""
        self.entry.status, self.entry.bytes_sent = status, len(body)
        self.end_headers()
        slow = body[:100] if self.fault.trickle else b""
        for byte in slow:
            self.hub.stopping.wait(self.fault.trickle)
            self.wfile.write(bytes([byte]))
        self.wfile.write(body[len(slow) :])
