"""A stand-in for raw web text: real text in pieces the size of pages, half of them spoiled to some degree.

The ways of spoiling are model-written. Their strengths vary evenly, so many pages lie near a threshold.
"""

import random
from pathlib import Path

MENU = "Home", "About us", "Contact", "Log in", "Next page »", "Share", "© 2020 All rights reserved", "Read more..."
NOTICES = (
    "This site uses cookies to improve your experience.",
    "Please enable JavaScript to see the comments.",
    "By going on you accept our Privacy Policy and Terms of Use.",
    "Lorem ipsum dolor sit amet, and so on.",
    "function show() { return false; }",
    "See https://example.org/a/b?c=1 or write to info@example.org for more.",
)


def real_pages(folders: list[Path], rng: random.Random) -> list[str]:
    import pyarrow.parquet as pq

    pages = []
    for text in (text for folder in folders for text in pq.read_table(folder)["text"].to_pylist()):
        lines, size, page = text.split("\n"), 0.0, []
        for number, line in enumerate(lines):
            size = size if page else rng.lognormvariate(7.6, 0.9)
            page.append(line)
            if (size := size - len(line)) <= 0 or number == len(lines) - 1:
                pages.append("\n".join(page))
                page = []
    return [page for page in pages if page.strip()]


def spoiled(page: str, rng: random.Random) -> str:
    lines, words, strength = page.split("\n"), page.split(), rng.random()
    some = max(round(strength * len(words) / 4), 1)

    def phrase(most: int) -> str:
        start = rng.randrange(len(words))
        return " ".join(words[start : start + rng.randint(1, most)])

    match rng.randrange(9):
        case 0:
            lines = [*rng.choices(MENU, k=some // 8 + 1), *lines, *rng.choices(MENU, k=some // 8)]
        case 1:
            lines += rng.choices(lines, k=round(strength * len(lines) / 2) + 1)
        case 2:
            lines.append(" ".join([phrase(12)] * (some // 5 + 2)))
        case 3:
            lines += [rng.choice(["• ", "- ", ""]) + phrase(5) for _ in range(some)]
        case 4:
            lines.append(" ".join(f"#{rng.choice(words)}" for _ in range(some)))
        case 5:
            lines += [f"{rng.randrange(9999):,} | {rng.random():.2f}% | ${rng.randrange(99)}" for _ in range(some // 5)]
        case 6:
            lines = [line[:-1] + rng.choice(["...", "…"]) if rng.random() < strength else line for line in lines]
        case 7:
            lines = [line + f"[{number}]" * (rng.random() < 0.3) for number, line in enumerate(lines)]
            lines.insert(rng.randrange(len(lines) + 1), rng.choice(NOTICES))
        case _:
            lines = [" ".join(words[: round(strength * 100) + 1])]
    return rng.choice(["\n", "\n", "\n\n"]).join(lines)


def web_pages(folders: list[Path], seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    pages = [spoiled(page, rng) if rng.random() < 0.5 else page for page in real_pages(folders, rng)]
    rng.shuffle(pages)
    return pages
