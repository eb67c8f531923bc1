"""`.clean` beside datatrove: speed and verdicts. Also `.exclude`, `.normalize`, and what they cost a whole job."""

import gzip
import json
import random
import unicodedata
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, median_run, report
from web_pages import web_pages

FOLDERS = {"bn": ["bn/wikipedia", "bn/prose"], "en": ["en/wikipedia"]}
CASES = ("fineweb", "bn"), ("fineweb", "en"), ("gopher", "en"), ("c4", "en")
QUESTIONS, PLANTED = 100_000, 500
COLUMNS = {
    "megabytes_per_cpu_second": ("MB per CPU s", ",.2f"),
    "ratio": ("Ratio", ",.2f"),
    "kept": ("Kept", ".1%"),
    "same_verdict": ("Same verdict", ".2%"),
    "same_rule": ("Same rule", ".2%"),
    "same_text": ("Same text", ".2%"),
    "missed": ("Missed", ","),
    "peak_memory_mb": ("Memory, MB", ",.0f"),
}
_RULE_NAMES = {
    "dup_para_frac": "max_duplicate_paragraphs",
    "dup_para_char_frac": "max_duplicate_paragraph_chars",
    "dup_line_frac": "max_duplicate_lines",
    "dup_line_char_frac": "max_duplicate_line_chars",
    **{f"top_{size}_gram": f"max_top_{size}grams" for size in range(2, 5)},
    **{f"duplicated_{size}_n_grams": f"max_duplicate_{size}grams" for size in range(5, 11)},
    "gopher_short_doc": "min_words",
    "gopher_long_doc": "max_words",
    "gopher_too_many_hashes": "max_hashes",
    "gopher_below_avg_threshold": "min_word_length",
    "gopher_above_avg_threshold": "max_word_length",
    "gopher_too_many_ellipsis": "max_ellipses",
    "gopher_too_many_bullets": "max_bullet_lines",
    "gopher_too_many_end_ellipsis": "max_ellipsis_lines",
    "gopher_below_alpha_threshold": "min_letter_words",
    "gopher_enough_stop_words": "min_stop_words",
    "line_punct_ratio": "min_punctuated_lines",
    "short_line_ratio": "max_short_lines",
    "char_dup_ratio": "max_repeated_chars",
    "list_ratio": "max_newlines",
    "lorem_ipsum": "max_lorem_ipsum",
    "curly_bracket": "max_curly_brackets",
    "too_few_sentences": "min_sentences",
}


def write_texts(path: Path, texts: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), path, row_group_size=1000)


def read_texts(path: Path) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.read_table(path)["text"].cast(pa.large_string()).combine_chunks()


def datatrove_filters(preset: str, language: str) -> list[Any]:
    """The filters as the pipelines of FineWeb and FineWeb-2 set them up."""
    from datatrove.pipeline import filters

    repetition, quality = filters.GopherRepetitionFilter, filters.GopherQualityFilter
    if preset == "c4":
        return [filters.C4QualityFilter()]
    if preset == "gopher":
        return [repetition(), quality()]
    if language == "en":
        lines = filters.C4QualityFilter(filter_no_terminal_punct=False)
        return [repetition(), quality(), lines, filters.FineWebQualityFilter()]
    runs = list(enumerate((0.177, 0.158, 0.147, 0.118, 0.108, 0.099, 0.09, 0.082, 0.073), 2))
    stop_words = ["এবং", "ও", "হ\u09af\u09bc", "করে", "একটি", "তিনি", "করা", "থেকে"]
    lines = {"short_line_thr": 999, "char_duplicates_ratio": 0.1, "line_punct_thr": 0.125, "new_line_ratio": 0.171}
    return [
        repetition(0.203, 0, 0, 0, runs[:3], runs[3:], language="ben_Beng"),
        filters.FineWebQualityFilter(**lines, language="ben_Beng"),
        quality(max_avg_word_length=24, stop_words=stop_words, language="ben_Beng"),
    ]


def with_datatrove(meter: Meter, path: Path, preset: str, language: str) -> Figures:
    """Only the filters are timed, on documents that are in memory, after the tokenizer has loaded."""
    from datatrove.data import Document

    filters, texts = datatrove_filters(preset, language), read_texts(path).to_pylist()

    def verdict(text: str) -> tuple[str | None, str | None]:
        document = Document(text, "")
        for step in filters:
            if (result := step.filter(document)) is not True:
                return _RULE_NAMES.get(result[1], result[1]), None
        return None, document.text

    verdict(texts[0])
    meter.restart()
    return {"verdicts": list(map(verdict, texts))}


def with_lazydata(meter: Meter, path: Path, preset: str, language: str, times: int) -> Figures:
    """The rules alone, as for datatrove. They get about a megabyte at a time, as in a stream."""
    from lazydata.text.cleaning.rules import Rules

    rules, texts = Rules.checked(preset, language, {}), read_texts(path)
    rules.judge(texts[:1])
    meter.restart()
    for _ in range(times):
        results = [rules.judge(texts[start : start + 256]) for start in range(0, len(texts), 256)]
    seconds, names = meter.cpu_seconds / times, [*rules.thresholds, None]
    pairs = (pair for result in results for pair in zip(result.faults, result.texts.to_pylist(), strict=True))
    return {"cpu_seconds": seconds, "verdicts": [(names[fault], text if fault < 0 else None) for fault, text in pairs]}


def compared(path: Path, megabytes: float, preset: str, language: str) -> dict[str, Figures]:
    theirs, ours = measure(with_datatrove, path, preset, language), measure(with_lazydata, path, preset, language, 5)
    pairs = list(zip(theirs.pop("verdicts"), ours.pop("verdicts"), strict=True))
    for side, figures in enumerate([theirs, ours]):
        figures["megabytes_per_cpu_second"] = megabytes / figures["cpu_seconds"]
        figures["kept"] = sum(pair[side][0] is None for pair in pairs) / len(pairs)
        del figures["peak_memory_mb"]
    differing = Counter(first[0] or second[0] for first, second in pairs if (first[0] is None) != (second[0] is None))
    both_keep = [first == second for first, second in pairs if first[0] is second[0] is None]
    ours |= {
        "ratio": theirs["cpu_seconds"] / ours["cpu_seconds"],
        "documents": len(pairs),
        "same_verdict": 1 - differing.total() / len(pairs),
        "same_rule": sum(first[0] == second[0] for first, second in pairs) / len(pairs),
        "same_text": sum(both_keep) / len(both_keep),
        "differing_by_rule": dict(differing.most_common()),
    }
    return {f"{preset}, {language}: datatrove": theirs, f"{preset}, {language}: lazydata": ours}


def plant_questions(data: Path, folder: Path, language: str, pages: list[str]) -> set[int]:
    """Write a test set, and the pages with some of its questions in them, in other case and punctuation.

    Those are real ones. To reach 100,000, the others have the words of real questions in a new order.
    """
    rng = random.Random(0)
    if language == "en":
        lines = gzip.decompress((data / "chat" / "gsm8k_train.jsonl.gz").read_bytes()).splitlines()
        questions = [json.loads(line)["question"] for line in lines]
        squad = json.loads((data / "squad" / "dev-v1.1.json").read_bytes())["data"]
    else:
        questions, squad = [], json.loads((data / "squad" / "tydiqa-goldp-dev-bengali.json").read_bytes())["data"]
    asked = (entry["question"] for article in squad for part in article["paragraphs"] for entry in part["qas"])
    questions += [question for question in asked if len(question.split()) > 4]
    others = [" ".join(rng.sample(words, len(words))) for words in map(str.split, rng.choices(questions, k=QUESTIONS))]
    write_texts(folder / "questions.parquet", (questions + others)[:QUESTIONS])
    pages, planted = list(pages), set(rng.sample(range(len(pages)), PLANTED))
    for number in planted:
        question, filler = rng.choice(questions), rng.choice(["", " "])
        question = "".join(filler if unicodedata.category(mark)[0] == "P" else mark for mark in question)
        first, _, rest = pages[number].partition(" ")
        pages[number] = f"{first} {rng.choice([str.upper, str.lower])(question).replace(' ', ', ', 2)}! {rest}"
    write_texts(folder / "planted.parquet", pages)
    return planted


def in_stream(meter: Meter, folder: Path, language: str, step: str, tokenizer: str | None, epochs: int) -> Figures:
    """Rows, or with a tokenizer causal batches, from the file. `step_seconds` are those of the step alone."""
    import lazydata as ld

    rows = ld.source(folder / "planted.parquet")
    if step == "clean":
        rows = rows.clean("fineweb", language=language)
    elif step == "exclude":
        rows = rows.exclude(ld.source(folder / "questions.parquet"))
    elif step == "normalize":
        rows = rows.normalize("NFC")
    stream = rows.build(ld.Causal(tokenizer)).shuffle() if tokenizer else rows.remove_columns("text")
    loader, seen = stream.batches(32 if tokenizer else 1024, epochs=epochs, threads=1), set()
    set_up = meter.cpu_seconds
    meter.restart()
    for batch in loader:
        seen.update(() if tokenizer else batch["id"].tolist())
    return {"set_up_seconds": set_up, "step_seconds": loader.stats()["stage_seconds"].get(step), "seen": seen}


def steps_in_streams(data: Path, folder: Path, language: str, pages: list[str], tokenizer: str) -> dict[str, Figures]:
    planted, epochs = plant_questions(data, folder, language, pages), 4
    megabytes, results = epochs * read_texts(folder / "planted.parquet").nbytes / 1e6, {}

    def run(step: str, tokenizer: str | None) -> Figures:
        arguments = folder, language, step, tokenizer, epochs
        return median_run([measure(in_stream, *arguments, imports=["torch", "lazydata.stream"]) for _ in range(3)])

    for step in "clean", "exclude", "normalize":
        figures = results[f"{language}: .{step} alone"] = run(step, None)
        seen = figures.pop("seen")
        figures |= {"megabytes_per_cpu_second": megabytes / figures["step_seconds"], "kept": len(seen) / len(pages)}
        figures["ratio"] = results[f"{language}: .clean alone"]["step_seconds"] / figures["step_seconds"]
        figures |= {"missed": len(seen & planted)} if step == "exclude" else {}
    for step in "no step", "clean", "exclude":
        figures = results[f"{language}: causal job, {step}"] = run(step, tokenizer)
        del figures["seen"]
        figures["megabytes_per_cpu_second"] = megabytes / figures["cpu_seconds"]
        figures["ratio"] = results[f"{language}: causal job, no step"]["cpu_seconds"] / figures["cpu_seconds"]
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--pages", type=int, default=3000, help="pages that datatrove gets in each case")
    parser.add_argument("--seed", type=int, default=0, help="decides how the pages are cut and spoiled")
    parser.add_argument("--only", choices=["rules", "streams"], help="run one half")
    options, results = parser.parse_args(), {}
    pages = {code: web_pages([options.data / name for name in names], options.seed) for code, names in FOLDERS.items()}
    tokenizers = {"bn": str(options.data / "tokenizers" / "sahajbert"), "en": "openai-community/gpt2"}
    with TemporaryDirectory() as name:
        folder = Path(name)
        for preset, language in CASES if options.only != "streams" else ():
            write_texts(folder / "pages.parquet", texts := pages[language][: options.pages])
            megabytes = sum(len(text.encode()) for text in texts) / 1e6
            results |= compared(folder / "pages.parquet", megabytes, preset, language)
        for language in FOLDERS if options.only != "rules" else ():
            results |= steps_in_streams(options.data, folder, language, pages[language], tokenizers[language])
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
