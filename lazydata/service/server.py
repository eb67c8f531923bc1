"""The Arrow Flight server, and its life from start to a clean stop."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pydantic
from pyarrow import flight

from lazydata.base.errors import Closed, LazyDataError, RunChanged
from lazydata.service import wire
from lazydata.service.access import Authenticator, Refused, url_host
from lazydata.service.handler import CallHandler, Settings
from lazydata.service.items import Items, encode
from lazydata.service.ledger import Ledger
from lazydata.service.monitor import monitoring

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
    recipe: Path,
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
        try:
            stack.enter_context(filelock.FileLock(f"{ledger_path.resolve()}.lock", blocking=False))
        except filelock.Timeout:
            raise LazyDataError(f"another server is using the ledger {ledger_path}; stop it first") from None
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


def _stop(server: _Server, handler: CallHandler) -> None:
    handler.close()  # Ends the calls that wait for a read.
    # Flight waits for every call, and one from a frozen peer never ends.
    shutdown = threading.Thread(target=server.shutdown, daemon=True)
    shutdown.start()
    shutdown.join(_SHUTDOWN_SECONDS)
