"""The files that the pins read. A state holds each file's size, so every byte here must stay as it is.

Plain files are generated. Those whose bytes depend on a library's version are kept in `stored/`, the large ones
packed with xz.
"""

import atexit
import json
import lzma
import random
import shutil
import struct
import tempfile
import zlib
from functools import cache
from pathlib import Path

STORED = Path(__file__).with_name("stored")
BIG_ROWS = 9000  # Of about 1 kB, which makes three blocks of 4 MB.

_LATIN = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]
_BENGALI = [consonant + vowel for consonant in "কগতনবমরলস" for vowel in "ািুে"]
# Sorting these by base name, by parts, by number or without case gives another order than sorting their paths.
_NAMES = ["B", "a-b", "a/z", "a0", "b/a", "c10", "c9", "é"]


class Dice:
    """Uses only `random()`, the one method whose values Python promises to keep."""

    def __init__(self, seed):
        self._random = random.Random(seed).random

    def between(self, low, high):
        return low + int(self._random() * (high - low + 1))

    def pick(self, choices):
        return choices[self.between(0, len(choices) - 1)]

    def words(self, count, syllables=_LATIN):
        return " ".join("".join(self.pick(syllables) for _ in range(self.between(1, 3))) for _ in range(count))

    def document(self):
        """Sentences from one word to far more than an instance holds, with all sorts of ends and gaps."""
        syllables, stop = self.pick([(_LATIN, "."), (_LATIN, "."), (_BENGALI, "।")])
        text = ""
        for _ in range(self.between(1, 14)):
            sentence = self.words(self.between(1, self.pick([4, 8, 8, 12, 20, 60])), syllables).capitalize()
            sentence += self.pick([""] * 20 + [" 中文字文中", " " + "ba" * 70, ", 12.5"])
            text += sentence + self.pick([stop] * 8 + ["?", "!", '."', '?!")', '?!?!")'])
            text += self.pick([" "] * 6 + ["\n", "\n\n", "  ", " \n" * 6])
        return self.pick([text, text.rstrip(), text.rstrip(), " " + text + self.words(3, syllables)])


def documents(count, first):
    dice = Dice(first)
    odd = {7: None, 11: "", 13: " \n", 17: "Ba de.</s>"}
    return [{"id": first + i, "text": odd[i % 50] if i % 50 in odd else dice.document()} for i in range(count)]


def big_rows(count=BIG_ROWS):
    """Rows of uneven length that compress well."""
    return [{"id": i, "text": f"row {i} " + "lorem ipsum " * (60 + i * 7 % 45) + "end"} for i in range(count)]


def small_rows(count, first=0):
    return [{"id": i, "text": f"row {i}"} for i in range(first, first + count)]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _gzip(data):
    """Gzip that stores and does not compress, since versions of zlib compress differently."""
    parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    body = b"".join(struct.pack("<BHH", 0, len(part), len(part) ^ 0xFFFF) + part for part in parts)
    end = struct.pack("<BHHII", 1, 0, 0xFFFF, zlib.crc32(data), len(data))
    return b"\x1f\x8b\x08\0\0\0\0\0\0\xff" + body + end


def _squad():
    """1,400 questions, some unanswerable, some with a misplaced answer."""
    dice, articles = Dice(1), []
    for article in range(35):
        paragraphs = []
        for paragraph in range(8):
            context, questions = dice.words(dice.between(10, 70)) + ".", []
            for question in range(5):
                words = context.split()
                first = dice.between(0, len(words) - 3)
                start = sum(len(word) + 1 for word in words[:first]) + dice.pick([0] * 15 + [2])
                answer = {"text": " ".join(words[first : first + dice.between(1, 3)]), "answer_start": start}
                questions.append(
                    {
                        "id": f"{article}-{paragraph}-{question}",
                        "question": dice.words(dice.between(2, 9)) + "?",
                        "answers": dice.pick([[answer]] * 9 + [[]]),
                    }
                )
            paragraphs.append({"context": context, "qas": questions})
        articles.append({"title": f"Article {article}", "paragraphs": paragraphs})
    return json.dumps({"version": "v2.0", "data": articles}).encode()


def _generated():
    rows, dice = big_rows(), Dice(2)
    yield "big.jsonl", (lines := json_lines(rows))
    yield "big.jsonl.gz", _gzip(json_lines(rows[:5000]))
    yield "big.json", json.dumps(rows[:5000]).encode()
    quoted = (f'{row["id"]},"{row["text"]}"'.replace("m e", 'm,\n""e""').replace(" l", "\nl", 9) for row in rows)
    yield "big.csv", "\r\n".join(["id,text", *quoted, ""]).encode()
    yield "big.tsv", "".join(["id\ttext\n", *(f"{row['id']}\t{row['text']}\n" for row in rows)]).encode()
    yield "big.txt", "".join(row["text"] + ("\n" if row["id"] % 3 else "\n\n") for row in rows).encode()
    yield "latin1.txt", "".join(row["text"] + " é\n" for row in rows[:5000]).encode("latin-1")
    yield "field.json", json.dumps({"name": "rows", "rows": small_rows(300)}, indent=1).encode()
    yield "squad.json", _squad()
    yield "wiki.jsonl", json_lines(documents(150, 0))
    for number in range(12):
        yield f"web/{number:02}.jsonl", json_lines(documents(10 + number, 1000 + 100 * number))
        yield f"texts/{number:02}.txt", f"{dice.words(9)}\n\n{dice.words(5)}\r\n".encode()
    for number, name in enumerate(_NAMES):
        yield f"names/{name}.jsonl", json_lines(small_rows(9, 10 * number))
    examples = [(dice.words(dice.between(0, 16)), dice.words(dice.between(0, 7))) for _ in range(4500)]
    yield "examples.jsonl", json_lines({"id": i, "inputs": a, "targets": b} for i, (a, b) in enumerate(examples))
    long_words = (" ".join("ba" * dice.between(1, 45) for _ in range(dice.between(1, 5))) + "." for _ in range(400))
    yield "long-words.txt", "\n".join(long_words).encode()

    yield "damaged/bad-lines.jsonl", lines[:5_000_000].replace(b'77, "text"', b"77, text")
    yield "damaged/cut.jsonl.gz", _gzip(json_lines(rows[:2000]))[:1_500_000]
    yield "damaged/not-utf8.jsonl", json_lines(small_rows(200)).replace(b"row 15", b"row \xff")
    yield "damaged/pointer.jsonl", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
    yield "damaged/sound.jsonl", json_lines(small_rows(200, 10_000))


@cache
def corpus():
    """A folder with all the files, made once in each process."""
    folder = Path(tempfile.mkdtemp(prefix="lazydata-golden-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    for packed in (folder / "packed").iterdir():
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    for name, data in _generated():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
