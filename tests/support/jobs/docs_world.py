"""Runs the manual's Python, page by page, among small stand-ins for the files, tokenizers and models that it names.

The working folder is empty, and the stand-in Hub has the datasets. Every loader is cut to two batches.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

import lazydata as ld
import prose
from corpus import write_rows
from lazydata.export import export_tokens
from seqio_cache import write_split
from token_writers import write_megatron, write_raw
from toy import chat, chat_tokenizer, sentinel_tokenizer, tiny_llama, toy_documents, toy_tokenizer

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
TOKENIZER = toy_tokenizer()
DOCUMENTS = toy_documents(8)
CHOICE = {"inputs": "ka ke", "targets": "ki", "is_correct": True, "weight": 1.0}
TEXT_ROWS = [{"text": text} for text in DOCUMENTS]
QUESTIONS = [{"id": str(n), "question": "ka", "answers": [{"text": "ki", "answer_start": 3}]} for n in range(8)]


def t5():
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(TOKENIZER), eos_token_id=5, **sizes)
    )


def jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ld.source(path)


def write_files():
    for name in "google-bert/bert-base-multilingual-cased", "albert/albert-base-v2", "openai-community/gpt2":
        TOKENIZER.save_pretrained(name)
    t5().save_pretrained("google-t5/t5-small")
    sentinel_tokenizer().save_pretrained("google-t5/t5-small")
    Path("eng.conll").write_text("ka B-LOC\nke O\n")
    Path("vocab.txt").write_text("\n".join(TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER)))), encoding="utf-8")
    for name in "train-v1.1.json", "dev-v1.1.json":
        Path(name).write_text(json.dumps({"data": [{"paragraphs": [{"context": "ke ki ko", "qas": QUESTIONS}]}]}))
    documents = ld.source(write_rows(Path("corpus"), [20], format="jsonl", documents=True))
    jsonl("chats.jsonl", [{"messages": chat("ka", "ke")}] * 8)
    jsonl("pairs.jsonl", [{"prompt": "ka", "chosen": "ke", "rejected": "ki"}])
    jsonl("reviews.jsonl", [{"text": "ka", "label": "yes"}])
    Path("web").mkdir()
    jsonl("web/pages.jsonl", [{"text": prose.page("bn", seed)} for seed in range(40)])
    jsonl("test.jsonl", [{"question": prose.page("bn", 0, 1)}])
    Path("stories").mkdir()
    for number, story in enumerate(toy_documents(60)):
        Path("stories", f"{number}.md").write_text(story, encoding="utf-8")
    export_tokens(documents, TOKENIZER, "stores")
    write_megatron(Path(), [[6, 7, 5]] * 8, name="web_text_document")
    write_raw(Path("train.bin"), [[6, 7, 5]] * 8)
    for split in "train", "validation":
        records = [{"inputs_pretokenized": [b"ka"]}]
        write_split(Path("P3/data/super_glue_rte_GPT_3_style"), split, {"inputs_pretokenized": ("string", [])}, records)
    recipe = "sources: {a: {path: corpus}}\ntask: {name: sop, tokenizer: albert/albert-base-v2, max_length: 32}"
    Path("recipe.yaml").write_text(recipe)


def with_tokens(tokenizer, *tokens):
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def names_for(page):
    """What a page's code takes for granted."""
    config = transformers.AlbertConfig(vocab_size=len(TOKENIZER), embedding_size=8, **SIZES)
    rows, model = jsonl("rows.jsonl", TEXT_ROWS), transformers.AlbertForPreTraining(config)
    if page == "qa.md":
        rows, model = ld.source("dev-v1.1.json"), transformers.AlbertForQuestionAnswering(config)
    if page == "seq2seq.md":
        rows, model = jsonl("choices.jsonl", [{"idx": [n, 0], **CHOICE} for n in range(4)]), t5()
    tokenizer = chat_tokenizer() if page in ("chat.md", "trainers.md") else TOKENIZER
    return {
        "ld": ld,
        "tokenizer": tokenizer,
        "chat_tokenizer": with_tokens(chat_tokenizer(), "<|endoftext|>"),
        "code_tokenizer": with_tokens(toy_tokenizer("bpe"), "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        "language_model": tiny_llama(tokenizer),
        "rows": rows,
        "stream": rows.build(ld.SOP(TOKENIZER, max_length=32)),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "collator": torch.utils.data.default_collate,
        "step_with_the_others": lambda optimizer: 1,
        "peer_seed": 7,
        "url": "http://127.0.0.1:1",
        "key": "a",
        "secret": "b",
    }


def shorten_runs(servers):
    batches, connect, arguments = ld.Stream.batches, ld.connect, transformers.TrainingArguments.__post_init__

    def two_batches(stream, batch_size=None, **options):
        return batches(stream, batch_size, **options | ({} if options.get("epochs") else {"steps": 2}))

    def two_steps(self):
        self.max_steps = 2
        arguments(self)

    ld.Stream.batches = two_batches

    def connect_to_new_server(_, batch_size, **options):
        ledger = Path("recipe.ledger")
        servers.close()
        ledger.unlink(missing_ok=True)
        server = servers.enter_context(ld.serve(ld.load("recipe.yaml"), ledger, port=0, lanes=1, epochs=1))
        return connect(server.address, batch_size, **options)

    ld.connect = connect_to_new_server
    transformers.TrainingArguments.__post_init__ = two_steps


def main(blocks):
    write_files()
    with ExitStack() as servers:
        shorten_runs(servers)
        for page, own in blocks.items():
            names = names_for(page)
            for language, line, code in own:
                if language == "python":
                    exec(compile("\n" * line + code, page, "exec"), names)
                else:
                    Path("page.yaml").write_text(code)
                    Path("pretrain.yaml").write_text(code)  # The guide to pretraining goes on with its recipe.
                    assert len(list(ld.load("page.yaml").batches(2))) == 2
                print("ran", page, line, flush=True)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
