"""Sentence boundary F1 of `sentences="auto"` and `"bnlp"` on NTREX-128, which has about one sentence a line."""

import os
from itertools import accumulate, groupby
from pathlib import Path

import pyarrow as pa

from harness import command_line, report
from lazydata.text.sentences import splitter

LANGUAGES = {
    "Bengali": ("newstest2019-ref.ben.txt", " "),
    "Hindi": ("newstest2019-ref.hin.txt", " "),
    "English": ("newstest2019-src.eng.txt", " "),
    "Chinese": ("newstest2019-ref.zho-CN.txt", ""),
}


def read_documents(folder: Path, language: str) -> tuple[pa.Array, set[int]]:
    """The documents, each with its lines joined, and the byte positions of the line ends inside them."""
    name, joint = LANGUAGES[language]
    ids = (folder / "DOCUMENT_IDS.tsv").read_text(encoding="utf-8").split()
    lines = (folder / name).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    texts, ends, start = [], set(), 0
    for _, rows in groupby(zip(ids, lines, strict=True), key=lambda row: row[0]):
        sentences = [line.strip() for _, line in rows if line.strip()]
        sizes = accumulate(len((sentence + joint).encode()) for sentence in sentences[:-1])
        ends.update(start + size - len(joint) for size in sizes)
        texts.append(joint.join(sentences))
        start += len(texts[-1].encode())
    return pa.array(texts), ends


def score(folder: Path, language: str, sentences: str) -> dict[str, float]:
    """Precision, recall and F1. A boundary counts only at exactly the right byte."""
    texts, expected = read_documents(folder, language)
    found = set(splitter(sentences)(texts).tolist())
    hits = len(found & expected)
    return {
        "precision": hits / max(len(found), 1),
        "recall": hits / len(expected),
        "f1": 2 * hits / (len(found) + len(expected)),
    }


def main() -> None:
    parser = command_line(__doc__)
    options = parser.parse_args()
    if not (options.data / "sentences").is_dir():
        parser.error(f"{options.data / 'sentences'} is missing; docs/performance.md describes the data folder")
    if (options.data / "nltk").is_dir():
        os.environ["NLTK_DATA"] = str(options.data / "nltk")
    scores = {
        f"{language}, {sentences}": score(options.data / "sentences", language, sentences)
        for language in LANGUAGES
        for sentences in ("auto", "bnlp")
    }
    columns = {"precision": ("Precision", ".3f"), "recall": ("Recall", ".3f"), "f1": ("F1", ".3f")}
    report(scores, columns, as_json=options.json)


if __name__ == "__main__":
    main()
