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

from lazydata.errors import Closed, LazyDataError
from lazydata.service import wire
from lazydata.service.access import Gate, Refused, url_host
from lazydata.service.desk import Desk, Settings
from lazydata.service.ledger import Ledger
from lazydata.service.monitor import monitoring

_log = logging.getLogger("lazydata")
_SHUTDOWN_SECONDS = 5


class _Caller(flight.ServerMiddleware):
    def __init__(self, account: str | None) -> None:
        self.account = account


class _Admission(flight.ServerMiddlewareFactory):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> _Caller:
        try:
            return _Caller(self._gate.admit(next(iter(headers.get("authorization", ())), None)))
        except Refused as refusal:
            raise flight.FlightUnauthenticatedError(str(refusal)) from None


class _Server(flight.FlightServerBase):
    def __init__(self, location: str, desk: Desk, gate: Gate, tls: tuple[bytes, bytes] | None) -> None:
        self._desk = desk
        super().__init__(location, middleware={"caller": _Admission(gate)}, tls_certificates=[tls] if tls else None)

    def do_action(self, context: Any, action: Any) -> list[Any]:
        try:
            if action.body.size > wire.MAX_MESSAGE_BYTES:
                raise LazyDataError(f"a message may have at most {wire.MAX_MESSAGE_BYTES:,} bytes")
            reply, parcels = self._answer(
                action.type, action.body.to_pybytes(), context.get_middleware("caller").account
            )
            return [reply.model_dump_json().encode(), *(parcel.encode() for parcel in parcels)]
        except Closed:
            raise flight.FlightUnavailableError("the server is stopping") from None
        except pydantic.ValidationError as error:
            problem = f"the message is not valid: {error.errors()[0]['msg']}"
        except LazyDataError as error:
            problem = str(error)
        except Exception:  # Flight would send the traceback to the peer.
            _log.exception("lazydata: a call failed")
            problem = "an internal error; see the server's log"
        return [json.dumps({"error": problem}).encode()]

    def _answer(self, verb: str, body: bytes, account: str | None) -> tuple[pydantic.BaseModel, list[wire.Parcel]]:
        match verb:
            case "hello":
                return self._desk.hello, []
            case "acquire":
                return self._desk.acquire(wire.Acquire.model_validate_json(body), account), []
            case "heartbeat":
                return self._desk.heartbeat(wire.Heartbeat.model_validate_json(body)), []
            case "fetch":
                return self._desk.fetch(wire.Fetch.model_validate_json(body))
            case "status":
                return wire.Status(self._desk.status()), []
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
        gate, desk = Gate(host, token, ledger), Desk(recipe, ledger, settings)
        stack.callback(desk.close)
        place = f"{'grpc+tls' if tls else 'grpc'}://{url_host(host)}"
        try:
            server = _Server(f"{place}:{port}", desk, gate, tls)
        except pa.ArrowException as error:
            remedy = "choose a free port with --port" + ", and a matching PEM certificate and key" * bool(tls)
            raise LazyDataError(f"cannot listen on {place}:{port}, which may be in use; {remedy}") from error
        stack.callback(_stop, server, desk)
        web = None if http_port is None else stack.enter_context(monitoring(host, http_port, desk, gate))
        yield f"{place}:{server.port}", web


def _stop(server: _Server, desk: Desk) -> None:
    desk.close()  # Ends the calls that wait for a read.
    # Flight waits for every call, and one from a frozen peer never ends.
    shutdown = threading.Thread(target=server.shutdown, daemon=True)
    shutdown.start()
    shutdown.join(_SHUTDOWN_SECONDS)
