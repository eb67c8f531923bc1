"""lazydata beside its peers and two limits. Adds each run to a JSON file, then redraws the table and the chart."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from comparison import chart, tables, trials
from comparison.results import Results
from comparison.staging import stage
from comparison.tables import SHUFFLING, START_UP
from contenders import CONTENDERS
from contenders.works import HEADLINE, Corpus, Work, standard_works
from harness import Figures, measure
from lazydata.base.terminal import printable

WORKS = [*standard_works(None), SHUFFLING, START_UP]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FOLDER", help="see docs/performance.md; the default is the Hub's corpora")
    add("--works", nargs="+", choices=WORKS, metavar="WORK", help=", ".join(WORKS))
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    add("--skip", nargs="+", choices=CONTENDERS, default=[], metavar="NAME", help="contenders to leave out")
    add("--repeats", type=int, default=3, help="runs of each contender; the median counts")
    add("--slow-repeats", type=int, help="runs of the slow contenders, if not as many")
    add("--corpus", help="a path, URL or Hub repo to use in place of the corpus of one work")
    add("--config", help="the Hub config of --corpus")
    add("--split", default="train", help="the split of --corpus")
    add("--column", default="text", help="the text column of --corpus")
    add("--tokenizer", help="a Hub name or folder to use in place of the tokenizer of one work")
    add("--megabytes", type=float, help="use only the first rows; the default is 50, or all of a Parquet folder")
    add("--out", type=Path, default=Path(__file__).parents[1] / "docs", metavar="FOLDER", help="for benchmark.*")
    add("--redraw", action="store_true", help="measure nothing; make the table and the chart from the JSON")
    return parser


def chosen_works(options: argparse.Namespace) -> dict[str, Work]:
    """Other data gets another name, so that it is never mistaken for the data of a target."""
    works = {}
    for name, work in standard_works(options.data).items():
        if name not in options.works:
            continue
        if options.corpus:
            work = replace(work, corpora=(Corpus(options.corpus, options.config, options.split, options.column),))
        changes = [Path(text).name for text in (options.corpus, options.config, options.tokenizer) if text]
        changes += ["Hub"] * (not options.data and not options.corpus)
        changes += [f"{options.megabytes:g} MB"] if options.megabytes else []
        works[f"{name} ({', '.join(changes)})" if changes else name] = replace(
            work, tokenizer=options.tokenizer or work.tokenizer
        )
    return works


class Invocation:
    def __init__(self, options: argparse.Namespace, results: Results, scratch: Path) -> None:
        self._options, self._results, self._scratch = options, results, scratch
        usual = [name for name, contender in CONTENDERS.items() if not contender.on_request]
        self._names = [name for name in dict.fromkeys(options.contenders or usual) if name not in options.skip]
        self.failed = False

    def run(self) -> None:
        options = self._options
        self._results.begin()
        if works := chosen_works(options):
            say("preparing the data")
            for name, work in measure(stage, works, self._scratch, options.megabytes)["works"].items():
                if isinstance(work, str):
                    say(f"{name} cannot run: {work}")
                    self.failed = True
                else:
                    self._speeds(name, work)
        if SHUFFLING in options.works:
            folder = trials.write_sorted_corpus(self._scratch / "sorted")
            for name in self._names:
                if CONTENDERS[name].shuffles:
                    self._measure(SHUFFLING, name, trials.shuffle_quality, folder)
        if START_UP in options.works:
            for command in [*trials.COMMANDS] * options.repeats:
                self._results.add(START_UP, command, trials.command_time(command))

    def _speeds(self, title: str, work: Work) -> None:
        """The contenders take turns, so that a slow spell of the machine falls on all of them."""
        options = self._options
        left = {
            name: (CONTENDERS[name].slow and options.slow_repeats) or options.repeats
            for name in self._names
            if work.task in CONTENDERS[name].tasks
            and work.model in CONTENDERS[name].models
            and work.format in CONTENDERS[name].formats
            and (options.contenders or title.startswith(CONTENDERS[name].only_on or ""))
        }
        while left:
            left = {name: n - 1 for name, n in left.items() if self._measure(title, name, trials.epoch, work) and n > 1}

    def _measure(self, title: str, name: str, trial: Callable[..., Figures], subject: Any) -> bool:
        contender = CONTENDERS[name]
        temporary = mkdtemp(dir=self._scratch)  # No run inherits another's temporary files.
        environment = {**contender.environment, "TMPDIR": temporary, "ZEPHON_CATALOG_DIR": temporary}
        environment |= dict.fromkeys(contender.fresh, temporary)
        if lack := contender.lacks():
            figures: Figures = {"absent": f"skipped: {lack}"}
        else:
            try:
                figures = measure(trial, name, subject, imports=contender.imports, environment=environment)
            except Exception as error:  # One contender's failure must not cost the others their runs.
                say(str(error.__cause__ or ""))
                figures, self.failed = {"absent": f"failed: {type(error).__name__}: {error}"}, True
        self._results.add(title, name, figures)
        say(f"{title}, {name}: {figures.get('absent') or format(figures['cpu_seconds'], '.2f') + ' CPU s'}")
        return "absent" not in figures


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def main() -> None:
    command = parser()
    options = command.parse_args()
    custom = options.corpus or options.tokenizer
    options.works = options.works or ([HEADLINE] if custom else WORKS)
    if custom and len({*options.works} - {SHUFFLING, START_UP}) != 1:
        command.error("--corpus and --tokenizer change one work; name it with --works")
    if any(value is not None and not value > 0 for value in (options.repeats, options.slow_repeats, options.megabytes)):
        command.error("--repeats, --slow-repeats and --megabytes must be above 0")
    if options.data and not options.data.is_dir():
        command.error(f"{str(options.data)!r} is not a folder")
    if options.data and (options.data / "nltk").is_dir():
        os.environ.setdefault("NLTK_DATA", str(options.data / "nltk"))
    path = options.out / "benchmark.json"
    if options.redraw and not path.exists():
        command.error(f"there is no {str(path)!r} to redraw; run without --redraw first")

    options.out.mkdir(parents=True, exist_ok=True)
    results, failed = Results(path), False
    if not options.redraw:
        with TemporaryDirectory() as scratch:
            invocation = Invocation(options, results, Path(scratch))
            try:
                invocation.run()
                failed = invocation.failed
            except KeyboardInterrupt:
                say("interrupted; the finished runs are saved")
                failed = True
    text = tables.markdown(results)
    (options.out / "benchmark.md").write_text(text, encoding="utf-8")
    print(text)
    if not find_spec("matplotlib"):
        say("no chart: matplotlib is not installed; install lazydata[benchmarks] and pass --redraw")
    elif not chart.draw(results, options.out / "benchmark.png"):
        say("no chart: it shows ratios to datasets, which has not been measured")
    sys.exit(failed)


if __name__ == "__main__":
    main()
