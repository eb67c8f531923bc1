import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from toy import toy_documents, toy_tokenizer

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compare.py"


def compare(out, *arguments):
    command = [sys.executable, SCRIPT, "--out", out, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_users_corpus_is_measured_and_added_to_earlier_results(tmp_path):
    tokenizer, documents = toy_tokenizer(), toy_documents(300)
    tokenizer.save_pretrained(tmp_path / "toy")
    pq.write_table(pa.table({"body": documents}), tmp_path / "rows.parquet")
    earlier = {"date": "2025-01-01", "machine": "earlier", "load": 0, "versions": {}, "runs": []}
    (tmp_path / "benchmark.json").write_text(json.dumps({"invocations": [earlier]}))

    table = compare(
        tmp_path,
        *("--corpus", tmp_path / "rows.parquet", "--column", "body", "--tokenizer", tmp_path / "toy"),
        *("--works", "mlm-chinese", "--contenders", "lazydata", "datasets", "--repeats", "1"),
    )

    first, second = json.loads((tmp_path / "benchmark.json").read_text())["invocations"]
    ours, theirs = second["runs"]
    lengths = [len(ids) for ids in tokenizer(documents, add_special_tokens=False)["input_ids"]]
    assert first == earlier
    assert ours["tokens"] == theirs["tokens"] == sum(lengths)
    assert theirs["instances"] == sum(-(-length // 512) for length in lengths)
    assert ours["resume_exact"]
    assert f"| {theirs['cpu_seconds'] / ours['cpu_seconds']:,.1f} |" in table
    assert "| Chinese BERT, times `datasets` | at least 8 | not measured |" in table


def test_ratios_never_cross_invocations(tmp_path):
    def invocation(*runs):
        runs = [
            {"work": work, "contender": contender, "tokens": 1000}
            | dict.fromkeys(("cpu_seconds", "seconds", "prepare_seconds"), seconds)
            for work, contender, seconds in runs
        ]
        return {"date": "2025-01-01", "machine": "any", "load": 0, "versions": {}, "runs": runs}

    ours = [("causal-gpt2", "lazydata", seconds) for seconds in (1.0, 2.0, 9.0)]
    invocations = [
        invocation(*ours, ("causal-gpt2", "datasets", 10.0), ("sop-mbert", "datasets", 10.0)),
        invocation(("causal-gpt2", "lazydata", 0.1), ("sop-mbert", "lazydata", 0.1)),
    ]
    (tmp_path / "benchmark.json").write_text(json.dumps({"invocations": invocations}))

    table = compare(tmp_path, "--redraw")

    assert "| English GPT-2, times `datasets` | at least 12 | 5.00 | no |" in table
    assert "| Set-up of causal-gpt2, times that of `datasets` | at most 2 | 0.20 | yes |" in table
    assert "| mBERT with the encoder's preparation, times `datasets` | at least 14 | not measured |" in table


@pytest.mark.slow
def test_a_long_run_on_gzip_is_credited_with_every_copy_and_says_so(tmp_path):
    tokenizer, documents = toy_tokenizer(), toy_documents(100)
    tokenizer.save_pretrained(tmp_path / "toy")
    pq.write_table(pa.table({"text": documents}), tmp_path / "rows.parquet")

    table = compare(
        tmp_path,
        *("--corpus", tmp_path / "rows.parquet", "--tokenizer", tmp_path / "toy", "--works", "long-gzip"),
        *("--contenders", "lazydata", "gzip", "--repeats", "1"),
    )

    (invocation,) = json.loads((tmp_path / "benchmark.json").read_text())["invocations"]
    tokens = sum(map(len, tokenizer(documents, add_special_tokens=False)["input_ids"]))
    assert [run["tokens"] for run in invocation["runs"]] == [16 * tokens] * 2
    assert "in 16 equal copies" in table
