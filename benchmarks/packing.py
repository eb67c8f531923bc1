"""How full the rows of `Seq2Seq(pack=True)` are, against appending examples until one does not fit."""

from pathlib import Path
from typing import Any

from harness import Figures, Meter, command_line, measure, report

MAX_INPUT = 1024
MAX_TARGET = 256
BATCH_SIZE = 32

FILES = {"records": "tfrecord/generated/squad_t5.tfrecord", "text": "squad/dev-v1.1.json"}
COLUMNS = {
    "examples": ("Examples", ","),
    "packed_rows": ("Rows", ","),
    "input_fill": ("Inputs full", ".1%"),
    "target_fill": ("Targets full", ".1%"),
    "in_order_fill": ("In order", ".1%"),
    "unpacked_fill": ("Unpacked", ".1%"),
    "examples_per_cpu_second": ("Examples per CPU s", ",.0f"),
}


def prompted(rows: Any) -> Any:
    """SQuAD in T5's wording."""
    import pyarrow as pa
    import pyarrow.compute as pc

    question, context = (rows[name].cast(pa.string()) for name in ("question", "context"))
    inputs = pc.binary_join_element_wise("question:", question, "context:", context, " ")
    return pa.record_batch({"inputs": inputs, "targets": pc.list_element(rows["answers"].field("text"), 0)})


def rows_in_order(lengths: list[tuple[int, int]]) -> int:
    rows, input_room, target_room = 0, 0, 0
    for inputs, targets in lengths:
        if inputs > input_room or targets > target_room:
            rows, input_room, target_room = rows + 1, MAX_INPUT, MAX_TARGET
        input_room, target_room = input_room - inputs, target_room - targets
    return rows


def run(meter: Meter, file: Path, tokenizer: str) -> Figures:
    """One packed epoch, from the file to padded tensors. Every row counts, the last of each group too."""
    import lazydata as ld
    from lazydata.tasks.seq2seq import Seq2Seq

    rows = ld.source(file).map(prompted, batched="arrow") if file.suffix == ".json" else ld.source(file)

    def batches(pack: bool) -> Any:
        task = Seq2Seq(tokenizer, max_input=MAX_INPUT, max_target=MAX_TARGET, pack=pack)
        return rows.build(task).batches(BATCH_SIZE, epochs=1)

    def lengths(loader: Any) -> list[tuple[int, int]]:
        with loader:
            sides = ((batch["attention_mask"].sum(1), (batch["labels"] >= 0).sum(1)) for batch in loader)
            return [pair for inputs, targets in sides for pair in zip(inputs.tolist(), targets.tolist(), strict=True)]

    alone, loader = lengths(batches(False)), batches(True)
    meter.restart()
    packed = lengths(loader)
    input_rows = sum(inputs for inputs, _ in packed) / MAX_INPUT
    target_rows = sum(targets for _, targets in packed) / MAX_TARGET
    return {
        "examples": len(alone),
        "packed_rows": len(packed),
        "input_fill": input_rows / len(packed),
        "target_fill": target_rows / len(packed),
        "in_order_fill": max(input_rows, target_rows) / rows_in_order(alone),
        "unpacked_fill": max(input_rows, target_rows) / len(alone),
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    options = parser.parse_args()
    results = {}
    for name, path in FILES.items():
        if not (file := options.data / path).is_file():
            parser.error(f"{file} is missing; docs/performance.md describes the data folder")
        figures = measure(run, file, options.tokenizer, environment={"OMP_NUM_THREADS": "1"})
        results[name] = {**figures, "examples_per_cpu_second": figures["examples"] / figures["cpu_seconds"]}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
