import json
import os
import re
import subprocess
import sys

import pytest

import lazydata as ld
from lazydata.base.terminal import print_table
from lazydata.benching.printing import print_figures
from lazydata.cli import bench
from toy import toy_documents, toy_tokenizer


def lazydata(*arguments, python=()):
    return subprocess.run(
        [sys.executable, *python, "-m", "lazydata", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
    )


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    toy_tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ["", *toy_documents(200)]))
    (folder / "recipe.yaml").write_text(
        "sources: {toy: {path: rows.jsonl}}\ntask: {name: sop, tokenizer: tokenizer, max_length: 64}\nshuffle: 100\n"
    )
    return folder / "recipe.yaml"


def test_help_imports_nothing_heavy():
    result = lazydata("--help", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "demo" in result.stdout and "bench" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "pyarrow", "transformers", "datasets"}


@pytest.mark.slow
def test_bad_input_is_one_plain_message(tmp_path):
    result = lazydata("bench", tmp_path / "[red]\x1b[2Jmissing.yaml")
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert r"[red]\x1b[2Jmissing.yaml" in message


@pytest.mark.slow
def test_bench_counts_what_the_loader_delivers(recipe):
    result = lazydata("bench", recipe, "--json", "--batch-size", "8", "--seconds", "200")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    masks = [batch["attention_mask"] for batch in ld.load(recipe).batches(8, epochs=1)]
    assert figures["rows"] == 201
    assert figures["instances"] == sum(map(len, masks))
    assert figures["tokens"] == sum(int(mask.sum()) for mask in masks)
    assert figures["tokens_per_second"] == pytest.approx(figures["tokens"] / figures["seconds"])
    assert 0 < figures["first_batch_seconds"] <= figures["seconds"]
    assert figures["peak_memory_mb"] > 0 and figures["stage_seconds"]


def test_bench_stops_at_its_time_limit_and_shows_every_stage(recipe, capsys):
    figures = bench.measure(recipe, batch_size=4, seconds=0, epochs=1, threads=1)
    print_figures(figures)
    shown = capsys.readouterr().out
    assert re.search(r"^Instances +4 *$", shown, re.MULTILINE)
    assert all(stage in shown for stage in figures["stage_seconds"])


def test_tables_show_markup_and_escape_codes_as_text(capsys):
    print_table(["[b]name", "n"], [["[/x] :smile: \x1b]0;title\x07", "1"]])
    shown = capsys.readouterr().out
    assert "[b]name" in shown and r"[/x] :smile: \x1b]0;title\x07" in shown


FREED = """
import time
from lazydata.benching.meter import Meter
with Meter() as meter:
    block = b"x" * 200_000_000
    time.sleep(0.5)
    del block
    print(meter.peak_megabytes)
"""


def test_the_meter_remembers_memory_that_was_freed():
    """In a new process, since an old one may have the memory at hand."""
    assert float(subprocess.check_output([sys.executable, "-c", FREED])) > 150


@pytest.mark.slow
def test_the_demo_learns_and_resumes_offline():
    result = lazydata("demo", "--steps", "60")
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.search(r"loss went from ([\d.]+) to (\d+\.\d+)", result.stdout).groups())
    assert last < first - 0.5
    assert "[CLS]" in result.stdout and "resume was exact: all 30 batches" in result.stdout
