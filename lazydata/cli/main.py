"""The `lazydata` command. Each command imports its work when it runs, so that `--help` is instant."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from lazydata.cli import service
from lazydata.cli.terminal import printable
from lazydata.errors import LazyDataError

app = typer.Typer(
    help="Stream raw text into PyTorch training batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def demo(steps: Annotated[int, typer.Option(min=2, help="Training steps.")] = 200) -> None:
    """Train a tiny ALBERT on a built-in sample, with a stop and an exact resume. Needs no network."""
    from lazydata.cli.demo import run

    run(steps=steps)


@app.command()
def bench(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    batch_size: Annotated[int, typer.Option(min=1, help="Instances in a batch.")] = 32,
    seconds: Annotated[float, typer.Option(min=0, help="Stop this long after the first batch.")] = 10,
    epochs: Annotated[int, typer.Option(min=1, help="Stop after this many epochs, if that is sooner.")] = 1,
    threads: Annotated[int | None, typer.Option(min=1, help="Worker threads; by default the loader's choice.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure a recipe: throughput, time to the first batch, peak memory and time per stage."""
    from lazydata.cli.bench import measure, show

    figures = measure(recipe, batch_size=batch_size, seconds=seconds, epochs=epochs, threads=threads)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        show(figures)


@app.command()
def export(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    out: Annotated[str, typer.Argument(help="A folder, or a file named for the format. Nothing is overwritten.")],
    to: Annotated[Literal["tokens", "parquet", "tfrecord"], typer.Option(help="The format.")],
    words: Annotated[str | None, typer.Option(help="For tokens: 'jieba' marks Chinese words.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Instances padded together; by default 256.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the instances' order and masks; by default 0.")] = None,
) -> None:
    """Write one epoch of a recipe: its text as a token store, or its instances as Parquet or TFRecord."""
    from lazydata.cli.export import run

    run(recipe, out, to=to, words=words, batch_size=batch_size, seed=seed)


app.command()(service.serve)
app.command()(service.status)
app.add_typer(service.tokens, name="token", no_args_is_help=True)


def main() -> None:
    try:
        app(prog_name="lazydata")
    except LazyDataError as error:
        typer.echo(f"lazydata: {printable(str(error))}", err=True)
        raise SystemExit(1) from None
