"""The Arrow Flight server, and its life from start to a clean stop."""

import atexit
import json
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pydantic
from pyarrow import flight

from lazydata.base.errors import Closed, LazyDataError, RunChanged
from lazydata.service import wire
from lazydata.service.access import TOKEN_VARIABLE, Authenticator, Refused, url_host
from lazydata.service.handler import CallHandler
from lazydata.service.items import Items, encode
from lazydata.service.ledger import Ledger
from lazydata.service.monitor import monitoring
from lazydata.service.runs import Settings
from lazydata.stream import Stream

_log = logging.getLogger("lazydata")
_SHUTDOWN_SECONDS = 5


class _Caller(flight.ServerMiddleware):
    def __init__(self, account: str | None) -> None:
        self.account = account


class _Admission(flight.ServerMiddlewareFactory):
    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> _Caller:
        try:
            return _Caller(self._authenticator.admit(next(iter(headers.get("authorization", ())), None)))
        except Refused as refusal:
            raise flight.FlightUnauthenticatedError(str(refusal)) from None


class _Server(flight.FlightServerBase):
    def __init__(
        self, location: str, handler: CallHandler, authenticator: Authenticator, tls: tuple[bytes, bytes] | None
    ) -> None:
        self._handler = handler
        super().__init__(
            location, middleware={"caller": _Admission(authenticator)}, tls_certificates=[tls] if tls else None
        )

    def do_action(self, context: Any, action: Any) -> list[Any]:
        try:
            if action.body.size > wire.MAX_MESSAGE_BYTES:
                raise LazyDataError(f"a message may have at most {wire.MAX_MESSAGE_BYTES:,} bytes")
            reply, batches = self._answer(
                action.type, action.body.to_pybytes(), context.get_middleware("caller").account
            )
            return [reply.model_dump_json().encode(), *encode(batches)]
        except Closed:
            raise flight.FlightUnavailableError("the server is stopping") from None
        except pydantic.ValidationError as error:
            problem = f"the message is not valid: {error.errors()[0]['msg']}"
        except RunChanged as error:
            return [json.dumps({"error": str(error), "changed": True}).encode()]
        except LazyDataError as error:
            problem = str(error)
        except Exception:  # Flight would send the traceback to the peer.
            _log.exception("lazydata: a call failed")
            problem = "an internal error; see the server's log"
        return [json.dumps({"error": problem}).encode()]

    def _answer(self, verb: str, body: bytes, account: str | None) -> tuple[pydantic.BaseModel, list[Items]]:
        match verb:
            case "hello":
                return self._handler.hello, []
            case "acquire":
                return self._handler.acquire(wire.Acquire.model_validate_json(body), account), []
            case "heartbeat":
                return self._handler.heartbeat(wire.Heartbeat.model_validate_json(body)), []
            case "fetch":
                return self._handler.fetch(wire.Fetch.model_validate_json(body))
            case "status":
                return wire.Status(self._handler.status()), []
        raise LazyDataError(f"the server does not know this call; {wire.SAME_RELEASE}")


@contextmanager
def serving(
    recipe: Stream | Path,
    ledger_path: Path,
    settings: Settings,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    http_port: int | None = None,
    token: str | None = None,
    tls: tuple[bytes, bytes] | None = None,
) -> Iterator[tuple[str, str | None]]:
    """Serve until the block ends. Gives the Flight address and, with `http_port`, that of health and metrics."""
    with ExitStack() as stack:
        ledger = stack.enter_context(closing(Ledger(ledger_path)))
        stack.enter_context(ledger.sole_use())
        authenticator, handler = Authenticator(host, token, ledger), CallHandler(recipe, ledger, settings)
        stack.callback(handler.close)
        place = f"{'grpc+tls' if tls else 'grpc'}://{url_host(host)}"
        try:
            server = _Server(f"{place}:{port}", handler, authenticator, tls)
        except pa.ArrowException as error:
            remedy = "choose a free port with --port"
            if tls:
                remedy += ", and a matching PEM certificate and key"
            raise LazyDataError(f"cannot listen on {place}:{port}, which may be in use; {remedy}") from error
        stack.callback(_stop, server, handler)
        web = None if http_port is None else stack.enter_context(monitoring(host, http_port, handler, authenticator))
        yield f"{place}:{server.port}", web


class Server:
    """A server that runs on threads of this process until it is closed."""

    def __init__(self, address: str, stack: ExitStack) -> None:
        self.address, self._stack, self._closed = address, stack, threading.Event()

    def __repr__(self) -> str:
        return f"<Server at {self.address}>"

    def wait(self) -> None:
        """Return once another thread has closed the server. Ctrl-C raises `KeyboardInterrupt` as usual."""
        while not self._closed.wait(0.2):
            pass

    def close(self) -> None:
        self._stack.close()
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def serve(
    stream: Stream,
    ledger: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8815,
    lanes: int = 64,
    seed: int = 0,
    epochs: int | None = None,
    allow: Sequence[str] = (),
    token: str | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    http_port: int | None = None,
    **flags: Any,
) -> Server:
    """Start to serve any stream as `lazydata serve` does a recipe, and return the server.

    The options are the command's flags. The other `flags` are `order`, `lease_seconds`, `stall_seconds`, `turn_items`,
    `turn_seconds`, `max_rate` and `memory_mb`. `token` is the shared token, by default the variable `LAZYDATA_TOKEN`.
    """
    if not isinstance(stream, Stream):
        raise LazyDataError(f"ld.serve needs a stream, not a {type(stream).__name__}; use ld.load, and no .batches")
    settings = Settings(lanes=lanes, seed=seed, epochs=epochs, allow=allow, peers_read=False, **flags)
    network: dict[str, Any] = {"host": host, "port": port, "http_port": http_port, "tls": read_tls(tls_cert, tls_key)}
    stack, token = ExitStack(), token or os.environ.get(TOKEN_VARIABLE)
    address, _ = stack.enter_context(serving(stream, Path(ledger), settings, token=token, **network))
    atexit.register(stack.close)  # The server also lives on if the caller keeps only its address.
    stack.callback(atexit.unregister, stack.close)
    return Server(address, stack)


def read_tls(
    certificate: str | os.PathLike[str] | None, key: str | os.PathLike[str] | None
) -> tuple[bytes, bytes] | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise LazyDataError("TLS needs both a certificate and its key")
    try:
        return Path(certificate).read_bytes(), Path(key).read_bytes()
    except OSError as error:
        raise LazyDataError(f"cannot read {error.filename}: {error.strerror}") from error


def _stop(server: _Server, handler: CallHandler) -> None:
    handler.close()  # Ends the calls that wait for a read.
    # Flight waits for every call, and one from a frozen peer never ends.
    shutdown = threading.Thread(target=server.shutdown, daemon=True)
    shutdown.start()
    shutdown.join(_SHUTDOWN_SECONDS)
