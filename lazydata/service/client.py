"""The loader that `lazydata serve` feeds."""

import os
import socket
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from lazydata.errors import Closed, LazyDataError, whole_number
from lazydata.feed.device import checked_device
from lazydata.feed.stats import Stats
from lazydata.service.channel import Channel, Endpoint
from lazydata.service.tenant import Tenant
from lazydata.service.visit import Visit
from lazydata.service.wire import MAX_FETCH_ITEMS, MAX_LEASES
from lazydata.sources.base.policy import check_patience


@dataclass(frozen=True)
class _Options:
    endpoint: Endpoint
    batch_size: int
    automatic: bool
    name: str
    lanes: int
    wait: bool
    patience: float
    device: Any


def connect(
    address: str,
    batch_size: int,
    *,
    token: str | None = None,
    acknowledge: str = "auto",
    name: str | None = None,
    lanes: int = 1,
    wait: bool = False,
    patience: float = 600,
    tls_ca: str | os.PathLike[str] | None = None,
    device: Any = None,
) -> "RemoteLoader":
    """A loader fed by `lazydata serve`. It connects at the first batch, and again by itself after an outage.

    Args:
        address: `grpc://host:port`, or `grpc+tls://host:port`.
        batch_size: Items in a batch. Peers may differ in it.
        token: By default the variable `LAZYDATA_TOKEN`.
        acknowledge: With "auto", asking for a batch acknowledges those before it. With "manual", call
            `loader.acknowledge()` after each optimizer step. What is not acknowledged goes to another peer later.
        name: How `lazydata status` shows this peer. By default its host name and process id.
        lanes: Lanes to draw on at once. More can be faster, and leave fewer to others.
        wait: Whether to wait, and not raise an error, if every lane is taken at the start.
        patience: Seconds for which to keep calling a server that has stopped answering.
        tls_ca: A PEM file to trust, for a server whose certificate the system does not.
        device: Where the tensors should arrive.
    """
    if acknowledge not in ("auto", "manual"):
        raise LazyDataError(f"acknowledge={acknowledge!r} is not known; use 'auto' or 'manual'")
    if whole_number("batch_size", batch_size) > MAX_FETCH_ITEMS or whole_number("lanes", lanes) > MAX_LEASES // 2:
        raise LazyDataError(f"a peer may have batch_size up to {MAX_FETCH_ITEMS} and lanes up to {MAX_LEASES // 2}")
    check_patience(patience)
    endpoint, name = (
        Endpoint.checked(address, token, tls_ca),
        str(name or f"{socket.gethostname()}:{os.getpid()}")[:100],
    )
    options = int(batch_size), acknowledge == "auto", name, int(lanes), wait, patience, checked_device(device)
    return RemoteLoader(_Options(endpoint, *options))


class RemoteLoader(IterableDataset):
    """It keeps its lanes from one `iter()` to the next, and gives them back when it is closed or dropped."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._visit: Visit | None = None
        self._stats: Stats | None = None
        self._info: dict[str, Any] = {}
        self._closes = 0

    def __repr__(self) -> str:
        options = self._options
        return f"<Loader connect({options.endpoint.address!r}, {options.batch_size}, name={options.name!r})>"

    def __iter__(self) -> "_Iterator":
        return _Iterator(self)

    def acknowledge(self) -> None:
        """Record that every batch delivered so far has been trained on. Returns once the server has stored that."""
        if self._visit is not None:
            self._visit.tenant.acknowledge()
            self._visit.tenant.report()

    def stats(self) -> dict[str, Any]:
        """As for a local loader, with `leases` granted and lost. Rows and drops count only if this peer reads."""
        running, stats = self._running_counts(), self._stats or Stats({})
        leases = {name: (stats.counts + running)[f"leases.{name}"] for name in ("granted", "lost")}
        return self._info | stats.report(running) | {"leases": leases}

    def close(self) -> None:
        """Give the lanes back and end every thread. A new `iter()` connects again."""
        self._closes += 1
        self._leave()

    def state_dict(self) -> NoReturn:
        raise LazyDataError("the server's ledger holds the position, so there is no state to save; just connect again")

    def __enter__(self) -> "RemoteLoader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteLoader, (self._options,)

    def _next(self) -> dict[str, Any]:
        asked = time.perf_counter()
        try:
            visit = self._visit or self._arrive()
            if self._options.automatic:
                visit.tenant.acknowledge()
            arrival = visit.take()
        except Exception:
            self._leave()
            raise
        if arrival is None:
            if not visit.tenant.owes_acknowledgement:
                self._leave()
            raise StopIteration
        assert self._stats is not None
        self._stats.waited_since(asked)
        self._stats.add(arrival.sources, arrival.tokens)
        self._stats.counts["batches"] += 1
        return arrival.values

    def _arrive(self) -> Visit:
        options = self._options
        if get_worker_info() is not None:
            raise LazyDataError(
                "a DataLoader worker would acknowledge batches before they are trained on; use num_workers=0"
            )
        tenant = Tenant(Channel(options.endpoint, options.patience), options.name, options.batch_size)
        try:
            self._visit = Visit(
                tenant, options.batch_size, lanes=options.lanes, wait=options.wait, device=options.device
            )
        except BaseException:
            tenant.leave()
            raise
        if self._stats is None or self._stats.labels != tenant.hello.labels:
            self._stats = Stats(tenant.hello.labels)
        self._info = tenant.hello.info
        return self._visit

    def _leave(self) -> None:
        running, visit, self._visit = self._running_counts(), self._visit, None
        if visit is not None and self._stats is not None:
            visit.close()
            self._stats.counts.update(running)
            self._stats.pause()

    def _running_counts(self) -> Counter[str]:
        if (visit := self._visit) is None:
            return Counter()
        return visit.origin.counts() + Counter(
            {"leases.granted": visit.tenant.granted, "leases.lost": visit.tenant.lost}
        )


class _Iterator:
    def __init__(self, loader: RemoteLoader) -> None:
        self._loader, self._closes = loader, loader._closes

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._closes != self._loader._closes:
            raise Closed("the loader was closed; call iter() on it to go on")
        return self._loader._next()
