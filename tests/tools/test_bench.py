"""`ld.bench` names what was made slow on purpose, and its forecast and its peer agree with plain references."""

import json
import time
from itertools import islice
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

import lazydata as ld
from corpus import write_jsonl, write_rows
from lazydata.benching.forecast import forecast, replayed_wait_share
from lazydata.benching.runs import Run
from standin_hub import StandinHub
from toy import chat, chat_tokenizer, toy_documents, toy_tokenizer

TOKENIZER = toy_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("documents"), [150, 150], group=50, documents=True)


def causal(rows, tokenizer=TOKENIZER):
    return rows.build(ld.Causal(tokenizer, max_length=64, eos=5))


def classify(rows):
    return rows.build(ld.Classify(TOKENIZER, labels=["no", "yes"], label=None))


def slow_rows(rows):
    time.sleep(0.002 * len(rows["text"]))
    return {}


def test_a_slow_server_is_named_and_is_no_cpu_time(folder):
    with StandinHub(delay=0.4) as server:
        urls = [server.add_file(path) for path in sorted(Path(folder).iterdir())]
        stream = causal(ld.source(urls))
        stream.batches(8).state_dict()  # Finds the files, so that the run has only their bytes to wait for.
        figures = ld.bench(stream, 8, threads=1).figures
    assert figures["limit"]["stage"] == "network" and "cache=" in figures["limit"]["advice"]
    assert figures["stage_blocked_seconds"]["read"] > max(0.3, figures["stage_seconds"]["read"])


def test_a_slow_function_is_named(folder):
    report = ld.bench(causal(ld.source(folder).map(slow_rows, batched=True)), 8, threads=1)
    assert report.figures["limit"]["stage"] == "map"
    assert "Your function (slow_rows) mostly waits" in str(report)


def test_a_tokenizer_off_the_fast_path_is_named(folder):
    limit = ld.bench(causal(ld.source(folder), ByT5Tokenizer()), 256, threads=1).figures["limit"]
    assert limit["stage"] == "build" and "off the fast path: tokenizer (written in Python)" in limit["advice"]


def test_the_forecast_for_a_starved_loop_is_what_such_a_loop_waits(folder):
    stream = classify(ld.source(folder).take(100).map(slow_rows, batched=True))
    report = ld.bench(stream, 50, step_time=0.02, seconds=0.6, threads=1)
    with stream.batches(50, threads=1) as loader:
        for _ in islice(loader, 13):
            time.sleep(0.02)
        assert report.figures["forecast"]["wait_share"] == pytest.approx(loader.stats()["wait_share"], abs=0.15)
    assert "falls behind" in str(report)


def test_the_report_is_plain_json_about_one_rank(folder):
    stream = classify(ld.source(folder))
    report = ld.bench(stream, 10, ranks=2, step_time=0.1, seconds=0.3)
    figures = json.loads(json.dumps(report.figures, allow_nan=False))
    assert figures["forecast"]["wait_share"] < 0.5 and figures["ranks"] == 2
    assert figures["instances"] <= 150 and 0 < figures["padding_share"] < 1
    assert list(figures["waits"].values()) == sorted(figures["waits"].values())
    assert all(word in str(report) for word in ("Padding", "99%", "Between steps", "Cores needed"))


def test_ranks_that_need_more_cores_than_there_are_wait_although_one_alone_does_not():
    top, paced = Run([0.1] * 10, 1.0, 1.0), Run([0.1, 0, 0], 0.5, 0.3)
    found = forecast(top, paced, step_time=0.2, ranks=8, cores=2, queued=4)
    assert (found["cores_needed"], found["wait_share"]) == pytest.approx((4, 0.5))


def test_a_stall_counts_as_far_as_the_queue_does_not_cover_it():
    making_times = [0.0] * 99 + [30.0]
    assert replayed_wait_share(making_times, 1, queued=40) == 0
    assert replayed_wait_share(making_times, 1, queued=10) == pytest.approx(20 / 120)


def comparable_streams(folder, tmp_path):
    rows, texts = ld.source(folder), toy_documents(60)
    labelled = write_jsonl(tmp_path / "labelled.jsonl", [{"body": text, "label": "yes"} for text in texts])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat("ka ke", "ki")}] * 20)
    renamed = ld.source(labelled, columns={"body": "text", "label": "label"})
    return {
        "causal": causal(rows).shuffle(100),
        "functions": causal(rows.filter(lambda row: row["id"] % 2).map(lambda row: {"text": row["text"] * 2})),
        "mlm": rows.build(ld.MLM(TOKENIZER, max_length=512)),
        "classify": renamed.build(ld.Classify(TOKENIZER, labels=["no", "yes"], max_length=32)),
        "seq2seq": ld.source(labelled).build(ld.Seq2Seq(TOKENIZER, inputs="body", targets="label", max_input=32)),
        "chat": ld.source(chats).build(ld.Chat(chat_tokenizer())),
        "mix": classify(ld.mix({"a": rows, "b": rows}, until="first")),
    }


@pytest.mark.parametrize("name", ["causal", "functions", "mlm", "classify", "seq2seq", "chat", "mix"])
def test_the_datasets_pipeline_gives_about_the_same_tokens(folder, tmp_path, name):
    report = ld.bench(comparable_streams(folder, tmp_path)[name], 16, compare=True, seconds=60)
    peer = report.figures["datasets"]
    assert peer.get("tokens") == pytest.approx(report.figures["tokens"], rel=0.15 if name == "mix" else 0.02), peer
    assert "Ratio" in str(report)


@pytest.mark.parametrize("files", [1, 4])
def test_the_datasets_pipeline_works_only_on_the_share_of_one_rank(tmp_path, files):
    for number in range(files):
        (tmp_path / f"{number}.jsonl").write_text('{"text": "the river runs to the sea"}\n' * (800 // files))
    seen = []
    stream = causal(ld.source(tmp_path).map(lambda row: seen.append(row) or row))
    figures = ld.bench(stream, 4, ranks=4, compare=True, seconds=60).figures
    assert figures["datasets"]["tokens"] == pytest.approx(figures["tokens"], rel=0.1)
    assert 2 * 200 <= len(seen) < 3 * 200


def test_a_stream_without_an_equivalent_says_why(folder):
    rows = ld.source(folder)
    reasons = {
        "no datasets pipeline for SOP": rows.build(ld.SOP(TOKENIZER, max_length=64)),
        "no step like 'holdout'": causal(rows.holdout(0.1, key="id")[0]),
        "the stream has no task": rows,
    }
    for reason, stream in reasons.items():
        assert reason in str(ld.bench(stream, compare=True, seconds=0))


@pytest.mark.parametrize("options", [{"step_time": 0}, {"step_time": "1"}, {"ranks": 0}, {"seconds": -1}], ids=str)
def test_bad_options_are_refused_by_name(folder, options):
    with pytest.raises(ld.LazyDataError, match=next(iter(options))):
        ld.bench(ld.source(folder), **options)
