"""The commands that run a server and look after it."""

import json
import os
import signal
import threading
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lazydata.base.errors import LazyDataError
from lazydata.base.terminal import one_line, print_table, printable

if TYPE_CHECKING:
    from lazydata.service.ledger import Ledger

DEFAULT_PORT = 8815
tokens = typer.Typer(help="Give peers tokens of their own, and revoke them. A running server sees changes at once.")

_LedgerFile = Annotated[Path, typer.Option("--ledger", help="The server's ledger.")]
_Name = Annotated[str, typer.Argument(help="The peer's name.")]


class Mode(StrEnum):
    instances = "instances"
    recipe = "recipe"


class Change(StrEnum):
    weights = "weights"
    sources = "sources"
    task = "task"
    lanes = "lanes"
    repeats = "repeats"


def serve(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    ledger: Annotated[Path | None, typer.Option(help="The run's SQLite file. By default, RECIPE as .ledger.")] = None,
    mode: Annotated[Mode, typer.Option(help="Send built instances, or let peers read the Hub.")] = Mode.instances,
    lanes: Annotated[int, typer.Option(min=1, max=65536, help="The most peers at once.")] = 64,
    seed: Annotated[int, typer.Option(help="Decides the order. Fixed for a run.")] = 0,
    epochs: Annotated[int | None, typer.Option(min=1, help="End after this many. Fixed for a run.")] = None,
    order: Annotated[int | None, typer.Option(min=1, help="A new run's order version, if not the newest.")] = None,
    allow: Annotated[list[Change] | None, typer.Option(help="Go on with this kind of change. Repeatable.")] = None,
    lease_seconds: Annotated[float, typer.Option(min=1, help="A silent peer loses its lanes after this.")] = 30,
    stall_seconds: Annotated[float, typer.Option(min=1, help="So does one that acknowledges nothing.")] = 3600,
    turn_items: Annotated[int, typer.Option(min=1, help="A peer moves to a lane further behind after this.")] = 50_000,
    turn_seconds: Annotated[float, typer.Option(min=0, help="Or after this long.")] = 600,
    http_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz and /metrics here.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Its PEM key.")] = None,
) -> None:
    """Serve a recipe's stream to peers that come and go. LAZYDATA_TOKEN sets a shared token."""
    from lazydata.service.access import TOKEN_VARIABLE
    from lazydata.service.handler import Settings
    from lazydata.service.server import serving

    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("TLS needs both --tls-cert and --tls-key")
    settings = Settings(
        lanes=lanes,
        seed=seed,
        epochs=epochs,
        order=order,
        peers_read=mode is Mode.recipe,
        lease_seconds=lease_seconds,
        stall_seconds=stall_seconds,
        turn_items=turn_items,
        turn_seconds=turn_seconds,
        allow=[word.value for word in allow or ()],
    )
    ledger, stop = ledger or recipe.with_suffix(".ledger"), threading.Event()
    tls = (tls_cert.read_bytes(), tls_key.read_bytes()) if tls_cert and tls_key else None
    network: dict[str, Any] = {"host": host, "port": port, "http_port": http_port, "tls": tls}
    with serving(recipe, ledger, settings, token=os.environ.get(TOKEN_VARIABLE), **network) as (address, web):
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stop.set())
        extras = f", health and metrics at {web}" if web else ""
        print(printable(f"Serving at {address} with the ledger {ledger}{extras}"), flush=True)
        while not stop.wait(0.2):
            pass


def status(
    address: Annotated[str, typer.Argument(help="The server.")] = f"grpc://127.0.0.1:{DEFAULT_PORT}",
    tls_ca: Annotated[Path | None, typer.Option(help="A PEM certificate to trust.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show a server's peers, rates, coverage and repeats. The token comes from LAZYDATA_TOKEN."""
    from lazydata.service.channel import Channel, Endpoint
    from lazydata.service.wire import Status

    with closing(Channel(Endpoint.checked(address, None, tls_ca), patience=2)) as channel:
        report = channel.call("status", None, Status, timeout=60)[0].root
    if as_json:
        print(json.dumps(report, indent=2))
        return
    totals = [
        ("Lanes", ", ".join(f"{count} {state}" for state, count in report["lanes"].items())),
        ("Items acknowledged", f"{report['acknowledged']:,}"),
        ("Items per second", f"{report['items_per_second']:,.1f}"),
        ("Items repeated, at most", f"{report['repeats']:,}"),
        ("Expired leases", f"{report['expired_leases']:,}"),
    ]
    print_table(("Mode", report["mode"]), totals)
    print()
    covered = [
        (name, f"{coverage['epochs']:.3f}", f"{coverage['slowest_lane']:.3f}")
        for name, coverage in report["coverage"].items()
    ]
    print_table(("Source", "Epochs covered", "By the lane furthest behind"), covered)
    print()
    peers = [
        (
            one_line(peer["name"]),
            ", ".join(map(str, peer["lanes"])),
            f"{peer['items_per_second']:,.1f}",
            f"{peer['silent_seconds']:.0f} s ago",
        )
        for peer in report["peers"]
    ]
    print_table(("Peer", "Holds lane", "Items per second", "Last heard"), peers)
    for change in report.get("changes", ()):
        print(
            one_line(f"Change {change['number']}, after {change['slot']:,} items: {'; '.join(change['differences'])}")
        )
    for fault in report.get("faults", ()):
        lanes = ", ".join(map(str, fault["lanes"]))
        print(f"\nStopped at bad data: lane {lanes}\n{one_line(fault['error'])}\n{one_line(fault['remedy'])}.")


@tokens.command()
def add(name: _Name, ledger: _LedgerFile) -> None:
    """Print a new token for a peer. It cannot be shown again. From then on, every call needs a token."""
    from lazydata.service.ledger import Ledger

    with closing(Ledger(ledger)) as opened:
        print(opened.issue_token(name))


@tokens.command()
def revoke(name: _Name, ledger: _LedgerFile) -> None:
    """Refuse all tokens of a peer from its next call on."""
    with closing(_open_existing_ledger(ledger)) as opened:
        opened.revoke_tokens(name)


@tokens.command("list")
def list_(ledger: _LedgerFile) -> None:
    """Name the peers that were given tokens."""
    with closing(_open_existing_ledger(ledger)) as opened:
        rows = [(name, "valid" if valid else "revoked") for name, valid in opened.token_names().items()]
    print_table(("Peer", "Token"), rows)


def _open_existing_ledger(path: Path) -> "Ledger":
    from lazydata.service.ledger import Ledger

    if not path.exists():
        raise LazyDataError(f"there is no ledger at {path}; the server names its ledger when it starts")
    return Ledger(path)
