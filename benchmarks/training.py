"""Real tokens per second of training: a token budget beside dynamic padding and `group_by_length`."""

import csv
import gzip
import json
import time
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from harness import Figures, Meter, command_line, measure, report

BATCH_SIZE = 32
ENCODER = "google/bert_uncased_L-2_H-128_A-2"
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONTENDERS = "dynamic padding", "group_by_length", "lazydata"
COLUMNS = {
    "steps": ("Steps", "d"),
    "real_share": ("Real cells", ".1%"),
    "rate": ("Real tokens a second", ",.0f"),
    "ratio": ("Times dynamic padding", ".2f"),
    "accuracy": ("Accuracy", ".1%"),
}


class Work(NamedTuple):
    """A model and its data, both as lazydata's stream and as the lists that `datasets` is given."""

    model: Any
    collator: Any
    stream: Any
    instances: dict[str, list[Any]]
    held_out: Any
    settings: dict[str, Any]


def classification(options: Namespace, scratch: Path) -> Work:
    """Banking77, for a pretrained encoder."""
    import datasets
    import transformers

    import lazydata as ld

    def rows(split: str) -> list[dict[str, str]]:
        with (options.data / "classify" / f"banking77-{split}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def instances(split: str) -> dict[str, list[Any]]:
        texts, names = zip(*((row["text"], row["category"]) for row in rows(split)), strict=True)
        return {**tokenizer(list(texts)), "labels": list(map(labels.index, names))}

    labels = sorted({row["category"] for row in rows("train")})
    tokenizer = transformers.BertTokenizer.from_pretrained(ENCODER)
    model = transformers.BertForSequenceClassification.from_pretrained(ENCODER, num_labels=len(labels))
    task = ld.Classify(tokenizer, labels=labels, label="category")
    stream = ld.source(options.data / "classify" / "banking77-train.csv").build(task)
    collator, held_out = transformers.DataCollatorWithPadding(tokenizer), datasets.Dataset.from_dict(instances("test"))
    settings = {"num_train_epochs": options.epochs, "learning_rate": 5e-4}
    return Work(model, collator, stream, instances("train"), held_out, settings)


def chat(options: Namespace, scratch: Path) -> Work:
    """50 steps of GSM8K, which is as many as `group_by_length` sorts together, for a new Llama.

    Its vocabulary is small, so that the layers and not the output do most of the work, as in a large model.
    """
    import tokenizers
    import transformers

    import lazydata as ld

    with gzip.open(options.data / "chat" / "gsm8k_train.jsonl.gz") as file:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, file)]
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": answer}] for asked, answer in pairs]
    (scratch / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    backend = tokenizers.ByteLevelBPETokenizer()
    marks = ["<end>", "<user>", "<assistant>"]
    backend.train_from_iterator(map(" ".join, pairs), 2048, special_tokens=marks, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = TEMPLATE
    ids = tokenizer.apply_chat_template(chats)["input_ids"]
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), use_cache=False, **sizes))
    stream = ld.source(scratch / "chats.jsonl").build(ld.Chat(tokenizer, loss="all"))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return Work(model, collator, stream, {"input_ids": ids, "labels": ids}, None, {"max_steps": 50})


def train(meter: Meter, make: Any, contender: str, options: Namespace) -> Figures:
    """The clock runs from the first forward pass to the end of training, so no side pays for its preparation."""
    import datasets
    import transformers

    from lazydata.integrations.trainer import Trainer

    transformers.set_seed(options.seed)
    transformers.logging.set_verbosity_error()
    with TemporaryDirectory() as scratch:
        work, masks, starts = make(options, Path(scratch)), [], []

        def note(model: Any, arguments: Any, batch: dict[str, Any]) -> None:
            starts.append(time.perf_counter())
            masks.append(batch["attention_mask"])

        hook = work.model.register_forward_pre_hook(note, with_kwargs=True)
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="group_by_length" if contender == "group_by_length" else "random",
            warmup_steps=30,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            seed=options.seed,
            **work.settings,
        )
        if contender == "lazydata":  # A step has about as many real tokens as that of the others.
            lengths = list(map(len, work.instances["input_ids"]))
            budget = round(1.05 * BATCH_SIZE * sum(lengths) / len(lengths))
            trainer = Trainer(work.model, arguments, train_dataset=work.stream, max_tokens=budget)
        else:
            trainer = transformers.Trainer(
                work.model, arguments, work.collator, datasets.Dataset.from_dict(work.instances)
            )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        seconds, tokens = time.perf_counter() - starts[0], sum(int(mask.sum()) for mask in masks)
        hook.remove()
        figures = {"steps": len(masks), "real_share": tokens / sum(mask.numel() for mask in masks)}
        if work.held_out is not None:
            arguments.train_sampling_strategy = "random"
            found = transformers.Trainer(work.model, arguments, work.collator).predict(work.held_out)
            figures["accuracy"] = float((found.predictions.argmax(1) == found.label_ids).mean())
    return figures | {"rate": tokens / seconds}


def main() -> None:
    works = {"classification": classification, "chat": chat}
    parser = command_line(__doc__)
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    parser.add_argument("--epochs", type=int, default=10, help="of the classification")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    results = {}
    for name in options.works:
        runs = [measure(train, works[name], who, options) for who in CONTENDERS]
        for contender, run in zip(CONTENDERS, runs, strict=True):
            results[f"{name}, {contender}"] = run | {"ratio": run["rate"] / runs[0]["rate"]}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
