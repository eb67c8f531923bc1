"""Fill Numba's cache by running every task and format on a few rows, and fail if a kernel was left out.

Kernels have no declared types, so calling them as lazydata does is the only way to compile the right versions.
"""

import json
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from numba.core.dispatcher import Dispatcher
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import lazydata as ld
from lazydata.service.handler import Settings
from lazydata.service.server import serving
from lazydata.sources.formats.tfrecord.writer import write_tfrecord

TEXT = "The river rises in June. Dr. Sen rows to the market! নদীর জল বাড়ে। Who comes back? Nobody knows. " * 4
SPECIALS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask", "eos")}


def tokenizer_of_each_kind() -> list[Any]:
    options = {"special_tokens": list(SPECIALS.values()), "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    fallbacks = options | {"special_tokens": [*SPECIALS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]}
    kinds = [
        (models.WordPiece(unk_token="[UNK]"), pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer(**options)),
        (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer(unk_token="[UNK]", **options)),
        (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer(initial_alphabet=alphabet, **options)),
        (models.BPE(byte_fallback=True), pre_tokenizers.Metaspace(split=False), trainers.BpeTrainer(**fallbacks)),
    ]
    trained = []
    for model, splitter, trainer in kinds:
        backend = Tokenizer(model)
        backend.pre_tokenizer = splitter
        if isinstance(model, models.WordPiece):
            backend.normalizer = normalizers.BertNormalizer()
        backend.train_from_iterator(TEXT.split(), trainer)  # So that no merge joins words.
        backend.add_special_tokens([f"<extra_id_{number}>" for number in range(30)])
        ids = backend.get_vocab()
        backend.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
        trained.append(PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS))
    return trained


def drain(stream: ld.Stream) -> None:
    with stream.batches(4, epochs=1, lanes=2) as loader:
        list(loader)


def run_tasks(folder: Path) -> None:
    row = {"text": TEXT, "context": TEXT, "question": "When?", "inputs": "Who comes back?", "targets": "Nobody."}
    row |= {"tokens": ["Dr.", "Sen"], "tags": ["O", "B-PER"]}
    answers = {"text": ["June"], "answer_start": [TEXT.index("June")]}
    table = pa.Table.from_pylist([{"id": str(index), "answers": answers, **row} for index in range(16)])
    pq.write_table(table, folder / "rows.parquet")
    rows = ld.source(folder / "rows.parquet")
    drain(rows.holdout(0.5, key="id")[0])
    rows.normalize().clean("fineweb").exclude(rows).batches(4).close()
    for tokenizer in tokenizer_of_each_kind():
        ld.Encoder(tokenizer).encode([TEXT])
        for task in (
            ld.SOP(tokenizer, max_length=64),
            ld.SOP(tokenizer, max_length=64, mask=0),
            ld.MLM(tokenizer, max_length=64),
            ld.QA(tokenizer),
            ld.QA(tokenizer, features=True, evaluation=True),
            ld.Seq2Seq(tokenizer),
            ld.Seq2Seq(tokenizer, pack=True),
            ld.Causal(tokenizer, max_length=64),
            ld.Causal(tokenizer, max_length=64, packing="best_fit", isolate=True),
            ld.Causal(tokenizer, max_length=64, fim=0.5, fim_tokens=["[MASK]", "[CLS]", "[SEP]"]),
            ld.Tag(tokenizer, labels=["O", "B-PER"]),
            ld.Spans(tokenizer, max_input=64),
        ):
            drain(rows.build(task).shuffle(8))
        (folder / "ids.bin").write_bytes(bytes([9, 0]) * 100)
        drain(ld.source(folder / "ids.bin", dtype="uint16").build(ld.Causal(tokenizer, max_length=64)))
        rows.build(ld.MLM(tokenizer, max_length=64)).batches(max_tokens=256, source_ids=True).close()


def run_service(folder: Path) -> None:
    """Arrays that came over the network are read-only, which to Numba is another type."""
    tokenizer_of_each_kind()[0].save_pretrained(folder / "tokenizer")
    for task in "sop", "mlm", "qa", "seq2seq", "causal", "spans":
        recipe = folder / f"{task}.yaml"
        recipe.write_text(f"sources: {{rows: {{path: rows.parquet}}}}\ntask: {{name: {task}, tokenizer: ./tokenizer}}")
        server = serving(recipe, recipe.with_suffix(".ledger"), Settings(lanes=1, epochs=1))
        with server as (address, _), ld.connect(address, 4) as loader:
            list(loader)


def run_tfrecord(folder: Path) -> None:
    long_text = TEXT * 2000  # Makes several blocks, so that a lane has to search for its first record.
    columns = {"text": [long_text] * 16, "ids": [[1, 300]] * 16, "weights": [[0.5]] * 16}
    write_tfrecord(folder / "rows.tfrecord", [pa.record_batch(columns)])
    drain(ld.source(folder / "rows.tfrecord"))


def run_parquet(folder: Path) -> None:
    pq.write_table(pa.table({"id": range(1024)}), folder / "groups.parquet", row_group_size=1)  # A large footer.
    drain(ld.source(folder / "groups.parquet"))


def run_text_formats(folder: Path) -> None:
    row = json.dumps({"text": TEXT, "lists": [[]] * 200})  # Enough brackets to have its nesting measured.
    contents = {
        "rows.csv": "id,text\n" + f'1,"{TEXT}"\n' * 20_000,  # Several blocks, so that a lane has to find its first row.
        "lines.csv": "id,text\n" + f'1,"{TEXT}\n{TEXT}"\n' * 20,  # Quoted line breaks, which may be stray quotes.
        "rows.txt": f"{TEXT}\n" * 4,
        "rows.conll": "Sen B-PER\nrows O\n\n" * 4,
        "rows.json": f"[\n{row},\n{row}\n]",
        "rows.jsonl": f"{row}\n" * 4,
        "texts.jsonl": (json.dumps({"text": TEXT}) + "\n") * 400,  # Only strings, which the scanner reads alone.
        "mixed.jsonl": (json.dumps({"mixed": [1, TEXT]}) + "\n") * 400,  # A column that is kept as JSON text.
    }
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
        drain(ld.source(folder / name).shuffle(8))


def kernels() -> set[Dispatcher]:
    names = (module.name for module in pkgutil.walk_packages(ld.__path__, "lazydata."))
    # The integrations need packages that the image lacks.
    modules = (import_module(name) for name in names if name.split(".")[1] != "integrations")
    return {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}


def is_cached(kernel: Dispatcher) -> bool:
    module = kernel.__module__.rpartition(".")[2]
    return any(Path(kernel.stats.cache_path).glob(f"{module}.{kernel.__name__}-*.nbc"))


def main() -> None:
    with TemporaryDirectory() as folder:
        run_tasks(Path(folder))
        run_service(Path(folder))
        run_tfrecord(Path(folder))
        run_parquet(Path(folder))
        run_text_formats(Path(folder))
    found = kernels()
    if missing := sorted(f"{kernel.__module__}.{kernel.__name__}" for kernel in found if not is_cached(kernel)):
        sys.exit(f"nothing here calls {', '.join(missing)}; add a case to {Path(__file__).name}")
    print(f"{len(found)} kernels are cached; this run compiled {sum(bool(k.stats.cache_misses) for k in found)}")


if __name__ == "__main__":
    main()
