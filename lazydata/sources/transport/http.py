"""Reads ranges of files over HTTP, with retries."""

import contextlib
import json
import logging
import posixpath
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit
from weakref import WeakSet

import httpx2
import tenacity

from lazydata.base.cache import Cache
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import XET_VERSION, File, shown
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, MB, THREAD_NAME, Session

T = TypeVar("T")
_log = logging.getLogger("lazydata")
# The client logs each URL in full, and a signed one is a credential.
logging.getLogger("httpx2").addFilter(lambda record: record.threadName != THREAD_NAME)

# Until a server has answered once, a failure is more likely a wrong address than an outage.
FIRST_CONTACT_SECONDS = 5.0
# A body that brings less than this in that time has stalled, though it may trickle.
STALL_BYTES, STALL_SECONDS = 32 * KB, 30.0
_CONNECT_SECONDS = 10.0
_RENEWAL_SECONDS = 10.0  # The least time between renewals of a signed URL that has never worked.
_MOST_REDIRECTS = 5
# A renamed repo or bucket redirects to its new name first.
_RESOLVER_PATH = re.compile(r"/(datasets|buckets)/[^/]+/[^/]+/resolve/")
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=20.0)
_MAX_BYTES_WITHOUT_RANGES = 64 * MB
USED_UP = (
    "the allowance for downloads is used up; wait until it is renewed or raise it in the account's billing settings, "
    "and pass cache= so that no byte is fetched twice"
)
_targets = Cache(32 * MB)  # For the whole process, since each pass over a loader has a new client.


class Transient(Exception):
    """A failure that may pass. `delay` is how long the server asked us to wait; None if it did not answer."""

    def __init__(self, cause: str, delay: float | None = 0.0) -> None:
        super().__init__(cause)
        self.delay = delay


def raise_if_transient(response: Any) -> None:
    if response.status_code in (408, 429) or response.status_code >= 500:
        limit = response.headers.get("RateLimit", "") if response.status_code == 429 else ""
        reset = re.search(r"\bt=(\d+)", limit) or re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
        raise Transient(f"HTTP {response.status_code}", float(reset[1]) if reset else 0.0)


def retry(
    attempt: Callable[[], T],
    subject: str,
    session: Session,
    *,
    patience: float = Policy.patience,
    first_contact: bool = False,
) -> T:
    """Repeat `attempt` while it raises `Transient`. All threads that fail at one time log one line between them."""
    failing = contextlib.ExitStack()

    def failure(state: Any) -> Transient:
        return state.outcome.exception()

    def out_of_patience(state: Any) -> bool:
        unheard_of = first_contact and failure(state).delay is None
        limit = min(patience, FIRST_CONTACT_SECONDS) if unheard_of else patience
        return state.seconds_since_start + max(failure(state).delay or 0, _BACKOFF.multiplier) > limit

    def pause(state: Any) -> float:
        """Return the seconds to wait. The last pause is cut short, so that one attempt comes as the patience ends."""
        return max(min(_BACKOFF(state), patience - state.seconds_since_start), failure(state).delay or 0)

    def report(state: Any) -> None:
        session.check()
        session.count("retries")
        if state.attempt_number == 1 and failing.enter_context(session.incident()):
            _log.warning("%s: %s; retrying", subject, failure(state))

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            wait=pause,
            stop=out_of_patience,
            before_sleep=report,
            sleep=session.sleep,
            reraise=True,
        )(attempt)
    except Transient as error:
        raise LazyDataError(
            f"cannot read {subject}: {error}, and retrying did not help; check the address and the network, "
            f"or raise patience={patience:g}, then resume from the loader's state"
        ) from None
    finally:
        failing.close()


def probe(urls: Sequence[str], patience: float = Policy.patience) -> list[File]:
    """Ask for the size of each file."""
    with contextlib.closing(Session()) as session:
        stat = partial(session.client(HttpClient).stat, patience=patience)
        files_by_url = Cache()
        loads = [partial(files_by_url.load, url, partial(stat, url)) for url in urls]
        for load in loads:
            session.read_ahead(load)
        return [session.call(load) for load in loads]


@dataclass(eq=False)
class _Target:
    """Where a resolver has sent us."""

    url: str
    is_renewal: bool
    resolved: float = field(default_factory=time.monotonic)
    has_worked: bool = False

    @property
    def is_old(self) -> bool:
        return time.monotonic() > self.resolved + _RENEWAL_SECONDS


class HttpClient:
    """The connections of one session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # On a redirect to another origin, the client drops the Authorization header.
        self._client = httpx2.Client(
            timeout=httpx2.Timeout(STALL_SECONDS, connect=_CONNECT_SECONDS, pool=None),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
            headers={"Accept-Encoding": "identity", "User-Agent": "lazydata"},
        )
        self._resolving = Cache(0)
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def stat(self, url: str, patience: float) -> File:
        """Return the file at `url` with its size and version, learned by asking for its first byte."""

        def attempt() -> File:
            # A signed URL is often good for GET only.
            with self._request(url, url, {"Range": "bytes=0-0"}) as response:
                if response.status_code != 416:  # The answer for an empty file.
                    _raise_if_refused(response, url)
                size = 0 if response.status_code == 416 else _size(response)
                if size is None:
                    raise LazyDataError(f"the server of {shown(url)} does not tell its size; download the file first")
                name = unquote(posixpath.basename(urlsplit(url).path))
                return File(url, size, name, _version(response), resolver=url if response.history else None)

        return retry(attempt, shown(url), self._session, patience=patience, first_contact=True)

    def read(self, file: File, start: int, stop: int, patience: float) -> bytes:
        return retry(partial(self._read, file, start, stop), shown(file.location), self._session, patience=patience)

    def listed(self, url: str, location: str, credentials: dict[str, str], patience: float) -> Iterator[Any]:
        """Yield the entries of a listing of the Hub's API, which comes in pages. Messages name it as `location`."""

        def attempt(page: str) -> tuple[list[Any], str | None]:
            with self._request(page, location, credentials if _is_same_host(page, url) else {}) as response:
                if response.headers.get("X-Error-Code") == "EntryNotFound":
                    return [], None
                _raise_if_refused(response, location)
                try:
                    entries = json.loads(b"".join(_watch_for_stall(response.iter_bytes())))
                except ValueError:
                    raise Transient("something else came in place of the list of files") from None
                following = response.links.get("next", {}).get("url")
                return entries, following and urljoin(page, following)

        page: str | None = url
        while page:
            entries, page = retry(
                partial(attempt, page), shown(location), self._session, patience=patience, first_contact=page == url
            )
            yield from entries

    def interrupt(self) -> None:
        """Wake the threads that wait on a socket; closing it would not."""
        with self._lock:
            for connection in self._sockets:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._client.close()

    def _read(self, file: File, start: int, stop: int, *, may_renew: bool = True) -> bytes:
        """Make one attempt to read a range. If a signed URL seems to have expired, renew it and try once more."""
        target = (_targets.get(file) or self._renew_target(file, None)) if file.resolver else None
        url = target.url if target else file.location
        headers = _credentials(file, url) | {"Range": f"bytes={start}-{stop - 1}"}
        try:
            with self._request(url, file.location, headers) as response:
                if response.status_code == 416:
                    raise file.changed()
                if response.is_success or target is None or url == file.resolver or response.status_code == 402:
                    _raise_if_refused(response, file.location)
                    data = self._body(response, file, start, stop)
                    if target:
                        target.has_worked = True
                    return data
        except Transient:
            if target and target.is_old:  # The host that we were sent to may be gone for good.
                self._renew_target(file, target)
            raise
        if may_renew and (target.has_worked or target.is_old or not target.is_renewal):  # It has probably expired.
            self._renew_target(file, target)
            return self._read(file, start, stop, may_renew=False)
        if response.status_code != 403:
            _raise_if_refused(response, file.location)
        raise Transient("HTTP 403 from the host that a new signed URL leads to")

    def _renew_target(self, file: File, stale: _Target | None) -> _Target:
        """Return a fresh target for `file`. Of all the threads that have found `stale` or none, one resolves it."""

        def resolve() -> _Target:
            if (target := _targets.get(file)) in (None, stale):
                target = _Target(self._resolve(file), is_renewal=stale is not None)
                _targets.put(file, target, KB + len(target.url))
            return target

        return self._resolving.load(file, resolve)

    def _resolve(self, file: File) -> str:
        """Return the URL that the file's resolver redirects to.

        No range is asked for, because the Hub would sign a URL that serves only that one.
        """
        url = str(file.resolver)
        method = "HEAD" if file.headers else "GET"  # Other hosts may sign for the method.
        for _ in range(_MOST_REDIRECTS):
            with self._request(url, file.location, _credentials(file, url), method, follow=False) as response:
                _check_content_hash(response, file)
                if response.next_request is None:
                    _raise_if_refused(response, file.location)
                    break
                url, before = str(response.next_request.url), url
            if not _is_same_host(url, before) or not _RESOLVER_PATH.match(urlsplit(url).path):
                break
        return url

    @contextlib.contextmanager
    def _request(
        self, url: str, origin: str, headers: dict[str, str], method: str = "GET", *, follow: bool = True
    ) -> Iterator[httpx2.Response]:
        """Yield the response to one request. A failure that may pass is raised as `Transient`."""
        self._session.check()
        self._session.count("requests")
        options: dict[str, Any] = {"headers": headers, "follow_redirects": follow, "extensions": {"trace": self._trace}}
        try:
            with self._client.stream(method, url, **options) as response:
                self._session.count("requests", len(response.history))
                raise_if_transient(response)
                if response.next_request is not None:
                    response.read()  # Frees the connection for the next request.
                yield response
        # The client's own messages may quote a URL or a header, so only the kind of failure is passed on.
        except (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ProxyError) as error:
            raise Transient(type(error).__name__, None) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise LazyDataError(f"cannot read {shown(origin)}: {type(error).__name__}; check the URL") from None

    def _body(self, response: httpx2.Response, file: File, start: int, stop: int) -> bytes:
        """Return bytes `start:stop` from a response, after checking that it is for that range of the same file."""
        is_page = response.status_code == 200 and response.headers.get("Content-Type", "").startswith("text/html")
        if is_page and _size(response) != file.size:
            raise Transient("a web page came in place of the data")  # A proxy's error, or a network's login.
        _check_content_hash(response, file)
        version = None if (file.version or "").startswith(XET_VERSION) else _version(response)
        if _size(response) not in (None, file.size) or (file.version and version and version != file.version):
            raise file.changed()
        ranged = response.status_code == 206
        if ranged and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-{stop - 1}/"):
            raise Transient("the server sent another range than was asked for")
        if not ranged and (file.size > _MAX_BYTES_WITHOUT_RANGES or _size(response) is None):
            raise LazyDataError(
                f"the server of {shown(file.location)} ignores Range requests; download the file, or serve it "
                "from a server that honours them"
            )
        position, parts = start if ranged else 0, []
        for data in _watch_for_stall(response.iter_raw()):
            self._session.count("bytes_fetched", len(data))
            parts.append(data[max(0, start - position) : max(0, stop - position)])
            position += len(data)
            if position > stop:
                break
        if position < stop:
            raise Transient("the body was cut short")
        return b"".join(parts)

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        """Note each new socket, so that `interrupt` can shut it down."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            stream = details["return_value"]
            with self._lock:
                self._sockets.add(stream.get_extra_info("socket"))
            try:
                self._session.check()
            except LazyDataError:
                stream.close()
                raise


def _watch_for_stall(body: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the parts of `body`, and raise `Transient` if they come too slowly.

    The socket's timeout starts again with every byte, so it never ends a trickle.
    """
    since, received = time.monotonic(), 0
    for data in body:
        received += len(data)
        if received >= STALL_BYTES:
            since, received = time.monotonic(), 0
        elif time.monotonic() - since > STALL_SECONDS:
            raise Transient("the download stalled")
        yield data


def _credentials(file: File, url: str) -> dict[str, str]:
    """Return the file's credentials if `url` is on the host that they are meant for, and else no headers."""
    return file.headers() if file.headers and _is_same_host(url, file.resolver or "") else {}


def _is_same_host(url: str, other: str) -> bool:
    """Return whether two URLs have the same scheme, host and port."""
    return urlsplit(url)[:2] == urlsplit(other)[:2]


def _check_content_hash(response: httpx2.Response, file: File) -> None:
    """Refuse a bucket's file if the response gives another hash than the listing did."""
    found = response.headers.get("X-Xet-Hash")
    if found and (file.version or "").startswith(XET_VERSION) and file.version != XET_VERSION + found:
        raise file.changed()


def _size(response: httpx2.Response) -> int | None:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version(response: httpx2.Response) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")


def _raise_if_refused(response: httpx2.Response, url: str) -> None:
    if response.is_success:
        return
    if response.headers.get("X-Error-Code") == "GatedRepo":
        remedy = "the dataset is gated; accept its terms on its Hub page, then run `hf auth login` or pass token="
    elif response.headers.get("X-Error-Code") == "RevisionNotFound":
        remedy = "the Hub no longer has this commit; resume in a new process, which works if the files are the same"
    elif response.headers.get("X-Error-Code") == "RepoNotFound":
        remedy = "the Hub does not show it; check the name, and if it is private run `hf auth login` or pass token="
    elif response.status_code == 402:
        remedy = USED_UP
    elif response.status_code in (401, 403):
        remedy = "access was refused; for the Hub run `hf auth login` or pass token=, and renew a signed URL"
    else:
        remedy = "check that the file is still at this address (globs do not work over HTTP)"
    raise LazyDataError(f"cannot read {shown(url)}: HTTP {response.status_code}; {remedy}")
