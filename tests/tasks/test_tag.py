import json
import random
import re

import datasets
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import pre_tokenizers

import lazydata as ld
from corpus import take, write_jsonl
from lazydata.export import export_rows
from servers import in_process
from toy import KINDS, toy_documents, toy_tokenizer

LABELS = ["O", "B-LOC", "I-LOC", "B-PER"]


def sentences(count, extra=()):
    rng = random.Random(0)
    lists = [[*text.split()[:30], *rng.sample(extra, min(len(extra), 3))] for text in toy_documents(count)]
    return [{"tokens": words, "tags": rng.choices(LABELS, k=len(words))} for words in lists]


def recipe_of_transformers(tokenizer, rows, label_all_tokens=False):
    """As in transformers' run_ner.py."""
    batch = tokenizer([row["tokens"] for row in rows], is_split_into_words=True, padding=True)
    batch["labels"] = []
    for number, row in enumerate(rows):
        labels, previous = [], None
        for word in batch.word_ids(number):
            if word is None or (word == previous and not label_all_tokens):
                labels.append(-100)
            else:
                tag = row["tags"][word]
                labels.append(LABELS.index("I-LOC" if word == previous and tag == "B-LOC" else tag))
            previous = word
        batch["labels"].append(labels)
    return dict(batch)


def batch_of(what, tokenizer=None, labels=LABELS, **options):
    rows = what if isinstance(what, ld.Stream) else ld.source(what)
    loader = rows.build(ld.Tag(tokenizer or toy_tokenizer(), labels=labels, **options)).batches(9999, epochs=1)
    return take(loader)[0], loader.stats()


def tags_of(what, **options):
    return [LABELS[label] for row in batch_of(what, **options)[0]["labels"] for label in row if label != -100]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label_all_tokens", [False, True])
def test_batches_are_those_of_transformers_recipe(tmp_path, kind, label_all_tokens):
    rows, reference = sentences(40, ["ka ke", " ki", "[SEP]", "中文", "é", "U.S."]), toy_tokenizer(kind)
    if kind == "bpe":
        reference.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    path, expected = write_jsonl(tmp_path / "a.jsonl", rows), recipe_of_transformers(reference, rows, label_all_tokens)
    for tokenizer in toy_tokenizer(kind), reference:
        assert batch_of(path, tokenizer, label_all_tokens=label_all_tokens)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2", "google-t5/t5-small"])
def test_real_tokenizers_give_the_ids_of_the_recipe(tmp_path, pretrained, name):
    rows, tokenizer = sentences(20, ["don't", "1996-08-22", "Zürich", "(", "New York"]), pretrained(name)
    options = {"add_prefix_space": True, "pad_token": "<|endoftext|>"} if "gpt2" in name else {}
    reference = type(tokenizer).from_pretrained(name, **options)
    assert batch_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)[0] == recipe_of_transformers(reference, rows)


def test_a_long_sentence_goes_on_between_words(tmp_path):
    rows, tokenizer, pieces = sentences(20), toy_tokenizer(), []
    for row in rows:
        pieces.append({"tokens": [], "tags": []})
        for word, tag in zip(*row.values(), strict=True):
            if len(tokenizer([*pieces[-1]["tokens"], word], is_split_into_words=True).input_ids) > 16:
                pieces.append({"tokens": [], "tags": []})
            pieces[-1]["tokens"].append(word)
            pieces[-1]["tags"].append(tag)
    batch, stats = batch_of(write_jsonl(tmp_path / "a.jsonl", rows), max_length=16)
    assert batch == recipe_of_transformers(tokenizer, pieces) and not stats["dropped"] and len(pieces) > 60


def test_odd_words_and_rows_are_counted(tmp_path):
    rows = [{"tokens": ["\u200b", "ka" * 9, None], "tags": LABELS[1:]}, {"tokens": [], "tags": []}, {"tokens": None}]
    batch, stats = batch_of(write_jsonl(tmp_path / "a.jsonl", rows), max_length=6)
    assert [row[1] for row in batch["labels"]] == [1, 2, 3] and batch["input_ids"][0][:3] == [2, 1, 3]
    assert stats["repaired"] == {"tokenless_words": 2}
    assert stats["dropped"] == {"long_word_tokens": 5, "blank_rows": 1, "null_rows": 1}
    tokenizer = toy_tokenizer("bpe")
    tokenizer.unk_token = tokenizer.eos_token  # As GPT-2 has it.
    path = write_jsonl(tmp_path / "b.jsonl", [{"tokens": ["", "ka"], "tags": ["O", "B-PER"]}])
    batch, stats = batch_of(path, tokenizer)
    assert batch["labels"] == [[-100, 3, -100]] and stats["dropped"] == {"tokenless_words": 1}


@pytest.mark.parametrize(
    ("tags", "good", "message"),
    [
        (["O"], "O", "has 2 words, but 'tags' has 1 tags"),
        (None, "O", "has 2 words, but 'tags' has 0 tags"),
        (["O", "B-ORG"], "O", "the tag 'B-ORG' is not one of"),
        (["O", None], "O", "the tag None is not one of"),
        ([0, 4], 0, "the tag 4 is not one of"),
        ([0, -1], 0, "the tag -1 is not one of"),
    ],
)
def test_a_bad_row_is_named(tmp_path, tags, good, message):
    rows = [{"tokens": ["ka"] * 3, "tags": [good] * 3}] * 2 + [{"tokens": ["ka", "ke"], "tags": tags}]
    with pytest.raises(ld.LazyDataError, match=rf"a\.jsonl.*line 3.*{message}"):
        batch_of(write_jsonl(tmp_path / "a.jsonl", rows))


def test_columns_of_other_types_are_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ka", "ids": [7], "tokens": ["ka"], "tags": ["O"], "x": [[1]]}])
    for options in {"words": "text"}, {"words": "ids"}, {"tags": "text"}, {"tags": "x"}:
        with pytest.raises(ld.LazyDataError, match="name another"):
            batch_of(path, **options)


def named(names, tags=("B-PER", "O", "B-LOC")):
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "tags": datasets.List(datasets.ClassLabel(names=names)),
    }
    columns = {"tokens": [["ka"] * len(tags)], "tags": [[names.index(tag) for tag in tags]]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_numbers_follow_the_names_of_their_own_file(tmp_path):
    expected, orders = ["B-PER", "O", "B-LOC"], [LABELS[::-1], ["B-LOC", "B-PER", "O"]]
    for number, names in enumerate(orders):
        named(names).to_parquet(tmp_path / "files" / f"{number}.parquet")
    write_jsonl(tmp_path / "places.jsonl", [{"tokens": ["ka"] * 3, "tags": [3, 0, 1]}])
    assert tags_of(tmp_path / "files") == expected * 2
    assert tags_of(named(orders[0])) == tags_of(tmp_path / "places.jsonl") == expected
    export_rows(ld.source(named(orders[0])), tmp_path / "out.parquet")
    assert tags_of(tmp_path / "out.parquet") == expected
    written = json.loads(pq.read_metadata(tmp_path / "out.parquet").metadata[b"huggingface"])["info"]["features"]
    assert datasets.Features.from_dict(written)["tags"].feature.names == orders[0]
    with pytest.raises(ld.LazyDataError, match="the file calls the label 0 'B-ORG'"):
        tags_of(named(["B-ORG", "O"], ["O", "B-ORG"]))


@pytest.mark.parametrize("kind", ["sequence", "list"])
def test_numbers_follow_the_names_of_a_card(tmp_path, kind):
    feature = f"{{name: tags, {kind}: {{class_label: {{names: {{'0': B-PER, '1': O}}}}}}}}"
    (tmp_path / "README.md").write_text(f"---\ndataset_info:\n  features:\n  - {feature}\n---\n")
    write_jsonl(tmp_path / "train.jsonl", [{"tokens": ["ka", "ke"], "tags": [0, 1]}])
    assert tags_of(tmp_path) == ["B-PER", "O"]


def test_a_map_that_cuts_the_lists_does_not_lose_their_names():
    def cut(row):
        return {name: items[:2] for name, items in row.items()}

    assert tags_of(ld.source(named(LABELS)).map(cut)) == ["B-PER", "O"]
    with pytest.raises(ld.LazyDataError, match="may have numbered it anew"):
        tags_of(ld.source(named(LABELS[::-1])).map(cut))


def write_recipe(folder, rows):
    lines = ("".join(map("{}\t{}\n".format, *row.values())) for row in rows)
    folder.mkdir(exist_ok=True)
    (folder / "a.conll").write_text("\n".join(lines), encoding="utf-8")
    toy_tokenizer().save_pretrained(folder / "tokenizer")
    task = f"task: {{name: tag, tokenizer: ./tokenizer, labels: {LABELS}, max_length: 24}}"
    (folder / "recipe.yaml").write_text(f"sources: {{a: {{path: a.conll, tag_column: 1}}}}\n{task}\nshuffle: 50")
    return folder / "recipe.yaml"


def test_a_recipe_resumes_and_is_inspected_and_served(tmp_path):
    stream = ld.load(recipe := write_recipe(tmp_path, sentences(30)))
    for options in {"batch_size": 5}, {"max_tokens": 96}:
        take(first := stream.batches(**options), 7)
        (second := stream.batches(**options)).load_state_dict(first.state_dict())
        assert take(second, 30) == take(stream.batches(**options), 37)[7:]
    assert re.search(r"tags: .*\WB-LOC", repr(ld.inspect(stream, 4, batches=2)))
    with in_process(recipe, lanes=1, epochs=1) as address, ld.connect(address, 4) as peer:
        assert take(peer) == take(stream.batches(4, lanes=1, epochs=1))


def test_a_tiny_tagger_learns(tmp_path):
    from transformers import BertConfig, BertForTokenClassification

    rows = sentences(120)
    for row in rows:  # A tag follows from the word's first letter.
        row["tags"] = [LABELS[ord(word[0].lower()) % 4] for word in row["tokens"]]
    train, test = ld.load(write_recipe(tmp_path / "a", rows[:100])), ld.load(write_recipe(tmp_path / "b", rows[100:]))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = BertForTokenClassification(BertConfig(vocab_size=len(toy_tokenizer()), num_labels=4, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for batch in train.batches(16, steps=60):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    [batch] = test.batches(999, epochs=1, lanes=1)
    is_right = model.eval()(**batch).logits.argmax(-1) == batch["labels"]
    assert is_right[batch["labels"] != -100].float().mean() > 0.95
