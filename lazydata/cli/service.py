"""The commands that run a server and look after it."""

import json
import os
import signal
import threading
import time
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lazydata.base.errors import LazyDataError
from lazydata.base.terminal import one_line, print_table, printable

if TYPE_CHECKING:
    from lazydata.service.runs import Settings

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
    filters = "filters"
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
    turn_items: Annotated[int, typer.Option(min=1, help="A peer changes lanes after this at the latest.")] = 50_000,
    turn_seconds: Annotated[float, typer.Option(min=0, help="Or after this long.")] = 600,
    max_rate: Annotated[float | None, typer.Option(min=0.001, help="The most items a second for one peer.")] = None,
    memory_mb: Annotated[int, typer.Option(min=1, help="Close lanes once the server has grown by this much.")] = 2048,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what this would do to the ledger.")] = False,
    http_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz and /metrics here.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Its PEM key.")] = None,
) -> None:
    """Serve a recipe's stream to peers that come and go. LAZYDATA_TOKEN sets a shared token."""
    from lazydata.service.access import TOKEN_VARIABLE
    from lazydata.service.runs import Settings
    from lazydata.service.server import read_tls, serving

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
        max_rate=max_rate,
        memory_mb=memory_mb,
        allow=[word.value for word in allow or ()],
    )
    ledger, stop = ledger or recipe.with_suffix(".ledger"), threading.Event()
    if dry_run:
        _print_dry_run(recipe, ledger, settings)
        return
    tls = read_tls(tls_cert, tls_key)
    network: dict[str, Any] = {"host": host, "port": port, "http_port": http_port, "tls": tls}
    with serving(recipe, ledger, settings, token=os.environ.get(TOKEN_VARIABLE), **network) as (address, web):
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stop.set())
        extras = f", health and metrics at {web}" if web else ""
        print(printable(f"Serving at {address} with the ledger {ledger}{extras}"), flush=True)
        while not stop.wait(0.2):
            pass


def _print_dry_run(recipe: Path, path: Path, settings: "Settings") -> None:
    from lazydata.plan.changing.resuming import LOSSES
    from lazydata.recipe import load
    from lazydata.service.ledger import Ledger
    from lazydata.service.runs import proposed_change

    with (
        TemporaryDirectory() as folder,
        closing(Ledger(path, read_only=True) if path.exists() else Ledger(Path(folder, "blank"))) as ledger,
    ):
        change = proposed_change(load(recipe), ledger, settings)
        if change is None:
            print("The run would go on unchanged." if ledger.has_run else "A new run would begin.")
            return
    print(f"The run would change after {change['slot']:,} acknowledged items:")
    for difference in change["differences"]:
        print(f"- {one_line(difference)}")
    costs = [f"{count:,} {LOSSES[name]}." for name, count in change["counts"].items()]
    print(*costs or ["No row would be lost, and none that was acknowledged would come again."], sep="\n")
    print(f"To go on with it, start the server with {' '.join(f'--allow {word}' for word in change['words'])}")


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
        (name, f"{coverage['seen']:.1%}", f"{coverage['epochs']:.3f}", f"{coverage['slowest_lane']:.3f}")
        for name, coverage in report["coverage"].items()
    ]
    print_table(("Source", "Seen", "Epochs covered", "By the lane furthest behind"), covered)
    print()
    _print_peers(report)
    for change in report.get("changes", ()):
        print(
            one_line(f"Change {change['number']}, after {change['slot']:,} items: {'; '.join(change['differences'])}")
        )
    for fault in report.get("faults", ()):
        lanes = ", ".join(map(str, fault["lanes"]))
        print(f"\nStopped at bad data: lane {lanes}\n{one_line(fault['error'])}\n{one_line(fault['remedy'])}.")


def _print_peers(report: dict[str, Any]) -> None:
    """Print a line for each name that holds a lane or has any totals."""
    totals = {found["name"]: found for found in report["totals"]}
    rows = []
    for name in dict.fromkeys([*(peer["name"] for peer in report["peers"]), *totals]):
        present, total = [peer for peer in report["peers"] if peer["name"] == name], totals.get(name, {})
        silent = min(peer["silent_seconds"] for peer in present) if present else time.time() - total["last_seen"]
        rows.append(
            (
                one_line(name),
                ", ".join(str(lane) for peer in present for lane in peer["lanes"]),
                f"{sum(peer['items_per_second'] for peer in present):,.1f}",
                *(f"{total.get(count, 0):,}" for count in ("acknowledged", "repeats")),
                f"{max(silent, 0):,.0f} s ago",
            )
        )
    print_table(("Peer", "Lanes", "Items a second", "In all", "Repeated", "Last heard"), rows)


def snapshot(
    out: Annotated[Path, typer.Argument(help="The new file, best kept with the model's checkpoint.")],
    ledger: _LedgerFile,
) -> None:
    """Copy the run's position to a file, for a later rollback. The server may be running."""
    from lazydata.service.ledger import Ledger
    from lazydata.service.rollback import acknowledged_items, write_snapshot

    if os.path.lexists(out):
        raise LazyDataError(f"{out} exists already; name a new file")
    with closing(Ledger.existing(ledger)) as opened:
        write_snapshot(opened, out)
    with closing(Ledger(out, read_only=True)) as written:
        print(printable(f"Wrote {out}, after {acknowledged_items(written):,} acknowledged items"))


def rollback(
    ledger: _LedgerFile,
    to: Annotated[Path | None, typer.Option(help="Go back to this snapshot.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="Or give again what came after this optimizer step.")] = None,
) -> None:
    """Take the data back to where a checkpoint of the model was. Stop the server first."""
    from lazydata.service.ledger import Ledger
    from lazydata.service.rollback import acknowledged_items, roll_back_to_snapshot, roll_back_to_step, undo_path

    if (to is None) == (step is None):
        raise typer.BadParameter("give either --to or --step")
    with closing(Ledger.existing(ledger)) as opened:
        before = acknowledged_items(opened)
        if to is not None:
            roll_back_to_snapshot(opened, to)
        elif step is not None:
            roll_back_to_step(opened, step)
        print(f"Went from {before:,} to {acknowledged_items(opened):,} acknowledged items.")
        print(printable(f"To undo that, roll back --to {undo_path(opened)}"))


def receipts_of_step(path: Path, step: int) -> list[dict[str, Any]]:
    from lazydata.service.ledger import Ledger
    from lazydata.service.rollback import step_receipts

    with closing(Ledger.existing(path, read_only=True)) as ledger:
        return step_receipts(ledger, step)


@tokens.command()
def add(name: _Name, ledger: _LedgerFile) -> None:
    """Print a new token for a peer. It cannot be shown again. From then on, every call needs a token."""
    from lazydata.service.ledger import Ledger

    with closing(Ledger(ledger)) as opened:
        print(opened.issue_token(name))


@tokens.command()
def revoke(name: _Name, ledger: _LedgerFile) -> None:
    """Refuse all tokens of a peer from its next call on."""
    from lazydata.service.ledger import Ledger

    with closing(Ledger.existing(ledger)) as opened:
        opened.revoke_tokens(name)


@tokens.command("list")
def list_(ledger: _LedgerFile) -> None:
    """Name the peers that were given tokens."""
    from lazydata.service.ledger import Ledger

    with closing(Ledger.existing(ledger)) as opened:
        rows = [(name, "valid" if valid else "revoked") for name, valid in opened.token_names().items()]
    print_table(("Peer", "Token"), rows)
