"""The jobs to measure: what every contender is asked to do."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sop import BATCH_SIZE, LENGTH, WEIGHTS

HEADLINE = "sop-sahajbert"
LONG, LONG_GZIP = "long-parquet", "long-gzip"
PARQUET, GZIP = "parquet", "jsonl.gz"
QA_OVERLAP = 128


class Corpus(NamedTuple):
    location: str
    config: str | None = None
    split: str = "train"
    column: str = "text"
    weight: float = 1.0


@dataclass(frozen=True)
class Work:
    task: str
    tokenizer: str
    corpora: tuple[Corpus, ...]
    length: int = LENGTH
    batch_size: int = BATCH_SIZE
    copies: int = 1  # The corpus is stored this many times, to make a long run.
    format: str = PARQUET
    # `comparison.staging.stage` sets the rest.
    folder: Path = field(default_factory=Path)  # Holds tokenizer.json, ids.npy, bounds.npy and all the files in `flat`.
    tokens: int = 0
    rows: int = 0
    megabytes: float = 0.0
    model: str = ""
    end_id: int | None = None

    @property
    def columns(self) -> list[str]:
        return ["question", "context", "answers"] if self.task == "qa" else ["text"]

    @property
    def files(self) -> list[str]:
        return [str(file) for corpus in self.corpora for file in sorted(Path(corpus.location).glob(f"*.{self.format}"))]


def standard_works(data: Path | None) -> dict[str, Work]:
    """Return the works on the data folder of docs/performance.md, or without one on the Hub."""

    def corpus(path: str, *on_hub: str, weight: float = 1.0) -> Corpus:
        return (Corpus(str(data / path)) if data else Corpus(*on_hub))._replace(weight=weight)

    bengali = (
        corpus("bn/wikipedia", "wikimedia/wikipedia", "20231101.bn", weight=WEIGHTS["wikipedia"]),
        corpus("bn/prose", "HuggingFaceFW/fineweb-2", "ben_Beng", weight=WEIGHTS["prose"]),
    )
    english = corpus("en/wikipedia", "wikimedia/wikipedia", "20231101.en")
    chinese = corpus("zh/medical.jsonl.gz", "wikimedia/wikipedia", "20231101.zh")
    squad = corpus("squad/dev-v1.1.json", "rajpurkar/squad", "plain_text", "validation")
    causal = Work("causal", "openai-community/gpt2", (english,), length=1024, batch_size=16)
    long = replace(causal, batch_size=32, copies=16)
    return {
        HEADLINE: Work("sop", str(data / "tokenizers" / "sahajbert") if data else "neuropark/sahajBERT", bengali),
        "sop-mbert": Work("sop", "google-bert/bert-base-multilingual-cased", bengali),
        "causal-gpt2": causal,
        "mlm-chinese": Work("mlm", "google-bert/bert-base-chinese", (chinese,)),
        "qa-squad": Work("qa", "distilbert/distilbert-base-cased-distilled-squad", (squad,), length=384),
        LONG: long,
        LONG_GZIP: replace(long, format=GZIP),
    }
