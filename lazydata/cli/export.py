"""`lazydata export`: write one epoch of a recipe to disk."""

from pathlib import Path

import lazydata as ld
from lazydata.base.terminal import print_table, progress_bar
from lazydata.export import Exported, export_instances, export_rows, export_tokens
from lazydata.plan.build import Build
from lazydata.stream import Stream
from lazydata.text.encoder import Encoder


def run(
    recipe: Path, out: str, *, to: str, words: str | None, batch_size: int | None, seed: int | None, held_out: bool
) -> None:
    options = {name: value for name, value in {"batch_size": batch_size, "seed": seed}.items() if value is not None}
    with progress_bar() as bar:
        line = bar.add_task("Preparing", total=None)

        def show(done: Exported) -> None:
            bar.update(line, description=f"{done.rows:,} rows, {done.tokens:,} tokens")

        stream = ld.load(recipe, held_out=held_out)
        if to == "tokens":
            rows, encoder, text = _task_input(stream)
            done = export_tokens(rows, encoder.tokenizer, out, text=text, words=words, progress=show)
        elif to == "rows":
            done = export_rows(stream, out, progress=show)
        else:
            done = export_instances(stream, out, to=to, progress=show, **options)
    figures = {"Rows": done.rows, "Tokens": done.tokens}
    figures |= {f"Dropped: {reason}": count for reason, count in done.dropped.items()}
    print_table(("Wrote", str(done.path)), ((name, f"{count:,}") for name, count in figures.items()))


def _task_input(stream: Stream) -> tuple[Stream, Encoder, str]:
    """Return the rows that a recipe's task is given, unshuffled, with the task's encoder and its column of text."""
    builds = [stage for _, stage in stream._plan.walk() if isinstance(stage, Build)]
    if len(builds) != 1 or len(builds[0].task.columns) != 1:
        raise ld.LazyDataError(
            "--to tokens takes its tokenizer and column from the recipe's task; give the recipe one task for all its "
            "sources that reads one column of text, such as mlm or causal, and do not mix by tokens"
        )
    task = builds[0].task
    rows = builds[0].input_for("the export")
    return Stream(rows), task._encoder, task.columns[0]  # type: ignore[attr-defined]
