"""The `lazydata` command. Each command imports its work when it runs, so that `--help` is instant."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import lazydata
from lazydata.base.errors import LazyDataError
from lazydata.base.terminal import printable, progress_bar
from lazydata.cli import service

_Recipe = Annotated[Path, typer.Argument(help="A YAML recipe.")]
_HeldOut = Annotated[bool, typer.Option("--held-out", help="Take the rows that the recipe holds out.")]
_MaxTokens = Annotated[int | None, typer.Option(min=1, help="A token budget for each batch; by default the recipe's.")]
_AsJson = Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")]

app = typer.Typer(
    epilog="Exit codes: 0 for success, 1 for bad or missing input, 2 for a wrong command line, 130 for Ctrl-C.",
    help="Stream raw text into PyTorch training batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lazydata {lazydata.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(steps: Annotated[int, typer.Option(min=2, help="Training steps.")] = 200) -> None:
    """Train a tiny ALBERT on a built-in sample, with a stop and an exact resume. Needs no network."""
    # On a first run, another core compiles the kernels while this one imports torch.
    with subprocess.Popen([sys.executable, "-P", "-m", "lazydata.cli.demo_kernels"], stderr=subprocess.DEVNULL):
        from lazydata.cli.demo import run

        run(steps=steps)


@app.command()
def inspect(
    recipe: Annotated[str, typer.Argument(help="A YAML recipe, or data: a file, folder, glob, URL or Hub repo.")],
    config: Annotated[str | None, typer.Option(help="For data: the config.")] = None,
    split: Annotated[str | None, typer.Option(help="For data: the split.")] = None,
    held_out: _HeldOut = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write a page with charts here.")] = None,
    show: Annotated[int | None, typer.Option(min=0, help="Instances to decode: 4, or all with --state.")] = None,
    state: Annotated[Path | None, typer.Option(help="Show the batch after this JSON state or checkpoint.")] = None,
    skip: Annotated[int, typer.Option(min=0, help="With --state: pass over this many batches on each rank.")] = 0,
    receipt: Annotated[Path | None, typer.Option(help="Show the batch of the peer's receipt in this file.")] = None,
    ledger: Annotated[Path | None, typer.Option(help="Show what this ledger has for --step.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="With --ledger: the optimizer step.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The run's: 32, or that of --state.")] = None,
    max_tokens: _MaxTokens = None,
    seed: Annotated[int | None, typer.Option(help="The run's; by default 0.")] = None,
    lanes: Annotated[int | None, typer.Option(min=1, help="The run's, if it sets them.")] = None,
    order: Annotated[int | None, typer.Option(min=1, help="The run's order version; by default the newest.")] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="The run's ranks; by default 1.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="The run's DataLoader workers on each rank.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="The run's batches on each rank, to count passes.")] = None,
    by_step: Annotated[
        int | None, typer.Option(min=1, help="Show only each source's share of this many steps.")
    ] = None,
    batches: Annotated[int, typer.Option(min=1, help="Batches to take the figures from.")] = 256,
    seconds: Annotated[float, typer.Option(min=0, help="Take fewer if they need longer than this.")] = 5,
    as_json: _AsJson = False,
) -> None:
    """Show what the model will see: decoded instances, the realised mix, the size of an epoch, and known traps."""
    if state is None and skip:
        raise typer.BadParameter("it needs --state", param_hint="--skip")
    if state is not None and (seed, lanes, order, steps, workers) != (None, None, None, None, 0):
        raise typer.BadParameter(
            "it settles the run; leave out --seed, --lanes, --order, --steps and --workers", param_hint="--state"
        )
    if by_step and (show, steps) != (None, None):
        raise typer.BadParameter("it shows only the shares; leave out --show and --steps", param_hint="--by-step")
    if (ledger is None) != (step is None) or (ledger and receipt):
        raise typer.BadParameter("give it together with --step, and without --receipt", param_hint="--ledger")
    from dataclasses import asdict

    from lazydata.inspection.inspector import inspect, stream_at
    from lazydata.inspection.page import write_page
    from lazydata.inspection.printing import print_report
    from lazydata.sources.base.files import shown

    run: dict[str, Any] = {"seed": seed, "lanes": lanes, "order": order, "world_size": world_size}
    run |= {"batch_size": batch_size, "max_tokens": max_tokens}
    with progress_bar() as bar:
        bar.add_task("Inspecting", total=None)
        stream = stream_at(recipe, config=config, split=split, held_out=held_out)
        sample: dict[str, Any] = {
            "steps": steps,
            "show": show,
            "state": state,
            "skip": skip,
            "batches": batches,
            "seconds": seconds,
        }
        sample["receipt"] = service.receipts_of_step(ledger, step or 0) if ledger else receipt
        report = inspect(stream, workers=workers, by_step=by_step, **run, **sample).report
    if html:
        write_page(report, Path(shown(recipe)).name, html)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_report(report)


@app.command()
def bench(
    recipe: _Recipe,
    batch_size: Annotated[int, typer.Option(min=1, help="Instances in a batch, without a token budget.")] = 32,
    max_tokens: _MaxTokens = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop this long after the first batch.")] = 10,
    epochs: Annotated[int, typer.Option(min=1, help="Stop after this many epochs, if that is sooner.")] = 1,
    threads: Annotated[int | None, typer.Option(min=1, help="Worker threads; by default the loader's choice.")] = None,
    lanes: Annotated[int | None, typer.Option(min=1, help="The run's, if it sets them.")] = None,
    step_time: Annotated[float | None, typer.Option(help="Seconds that a rank trains on one batch.")] = None,
    ranks: Annotated[int, typer.Option(min=1, help="The ranks on this machine.")] = 1,
    compare: Annotated[bool, typer.Option("--compare", help="Also time the same work with datasets.")] = False,
    as_json: _AsJson = False,
) -> None:
    """Measure a recipe: its top rate, the stage that limits it, and whether it keeps your GPUs fed."""
    from lazydata.benching.printing import print_figures
    from lazydata.cli.bench import measure

    run: dict[str, Any] = {"threads": threads, "lanes": lanes, "step_time": step_time, "ranks": ranks}
    run |= {"batch_size": batch_size, "max_tokens": max_tokens}
    figures = measure(recipe, seconds=seconds, epochs=epochs, compare=compare, **run)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print_figures(figures)


@app.command()
def export(
    recipe: _Recipe,
    out: Annotated[str, typer.Argument(help="A folder, or a file named for the format. Nothing is overwritten.")],
    to: Annotated[Literal["rows", "tokens", "parquet", "tfrecord"], typer.Option(help="The format.")],
    words: Annotated[str | None, typer.Option(help="For tokens: 'jieba' marks Chinese words.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Instances padded together; by default 256.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the instances' order and masks; by default 0.")] = None,
    held_out: _HeldOut = False,
) -> None:
    """Write one epoch of a recipe: its rows, its text as a token store, or its instances as Parquet or TFRecord."""
    if to in ("rows", "tokens") and (batch_size, seed) != (None, None):
        raise typer.BadParameter(f"--batch-size and --seed apply to instances; leave them out with --to {to}")
    if to != "tokens" and words is not None:
        raise typer.BadParameter("--words applies to --to tokens; for instances, set words in the recipe's task")
    from lazydata.cli.export import run

    run(recipe, out, to=to, words=words, batch_size=batch_size, seed=seed, held_out=held_out)


app.command()(service.serve)
app.command()(service.status)
app.command()(service.snapshot)
app.command()(service.rollback)
app.add_typer(service.tokens, name="token", no_args_is_help=True)


def main() -> None:
    # A pipe on Windows, or a plain C locale, cannot encode every script.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="lazydata")
    except LazyDataError as error:
        typer.echo(f"lazydata: {printable(str(error))}", err=True)
        raise SystemExit(1) from None
