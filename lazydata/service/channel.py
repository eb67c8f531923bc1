"""A peer's calls to the server, repeated through outages."""

import json
import logging
import os
import re
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pydantic
import tenacity
from pyarrow import flight

from lazydata.base.errors import Closed, LazyDataError, RunChanged
from lazydata.service.access import TOKEN_VARIABLE, checked_token
from lazydata.service.wire import RELEASE, SAME_RELEASE, Hello, Message

_Reply = TypeVar("_Reply", bound=pydantic.BaseModel)
_log = logging.getLogger("lazydata")

_FIRST_CONTACT_SECONDS = 15  # A mistyped address should not look like a hang.
_ADDRESS = re.compile(r"grpc(\+tcp|\+tls)?://([\w.-]+|\[[0-9a-fA-F:.]+\]):\d{1,5}")


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str | None = field(repr=False)
    certificate: bytes | None

    @classmethod
    def checked(cls, address: str, token: str | None, tls_ca: str | os.PathLike[str] | None) -> "Endpoint":
        if not isinstance(address, str) or not _ADDRESS.fullmatch(address):
            raise LazyDataError("the address must look like grpc://host:port, or grpc+tls://host:port")
        token = token or os.environ.get(TOKEN_VARIABLE)
        token = checked_token(token) if token else None
        if tls_ca is not None and not address.startswith("grpc+tls:"):
            raise LazyDataError("a certificate was given, but the address is not encrypted; write grpc+tls://")
        try:
            return cls(address, token, None if tls_ca is None else Path(tls_ca).read_bytes())
        except OSError as error:
            raise LazyDataError(f"cannot read the certificate {tls_ca}: {error.strerror}") from error


class Channel:
    """A channel is a connection to the server that threads may share. Setting `stopped` ends their retries."""

    def __init__(self, endpoint: Endpoint, patience: float) -> None:
        self._address, self.patience = endpoint.address, patience
        self._headers = [(b"authorization", f"Bearer {endpoint.token}".encode())] if endpoint.token else []
        ping = min(max(patience / 4, 1), 20)
        # The server hangs up after three pings with no call answered between them.
        self.most_silent_seconds = 2 * ping
        self._client = flight.FlightClient(
            endpoint.address, tls_root_certs=endpoint.certificate, generic_options=_grpc_options(int(1000 * ping))
        )
        self._reached = self._is_down = self._has_greeted = False
        self.stopped = threading.Event()

    def close(self) -> None:
        """Let go of the connection. It ends with the last call, since closing it under one would crash."""
        self.stopped.set()
        self._client = None

    def greet(self) -> Hello:
        """Return the server's description of its run. A server of another release is refused, also after an outage."""
        hello, _ = self.call("hello", None, Hello)
        self._has_greeted = True
        return hello

    def call(
        self, verb: str, request: Message | None, reply: type[_Reply], *, timeout: float = 10, once: bool = False
    ) -> tuple[_Reply, list[pa.Buffer]]:
        """Call the server, and return its reply and the results that follow the reply."""
        patience = self.patience if self._reached else min(self.patience, _FIRST_CONTACT_SECONDS)
        if once:
            patience = 0
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            # A peer that was frozen in a call for longer than its patience has not yet tried at all.
            stop=tenacity.stop_after_delay(patience) & tenacity.stop_after_attempt(1 if once else 2),
            wait=tenacity.wait_random_exponential(0.1, max=1),
            before_sleep=self._note_failure,
            sleep=self._pause,
            reraise=True,
        )
        body = request.model_dump_json().encode() if request else b""
        try:
            first, *rest = retrying(self._attempt, verb, body, timeout)
            if "error" in (fields := json.loads(first.to_pybytes())):
                kind = RunChanged if "changed" in fields else LazyDataError
                raise kind(f"the server at {self._address} says: {fields['error']!r}")
            if reply is Hello:  # This comes first, as the other fields of another release may not be understood.
                self._check_release(fields)
            return reply.model_validate(fields, strict=False), rest
        except pydantic.ValidationError:
            raise LazyDataError(f"the answer of {self._address} is not understood; {SAME_RELEASE}") from None
        except flight.FlightUnauthenticatedError:
            raise LazyDataError(
                f"the server at {self._address} refused the token as missing, wrong or revoked; "
                f"pass a valid one as token= or set {TOKEN_VARIABLE}"
            ) from None
        except (flight.FlightError, pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise LazyDataError(
                f"no answer of lazydata serve came from {self._address} within {patience:g} s; check the address, "
                f"that the server runs, and that both sides agree on TLS ({str(error)[:200]!r})"
            ) from None

    def _attempt(self, verb: str, body: bytes, timeout: float) -> list[pa.Buffer]:
        if (client := self._client) is None:
            raise Closed("the loader was closed")
        options = flight.FlightCallOptions(timeout=timeout, headers=self._headers)
        if self._is_down and self._has_greeted:  # The server may have been stopped in order to upgrade it.
            hello, *_ = client.do_action(flight.Action("hello", b""), options)
            self._check_release(json.loads(hello.body.to_pybytes()))
        results = [result.body for result in client.do_action(flight.Action(verb, body), options)]
        self._reached, self._is_down = True, False
        return results

    def _check_release(self, hello: Any) -> None:
        release = hello.get("release") if isinstance(hello, dict) else None
        if release != RELEASE:
            served = (
                f"lazydata {str(release)[:40]!r}" if release else "an older lazydata that does not name its release"
            )
            raise LazyDataError(
                f"the server at {self._address} runs {served}, and this peer runs lazydata {RELEASE!r}; "
                f"{SAME_RELEASE}. An upgraded server goes on from its ledger"
            )

    def _note_failure(self, attempt: tenacity.RetryCallState) -> None:
        # On a slow link an answer may just be late, behind a batch. A dead connection is noticed by pings.
        is_late = attempt.outcome and isinstance(attempt.outcome.exception(), flight.FlightTimedOutError)
        if self._reached and not (is_late or self._is_down or self.stopped.is_set()):
            self._is_down = True
            _log.warning("lazydata: the server at %s does not answer; trying again", self._address)

    def _pause(self, seconds: float) -> None:
        if self.stopped.wait(seconds):
            raise Closed("the loader was closed")


def _grpc_options(ping_ms: int) -> list[tuple[str, int]]:
    return [
        # gRPC's own pauses between attempts to connect grow to two minutes, far longer than a lease.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A connection that has died silently is noticed only by pings, as a fetch may rightly take minutes.
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", 2 * ping_ms),
        ("grpc.http2.ping_timeout_ms", 2 * ping_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.min_reconnect_backoff_ms", min(2 * ping_ms, 20_000)),  # The time allowed for connecting.
    ]


def _is_transient(error: BaseException) -> bool:
    refusals = flight.FlightUnauthenticatedError, flight.FlightUnauthorizedError
    return isinstance(error, flight.FlightError | OSError | pa.ArrowCancelled) and not isinstance(error, refusals)
