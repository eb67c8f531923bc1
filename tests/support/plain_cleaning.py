"""The cleaning rules in plain Python, for words that are found as IndicNLP finds them."""

import re
import string
from collections import Counter

MARKS = re.escape(string.punctuation.replace("\\", "") + "।॥")
PUNCTUATION = set(string.punctuation + "।॥…’“”—–" + "".join(map(chr, [*range(9), *range(11, 32), *range(127, 160)])))


def words_of(text):
    spaced = re.sub("[ \t]+", " ", re.sub(f"([{MARKS}])", r" \1 ", text))
    joined = re.sub("(?<=[0-9]) ([,.:/]) (?=[0-9])", r"\1", spaced)
    return [word.strip() for word in joined.split(" ") if word.strip()]


def repeats(parts):
    later = [part for part, count in Counter(parts).items() for _ in range(count - 1)]
    return len(later), sum(map(len, later))


def later_copies(words, size):
    seen, characters, at = set(), 0, 0
    while at + size <= len(words):
        run = tuple(words[at : at + size])
        characters, at = (characters + len("".join(run)), at + size) if run in seen else (characters, at + 1)
        seen.add(run)
    return characters


def measures_of(text, stop_words):
    words, all_lines = words_of(text), text.splitlines()
    count, proper = len(words) or 1, [word for word in words if set(word) - PUNCTUATION]
    lines, paragraphs = re.split("\n+", text), re.split("\n\n+", text.strip())
    filled = [line for line in text.split("\n") if line.strip()]
    found = {
        "words": len(proper),
        "word_length": len("".join(proper)) / (len(proper) or 1),
        "letter_words": sum(any(map(str.isalpha, word)) for word in words) / count,
        "stop_words": len(set(words) & set(stop_words)),
        "hashes": text.count("#") / count,
        "ellipses": (text.count("...") + text.count("…")) / count,
        "newlines": text.count("\n") / count,
        "bullet_lines": sum(line.strip().startswith(("•", "-")) for line in all_lines) / len(all_lines),
        "ellipsis_lines": sum(line.strip().endswith(("...", "…")) for line in all_lines) / len(all_lines),
        "duplicate_lines": repeats(lines)[0] / len(lines),
        "duplicate_line_chars": repeats(lines)[1] / len(text),
        "duplicate_paragraphs": repeats(paragraphs)[0] / len(paragraphs),
        "duplicate_paragraph_chars": repeats(paragraphs)[1] / len(text),
        "punctuated_lines": sum(line[-1] in ".?!।॥" for line in filled) / (len(filled) or 1),
        "short_lines": sum(len(line) <= 30 for line in filled) / (len(filled) or 1),
        "repeated_chars": repeats(filled)[1] / (len(text.replace("\n", "")) or 1),
    }
    for size in 2, 3, 4:
        runs = Counter(tuple(words[at : at + size]) for at in range(len(words) - size + 1)).most_common(1)
        found[f"top_{size}grams"] = sum(len(" ".join(run)) * copies for run, copies in runs) / len(text)
    return found | {f"duplicate_{size}grams": later_copies(words, size) / len(text) for size in range(5, 11)}


def c4_lines(text):
    """The lines that C4 keeps, or None if it drops the text for one of them."""
    kept = []
    for line in map(str.strip, text.splitlines()):
        words, line = line.split(), re.sub(r"\[\d*]|\[edit]|\[citation needed]", "", line)
        if len(words) < 3 or max(map(len, words)) > 1000 or not line.endswith(tuple(".?!\"'")) or line.endswith("..."):
            continue
        lower = line.lower()
        if "lorem ipsum" in lower or ("{" in line and "javascript" not in lower):
            return None
        if not re.search("javascript|terms of use|(privacy|cookie) policy|uses? cookies|use of cookies", lower):
            kept.append(line)
    return "\n".join(kept).strip()
