"""The loader that `lazydata serve` feeds."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from lazydata.base.errors import Closed, LazyDataError, RunChanged, switch, whole_number
from lazydata.feed.device import checked_device
from lazydata.feed.iterator import CLOSED
from lazydata.feed.stats import Stats
from lazydata.service.channel import Channel, Endpoint
from lazydata.service.peer.draw import Part
from lazydata.service.peer.lease_client import LeaseClient
from lazydata.service.peer.lease_producer import LeaseProducer, NoLaneFree
from lazydata.service.wire import MAX_FETCH_ITEMS, MAX_LEASES
from lazydata.sources.base.policy import check_patience


@dataclass(frozen=True)
class _Options:
    endpoint: Endpoint
    batching: dict[str, int]
    automatic: bool
    name: str
    lanes: int
    wait: bool
    idle: bool
    patience: float
    device: Any


def connect(
    address: str,
    batch_size: int | None = None,
    *,
    max_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    source_ids: bool | None = None,
    token: str | None = None,
    acknowledge: str = "auto",
    name: str | None = None,
    lanes: int = 1,
    wait: bool = False,
    idle: bool = False,
    patience: float = 600,
    tls_ca: str | os.PathLike[str] | None = None,
    device: Any = None,
) -> "RemoteLoader":
    """Return a loader fed by `lazydata serve`. It connects at the first batch, and again by itself after an outage.

    Args:
        address: `grpc://host:port`, or `grpc+tls://host:port`.
        batch_size: Items in a batch. Peers may differ in it, and in the next three options.
        max_tokens, pad_to_multiple_of, source_ids: As for `.batches`. By default as in the server's recipe.
        token: By default the variable `LAZYDATA_TOKEN`.
        acknowledge: With "auto", asking for a batch acknowledges those before it. With "manual", call
            `loader.acknowledge()` after each optimizer step. What is not acknowledged goes to another peer later.
        name: How `lazydata status` shows this peer. By default its host name and process id.
        lanes: Lanes to draw on at once. More can be faster, and leave fewer to others.
        wait: Whether to wait, and not raise an error, if every lane is taken at the start.
        idle: Whether to give None in place of a batch while every lane is taken, for a loop that others wait for.
        patience: Seconds for which to keep calling a server that has stopped answering.
        tls_ca: A PEM file to trust, for a server whose certificate the system does not.
        device: Where the tensors should arrive.
    """
    if acknowledge not in ("auto", "manual"):
        raise LazyDataError(f"acknowledge={acknowledge!r} is not known; use 'auto' or 'manual'")
    given = {"batch_size": batch_size, "max_tokens": max_tokens, "pad_to_multiple_of": pad_to_multiple_of}
    batching = {name: whole_number(name, value) for name, value in given.items() if value is not None}
    if batching.get("batch_size", 1) > MAX_FETCH_ITEMS or whole_number("lanes", lanes) > MAX_LEASES // 2:
        raise LazyDataError(f"a peer may have batch_size up to {MAX_FETCH_ITEMS} and lanes up to {MAX_LEASES // 2}")
    if source_ids is not None:
        batching["source_ids"] = switch("source_ids", source_ids)
    check_patience(patience)
    options = _Options(
        device=checked_device(device),
        endpoint=Endpoint.checked(address, token, tls_ca),
        batching=batching,
        automatic=acknowledge == "auto",
        name=str(name or f"{socket.gethostname()}:{os.getpid()}")[:100],
        lanes=int(lanes),
        wait=wait,
        idle=idle,
        patience=patience,
    )
    return RemoteLoader(options)


class RemoteLoader(IterableDataset):
    """A remote loader keeps its lanes from one `iter()` to the next, until it is closed or dropped."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._producer: LeaseProducer | None = None
        self._stats = Stats({})
        self._info: dict[str, Any] = {}
        self._closes = 0
        self._announced: int | None = None
        self._has_lost_batches = False
        self._latest: tuple[LeaseClient, list[Part]] | None = None

    def __repr__(self) -> str:
        options = self._options
        sizes = "".join(f"{name}={value}, ".removeprefix("batch_size=") for name, value in options.batching.items())
        return f"<Loader connect({options.endpoint.address!r}, {sizes}name={options.name!r})>"

    def __iter__(self) -> Iterator[Any]:
        return map(self._next, repeat(self._closes))

    def acknowledge(self, step: int | None = None) -> None:
        """Record that every batch delivered so far has been trained on. Returns once the server has stored that.

        `step` is the number of the optimizer step that used them, which the model has now made. The ledger keeps it,
        and takes it as the word on what any peer has announced.
        """
        with self._following_changes():
            if step is not None:
                self._connected().client.report_step("made", self._step_number(step), acknowledging=True)
            elif self._producer is not None:
                self._producer.client.acknowledge()
                self._producer.client.report()
        self._announced, self._has_lost_batches = None, False

    def announce(self, step: int) -> bool:
        """Record that the unacknowledged batches are about to go into an optimizer step of all peers.

        If this peer then dies, they count as trained on once any peer acknowledges that step. So call it only where
        the step cannot succeed without this peer's gradients, and have every peer `rewind` when a step fails.

        Returns False, and announces nothing, if a lease ran out and some of the batches have gone to another peer.
        Leave their gradients out of the step, and `rewind`.
        """
        number = self._step_number(step)
        with self._following_changes():
            client = self._connected().client
            if not (client.has_lost_batches or self._has_lost_batches):
                client.report_step("announced", number)
                if not client.has_lost_batches:
                    self._announced = number
                    return True
                client.report_step("withdrawn", number)
        return False

    def rewind(self, step: int | None = None) -> None:
        """Have the same iterator give the unacknowledged batches again, as after a step that failed.

        `step` is the number of the last optimizer step that the model has made, without those batches. It settles
        what other peers have announced, as in `acknowledge`. Without it, all that they have announced is called off.
        """
        number = None if step is None else self._step_number(step)
        with self._following_changes():
            producer = self._connected()
            producer.rewind()
            if self._announced is not None:
                producer.client.report_step("withdrawn", self._announced)
            producer.client.report_step("failed" if number is None else "made", number or 0)
        self._announced, self._has_lost_batches = None, False

    def receipt(self) -> dict[str, Any]:
        """Return small plain JSON, from which `stream.replay` makes the batch that was delivered last."""
        if self._latest is None:
            raise LazyDataError("no batch has been delivered yet, so there is no receipt")
        client, parts = self._latest
        listed = [
            [lease.lane, after.offset - len(items.keys), len(items.keys), note.cursor, note.check]
            for lease, items, note, after in parts
        ]
        own = {"budget": client.budget, "parts": listed} | ({"source_ids": True} if client.gives_source_ids else {})
        return json.loads(json.dumps(client.hello.receipt | own))

    @property
    def source_names(self) -> list[str]:
        """The name of each of the `source_ids`. They change if the server goes on with other sources."""
        if not self._stats.labels:
            self._connected()
        return list(self._stats.labels.values())

    def stats(self) -> dict[str, Any]:
        """Return a local loader's stats, and `leases` granted and lost. Rows and drops count if this peer reads."""
        leases = {name: self._stats.counts()[f"leases.{name}"] for name in ("granted", "lost")}
        return self._info | self._stats.report() | {"leases": leases}

    def close(self) -> None:
        """Give the lanes back and end every thread. A new `iter()` connects again."""
        self._closes += 1
        self._disconnect()
        self._has_lost_batches = False

    def state_dict(self) -> NoReturn:
        raise LazyDataError("the server's ledger holds the position, so there is no state to save; just connect again")

    def __enter__(self) -> "RemoteLoader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteLoader, (self._options,)

    def _next(self, closes: int) -> dict[str, Any] | None:
        """Return the next batch for an iterator that was made when the loader had been closed `closes` times."""
        if closes != self._closes:
            raise Closed(CLOSED)
        asked = time.perf_counter()
        try:
            producer = self._connected()
            if self._options.automatic:
                producer.client.acknowledge()
            batch = producer.take()
        except NoLaneFree:
            return None
        except RunChanged:
            self._leave_changed_run()
            return self._next(closes)
        except Exception:
            self._disconnect()
            raise
        if batch is None:
            if not producer.client.owes_acknowledgement:
                self._disconnect()
            raise StopIteration
        self._latest = producer.client, producer.latest
        self._stats.waited_since(asked)
        self._stats.add(batch, 0, len(batch.sources))
        return batch.values

    @contextmanager
    def _following_changes(self) -> Iterator[None]:
        try:
            yield
        except RunChanged:
            self._leave_changed_run()

    def _connected(self) -> LeaseProducer:
        self._producer = self._producer or self._connect()
        return self._producer

    def _connect(self) -> LeaseProducer:
        options = self._options
        if get_worker_info() is not None:
            raise LazyDataError(
                "a DataLoader worker would acknowledge batches before they are trained on; use num_workers=0"
            )
        client = LeaseClient(Channel(options.endpoint, options.patience), options.name, options.batching)
        if self._stats.labels != client.hello.labels:
            self._stats = Stats(client.hello.labels)
        self._info = client.hello.info
        try:
            return LeaseProducer(
                client, self._stats, lanes=options.lanes, wait=options.wait, idle=options.idle, device=options.device
            )
        except BaseException:
            client.leave()
            raise

    def _leave_changed_run(self) -> None:
        """Disconnect from a run that has changed. What was not acknowledged comes again, as after a lost lease."""
        logging.getLogger("lazydata").warning("lazydata: the server's recipe has changed; going on with the new one")
        self._disconnect()

    def _disconnect(self) -> None:
        producer, self._producer, self._announced = self._producer, None, None
        if producer is not None:
            self._has_lost_batches |= producer.client.has_lost_batches or producer.client.owes_acknowledgement
            producer.close()

    def _step_number(self, step: object) -> int:
        if self._options.automatic:
            raise LazyDataError("a step's batches are known only if you connect with acknowledge='manual'")
        if (number := whole_number("step", step, 0)) >= 2**62:
            raise LazyDataError(f"step={number} is too large")
        return number
