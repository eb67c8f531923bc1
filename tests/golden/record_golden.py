"""Rewrites `expected/`. Run it against commit 9c19457, the first release, and against no other:

    git worktree add ../first-release 9c19457
    PYTHONPATH=../first-release python tests/golden/record_golden.py [order] [ranks] [epochs] [service] [surface]

That is for adding a pin. A pin that fails is never mended by recording it again: users hold states like these.
Files in `stored/` are inputs whose sizes are in the states, so only missing ones are written.
"""

import json
import lzma
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import lazydata as ld
from golden_cases import CASES, EXPECTED, JOBS, dataset, digest, job_options, legs, resumed, rows, state_of, tokenizer
from golden_corpus import STORED, big_rows, corpus, documents, json_lines, small_rows
from golden_service import COMMAND, RUNS, call, served
from golden_surface import arguments, flags, public
from lazydata.export import TokenStore, export_tokens, write_tfrecord

RELEASE = "9c19457"
ENDLESS_LEGS = [5, 18, 22]

# The names of docs/api.md, with the members that their pages describe. With "!", the arguments are not public.
NAMES = {
    "lazydata": """source mix weights_by_size load merge_states connect make_lazy_wikioscar_dataset
        Stream! Stream.filter Stream.map Stream.holdout Stream.build Stream.shuffle Stream.batches Stream.samples
        Loader! Loader.state_dict Loader.gather_state Loader.load_state_dict Loader.skip Loader.set_epoch Loader.stats
        Loader.close Loader.__enter__! Loader.__exit__! SOP MLM Causal QA Seq2Seq
        QAScorer QAScorer.inputs QAScorer.add QAScorer.gather QAScorer.scores QAScorer.predictions QAScorer.n_best
        RankScorer RankScorer.inputs RankScorer.add RankScorer.gather RankScorer.scores RankScorer.predictions
        RankScorer.log_likelihoods Task! Task.build Task.keep! Task.layout! Task.describe Task.prepare Task.info Layout
        Encoder Encoder.encode Encoder.prepare LazyDataError! RowError""",
    "lazydata.export": "export_tokens export_instances Exported! TokenStore write_tfrecord",
    "lazydata.integrations.trainer": "Trainer! TrainerMixin!",
    "lazydata.integrations.t5": "accept_packed",
    "lazydata.compat.sahajbert": """make_lazy_wikioscar_dataset create_instances_from_document tokenize_function
        WrappedIterableDataset""",
    "lazydata.compat.squad": "init_dataset convert_example_to_features iterate",
    "lazydata.compat.model_garden": """QADataConfig QuestionAnsweringDataLoader QuestionAnsweringDataLoader.load
        write_records""",
    "lazydata.compat.ernie_health": "MedicalCorpus DataCollatorForErnieHealth create_dataloader",
    "lazydata.compat.p3": "find_task_splits_and_features load_cached_task",
}
LAYOUT_KEYWORDS = ("pad_id", "length", "attention_mask", "labels")
COMMANDS = ["", "demo", "inspect", "bench", "export", "serve", "status", "token"]
COMMANDS += ["token add", "token revoke", "token list"]


def write_inputs(folder):
    """All of `stored/` but the tokenizers and recipes. Those of 4 MB blocks are packed."""
    for name in "shards", "packed", "seqio":
        (folder / name).mkdir()
    for number in range(19):
        table = pa.Table.from_pylist(small_rows(41 + 7 * number % 23, 100 * number))
        pq.write_table(table, folder / "shards" / f"{number:02}.parquet", row_group_size=14, store_schema=False)
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    pq.write_table(pa.table({"id": range(70_000)}), folder / "numbers.parquet", row_group_size=3000, **delta)

    small, big = pa.Table.from_pylist(small_rows(300)), pa.Table.from_pylist(big_rows())
    coded = big.slice(0, 5000).append_column("kind", pa.array(["a", "b"] * 2500).dictionary_encode())
    for name, table, writer in [
        ("file.arrow", small, pa.ipc.new_file),
        ("big.arrows", big, pa.ipc.new_stream),
        ("dictionary.arrows", coded, pa.ipc.new_stream),
    ]:
        with writer(folder / name, table.schema) as file:
            file.write_table(table, max_chunksize=45)
    with pa.output_stream(folder / "small.tsv.zst") as file:
        file.write("".join(["id\ttext\n", *(f"{i}\trow {i}\n" for i in range(300))]).encode())
    dataset(300).save_to_disk(folder / "saved", num_shards=3)

    write_tfrecord(folder / "big.tfrecord", big.to_batches())
    write_tfrecord(folder / "small.tfrecord.gz", small.to_batches())
    for shard in range(3):
        ids = range(40 * shard, 40 * shard + 40)
        batch = pa.record_batch({"inputs": [[i] * (1 + i % 4) for i in ids], "inputs_plaintext": [*map(str, ids)]})
        write_tfrecord(folder / "seqio" / f"validation.tfrecord-{shard:05}-of-00003", [batch])
    features = {"inputs": {"dtype": "int32", "shape": [None]}, "inputs_plaintext": {"dtype": "string", "shape": []}}
    info = {"features": features, "num_shards": 3, "seqio_version": "0.0.6"}
    (folder / "seqio" / "info.validation.json").write_text(json.dumps(info))
    (folder / "seqio" / "stats.validation.json").write_text(json.dumps({"examples": 120}))
    (folder / "seqio" / "COMPLETED").touch()

    # A store as ERNIE-Health writes it, with short rows so that a block's edge is fine, and one of lazydata's own.
    lens = (20 + np.arange(60_000) * 7 % 41).astype(np.int32)
    np.save(folder / "big_ids.npy", (6 + np.arange(lens.sum()) % 251).astype(np.uint16))
    np.savez_compressed(folder / "big_idx.npz", lens=lens)
    (wiki := folder.parent / "wiki.jsonl").write_bytes(json_lines(documents(150, 0)))
    export_tokens(ld.source(str(wiki)), STORED / "tokenizers" / "wordpiece.json", folder / "store", words=str.split)

    for name in "big.arrows", "dictionary.arrows", "big.tfrecord", "big_ids.npy":
        (folder / "packed" / f"{name}.xz").write_bytes(lzma.compress((folder / name).read_bytes(), preset=2))
        (folder / name).unlink()


def store_missing_inputs():
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "stored")).mkdir()
        write_inputs(folder)
        for path in filter(Path.is_file, folder.rglob("*")):
            if not (target := STORED / path.relative_to(folder)).exists():
                target.parent.mkdir(exist_ok=True)
                target.write_bytes(path.read_bytes())


def ends(make):
    loader = make()
    return state_of(loader)["recipe"]["epochs"] is not None or hasattr(loader, "__len__")


def run_of(make, first=None):
    """An unbroken run of a new loader, with two stops on the way. A finite one is followed to its end."""
    counts = ENDLESS_LEGS
    if ends(make):
        total = sum(1 for _ in make())
        first = first or max(1, total // 5)
        counts = [first, total - first - max(1, total // 7), None]
    loader = make()
    return {"start": state_of(loader), "legs": legs(loader, counts)}


def order():
    return {name: run_of(make) for name, make in CASES.items()}


def ranks():
    jobs = {}
    for name, (case, _, topologies) in JOBS.items():
        make = CASES[case]
        runs = [run_of(partial(make, **options), first=5) for options in job_options(name)]
        merged, last = (ld.merge_states([run["legs"][leg]["state"] for run in runs]) for leg in (0, -1))
        count = None if ends(make) else 6
        later = [
            [legs(resumed(make, merged, **options), [count])[0] for options in job_options(name, topology)]
            for topology in topologies
        ]
        jobs[name] = {"ranks": runs, "merged": merged, "merged last": last, "resumed": later}
    return jobs


def epochs():
    def in_epoch(name):
        loader = CASES[name]()
        loader.set_epoch(3)
        return loader

    return {name: run_of(partial(in_epoch, name)) for name in ("files", "peer", "recipe-pairs")}


class Peer:
    """Speaks the wire by hand, and notes each call in `calls`."""

    def __init__(self, address, token, secret, calls):
        self._address, self._token, self._calls = address, token, calls
        self._identity = {"run": call(address, token, "hello", None)["reply"]["run"], "peer": secret * 32}

    def say(self, verb, **fields):
        request = self._identity | fields if fields else None
        answer = call(self._address, self._token, verb, request)
        self._calls.append({"verb": verb, "request": request, "answer": _steady(answer)})
        return answer

    def acquire(self, behind=None):
        return self.say("acquire", name="by hand", batch_size=4, behind=behind)["reply"]

    def fetch(self, grant, offset, batches):
        answer = self.say("fetch", lane=grant["lane"], fence=grant["fence"], offset=offset, batches=batches)
        return offset + sum(batch["rows"] for batch in answer["batches"])

    def report(self, grant, delivered, acknowledged, ending=None):
        report = {"delivered": delivered, "acknowledged": acknowledged, "cursor": None, "ending": ending}
        self.say("heartbeat", reports=[{"lane": grant["lane"], "fence": grant["fence"]} | report])


def _steady(value):
    if isinstance(value, dict):
        loose = ("error", "info", "items_per_second", "silent_seconds", "epochs", "slowest_lane")
        loose = loose if "slowest_lane" in value else loose[:4]  # The coverage is an estimate.
        return {name: "<any>" if name in loose else _steady(own) for name, own in value.items()}
    return [_steady(own) for own in value] if isinstance(value, list) else value


def write_ledger(ledger, name):
    with closing(sqlite3.connect(ledger)) as database:
        names = ("application_id", "user_version", "journal_mode")
        pragmas = [f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        (EXPECTED / f"ledger_{name}.sql").write_text("\n".join([*pragmas, *database.iterdump(), ""]), encoding="utf-8")


def _served_run(name, ledger):
    def token(*words):
        command = [*COMMAND, "token", *words, f"--ledger={ledger}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    run = {"token": token("add", "ada"), "revoked token": token("add", "bob"), "calls": [], "last calls": []}
    token("revoke", "bob")
    # The server is killed with lane 0 held, lane 1 given back part way, and lane 2 never used.
    with served(name, ledger) as address:
        peer = Peer(address, run["token"], "a", [])
        held, other = peer.acquire(), peer.acquire()
        peer.report(held, peer.fetch(held, 0, 20), 72)
        peer.report(other, peer.fetch(other, 0, 9), 28, "release")
    write_ledger(ledger, name)

    with served(name, ledger) as address:
        old, new = (Peer(address, run["token"], secret, run["calls"]) for secret in "ab")
        old.say("hello")
        old.say("status")
        old.report(held, 80, 76)
        offset = old.fetch(held, 80, 2)
        grants = [new.acquire(), new.acquire(behind=5), new.acquire(behind=500), new.acquire()]
        new.fetch(held, 80, 1)  # Another peer's lease is lost to this one.
        new.report(held, 80, 80)
        old.fetch(held, 0, 1)  # An error.
        for grant in grants[0], grants[2]:
            reached = new.fetch(grant, grant["offset"], 2)
            new.report(grant, reached, reached - 4, "release")
        if finite := RUNS[name][1] is None:
            offset = old.fetch(held, offset, 1000)
        old.report(held, offset, offset, "finish" if finite else "release")
        old.say("status")
        with ld.connect(address, 8, token=run["token"]) as loader:
            run |= {"digest": digest(islice(loader, RUNS[name][1])), "stats": sorted(loader.stats())}
            loader.acknowledge()
        if finite:
            Peer(address, run["token"], "c", run["last calls"]).acquire()
    return run


def service():
    with tempfile.TemporaryDirectory() as scratch:
        return {name: _served_run(name, Path(scratch, f"{name}.ledger")) for name in RUNS}


def surface():
    names = {}
    for module, members in NAMES.items():
        for member in members.split():
            name = f"{module}:{member.removesuffix('!')}"
            names[name] = None if member.endswith("!") else arguments(public(name))
    names["lazydata:Layout"] = [own for own in names["lazydata:Layout"] if own["name"] in LAYOUT_KEYWORDS]
    with CASES["recipe-pairs"]() as loader:
        next(iter(loader))
        stats = loader.stats()
    store = TokenStore(corpus() / "store" / "tokens_ids.npy")
    with tempfile.TemporaryDirectory() as scratch:
        dropped = export_tokens(rows("wiki.jsonl"), tokenizer("wordpiece"), scratch).dropped
    return {
        "names": names,
        "commands": {f"lazydata {command}".strip(): flags(command) for command in COMMANDS},
        "stats": sorted(stats),
        "stats of a source": sorted(stats["sources"]["wiki"]),
        "token store": [len(store), store.tokenizer_size, store.tokenizer_fingerprint, store[-1].tolist()],
        "dropped by the export": dropped,
    }


def as_text(value, depth):
    """JSON that takes a line for each value `depth` levels down, and for each state."""
    if not depth or not value or not isinstance(value, dict | list) or "checksum" in value or "count" in value:
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(as_text(own, depth - 1) for own in value) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {as_text(own, depth - 1)}" for name, own in value.items()) + "\n}"


def require_release(commit):
    if subprocess.run(["git", "diff", "--quiet", commit, "--", "."], cwd=Path(ld.__file__).parent).returncode:
        sys.exit(f"{Path(ld.__file__).parent} is not commit {commit}; see the top of this script")


def main():
    require_release(RELEASE)
    store_missing_inputs()
    for part, depth in (order, 3), (ranks, 5), (epochs, 3), (service, 3), (surface, 2):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            (EXPECTED / f"{part.__name__}.json").write_text(as_text(part(), depth) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
