"""Files for every task, made of XQuAD's German and Hindi, in formats on which the other benchmarks do not run."""

import json
import random
from pathlib import Path
from typing import Any

TAGS = ["O", "B-NAME"]
FILES = {"text": "text.csv", "qa": "qa.arrow", "pairs": "pairs.jsonl.zst", "chat": "chat.parquet"}
FILES |= {"preference": "preference.jsonl", "labelled": "labelled.csv.gz", "tagged": "tagged.jsonl.gz"}


def questions(data: Path) -> list[dict[str, Any]]:
    files = (data / "squad" / "xquad" / f"xquad.{code}.json" for code in ("de", "hi"))
    articles = (article for file in files for article in json.loads(file.read_bytes())["data"])
    paragraphs = (paragraph for article in articles for paragraph in article["paragraphs"])
    return [entry | {"context": paragraph["context"]} for paragraph in paragraphs for entry in paragraph["qas"]]


def _rows(entry: dict[str, Any], other: dict[str, Any]) -> dict[str, dict[str, Any]]:
    question, context, [answer] = entry["question"], entry["context"], entry["answers"]
    asked, words = {"role": "user", "content": question}, context.split()[:40]
    chosen, rejected = ({"role": "assistant", "content": own["context"]} for own in (entry, other))
    answers = {name: [value] for name, value in answer.items()}
    return {
        "text": {"text": f"{context}\n{other['context']}"},
        "qa": {"id": entry["id"], "question": question, "context": context, "answers": answers},
        "pairs": {"inputs": f"{question} {context}", "targets": answer["text"]},
        "chat": {"messages": [asked, chosen]},
        "preference": {"prompt": [asked], "chosen": [chosen], "rejected": [rejected]},
        "labelled": {"text": question, "label": len(answer["text"]) % 4},
        "tagged": {"tokens": words, "tags": [TAGS[word[0].isupper()] for word in words]},
    }


def columns_of(kind: str) -> list[str]:
    entry = {"id": "", "question": "", "context": "", "answers": [{"text": ""}]}
    return list(_rows(entry, entry)[kind])


def write_inputs(data: Path, folder: Path, count: int) -> None:
    """Write `count` rows of each kind, and a test set to exclude."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    rng, entries = random.Random(0), questions(data)
    halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    made = []
    for _ in range(count):
        entry, other = rng.sample(rng.choice(halves), 2)
        made.append(_rows(entry, other if other["context"] != entry["context"] else other | {"context": "Nein."}))
    for kind, name in FILES.items():
        rows, path = [row[kind] for row in made], folder / name
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5000)
            continue
        with pa.output_stream(path) as file:
            if ".csv" in name:
                pyarrow.csv.write_csv(pa.Table.from_pylist(rows), file)
            elif ".jsonl" in name:
                file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
            else:
                with pa.ipc.new_stream(file, (table := pa.Table.from_pylist(rows)).schema) as stream:
                    stream.write_table(table, max_chunksize=1000)
    tests = (json.dumps({"text": entry["context"]}) + "\n" for entry in entries[::100])
    (folder / "test.jsonl").write_text("".join(tests))
