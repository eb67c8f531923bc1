"""`lazydata inspect`, against the loader's own batches and against data whose truth is known."""

import gzip
import json
import random
import re
from html.parser import HTMLParser
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from tokenizers import normalizers
from typer.testing import CliRunner

import lazydata as ld
from lazydata.cli.main import app
from lazydata.sources.source import make_source
from lazydata.sources.survey import survey
from test_cli import lazydata
from toy import toy_documents, toy_tokenizer

HOSTILE = "</dd><script>alert(1)</script><img src=x> [bold red]ka[/] \x1b[2J \u202e &amp;\nWarnings"


def write(folder, task=None, tokenizer=None, weights=None, extra="shuffle: 50", **sources):
    """A recipe, with each source's rows beside it. A string is a row with that text."""
    (tokenizer or toy_tokenizer()).save_pretrained(folder / "tokenizer")
    entries = {}
    for name, rows in sources.items():
        lines = (json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))
        entries[name] = {"path": f"{name}.jsonl", **({"weight": weights[name]} if weights else {})}
    task = f"task: {{tokenizer: tokenizer, {task}}}" if task else ""
    (folder / "recipe.yaml").write_text(f"sources: {json.dumps(entries)}\n{task}\n{extra}")
    return folder / "recipe.yaml"


def printed(recipe, *flags, **environment):
    result = CliRunner().invoke(
        app, ["inspect", str(recipe), *map(str, flags)], env=environment, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def inspected(recipe, *flags):
    return json.loads(printed(recipe, "--json", "--batches", 40, "--seconds", 999, *flags))


def text_of(line, *left_out):
    return "".join(stretch["text"] for stretch in line if stretch["role"] not in left_out)


def squeezed(text):
    return re.sub(r"\s|#", "", text)


def lines_of(instance):
    return [int(place.rpartition("line ")[2]) - 1 for place in instance["places"]]


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "bpe"])
def test_a_state_leads_to_the_next_batch_with_its_masks_and_rows(tmp_path, kind):
    documents, tokenizer = toy_documents(300), toy_tokenizer(kind)
    recipe = write(tmp_path, "name: sop, max_length: 48", tokenizer, a=documents)
    loader = ld.load(recipe).batches(4, seed=9)
    loader.set_epoch(2)
    loader.skip(13)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    for skip, batch in enumerate(islice(loader, 2)):
        instances = inspected(recipe, "--state", tmp_path / "state.json", "--skip", skip, "--world-size", 1)[
            "instances"
        ]
        assert len(instances) == 4
        for number, instance in enumerate(instances):
            seen, labels = (batch[key][number][batch["attention_mask"][number] == 1] for key in ("input_ids", "labels"))
            line = instance["lines"]["input"]
            assert text_of(line, "masked") == tokenizer.decode(seen.where(labels == -100, labels))
            assert text_of(line, "label").count("[MASK]") == (seen == tokenizer.mask_token_id).sum()
            assert f"label {batch['sentence_order_label'][number]}" in instance["facts"][3]
            for segment in text_of(line, "masked").removeprefix("[CLS]").split("[SEP]"):
                assert squeezed(segment) in squeezed(documents[lines_of(instance)[0]])


def test_the_states_of_ranks_lead_to_their_own_batches(tmp_path):
    recipe = write(tmp_path, a=[{"id": number} for number in range(500)])
    loaders = [ld.load(recipe).batches(3, rank=rank, world_size=2) for rank in range(2)]
    for loader in loaders:
        loader.skip(5)
    (tmp_path / "one.json").write_text(json.dumps(loaders[1].state_dict()))
    (tmp_path / "lazydata_state.json").write_text(json.dumps(ld.merge_states([each.state_dict() for each in loaders])))
    expected = [list(islice(loader, 3))[2]["id"].tolist() for loader in loaders]
    both = inspected(recipe, "--state", tmp_path, "--world-size", 2, "--skip", 2)["instances"]
    assert [lines_of(instance)[0] for instance in both] == expected[0] + expected[1]
    assert [int(text_of(instance["lines"]["id"])) for instance in both] == expected[0] + expected[1]
    assert inspected(recipe, "--state", tmp_path / "one.json", "--skip", 2)["instances"] == both[3:]
    assert both[3]["title"] == "Batch 15 on rank 1, row 0"


def test_a_place_far_into_a_large_file_is_given_without_counting_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("lazydata.sources.file_reader._NEAR_BLOCKS", 1)
    recipe = write(tmp_path, a=[{"id": f"{number:0501}"} for number in range(10_000)], extra="")
    loader = ld.load(recipe).batches(1000)
    loader.skip(9)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    [instance] = inspected(recipe, "--state", tmp_path / "state.json", "--show", 1)["instances"]
    assert instance["places"][0].endswith(f"row {9000 - (4 << 20) // 512} of block 1")  # Each line has 512 bytes.


def test_a_packed_sequence_names_every_document_in_it(tmp_path):
    documents = [text[: 10 + number] for number, text in enumerate(toy_documents(200))]
    recipe = write(tmp_path, "name: causal, max_length: 64", a=documents)
    instances = inspected(recipe, "--show", 40)["instances"]
    assert max(len(instance["places"]) for instance in instances) > 2
    for instance in instances:
        parts = text_of(instance["lines"]["input"]).removesuffix("</s>").split("</s>")
        for part, line in zip(parts, lines_of(instance), strict=True):
            assert squeezed(part).replace("[UNK]", "") in squeezed(documents[line])


def test_packed_examples_show_their_targets_and_rows(tmp_path):
    words = toy_documents(3, seed=1)[0].split() * 9
    rows = [{"inputs": " ".join(words[n : n + 3]), "targets": words[n + 3]} for n in range(60)]
    recipe = write(tmp_path, "name: seq2seq, max_input: 32, max_target: 16, pack: true", a=rows)
    for instance in inspected(recipe)["instances"]:
        for side, column in ("input", "inputs"), ("target", "targets"):
            expected = "".join(rows[line][column] + "</s>" for line in lines_of(instance))
            assert squeezed(text_of(instance["lines"][side])) == squeezed(expected)
        assert {"first", "second"} <= {stretch["role"] for stretch in instance["lines"]["target"]}


@pytest.mark.slow
def test_answers_are_marked_and_dropped_rows_explained(tmp_path):
    def row(answer):
        context = "ka ke " * 20 + "bobu mi da"
        return {"question": "ki?", "context": context, "answers": {"text": [answer], "answer_start": [120]}}

    recipe = write(tmp_path, "name: qa, max_length: 32, max_question: 4, step: 20", a=[row("bobu mi")] * 9 + [row("x")])
    report = inspected(recipe, "--show", 30)
    answers = {text_of(each["lines"]["input"], "first", "second", "special") for each in report["instances"]}
    assert answers == {"bobu mi", ""}
    assert report["figures"]["dropped"] == [{"reason": "missing_answer_rows", "count": 1, "share": 0.1}]
    shown = printed(recipe, "--show", 30)
    assert "⟪bobu mi⟫" in shown and "no answer in this window" in shown and "does not hold the answer" in shown


@pytest.mark.parametrize("by", ["items", "tokens"])
def test_the_mix_and_a_small_epoch_are_those_of_the_loader(tmp_path, by):
    long, short = toy_documents(300), [text[:40] for text in toy_documents(100, seed=1)]
    options = {"weights": {"a": 1, "b": 3}, "extra": f"shuffle: 50\nmix: {{by: {by}}}"}
    recipe = write(tmp_path, "name: mlm, max_length: 128", a=[*long, None], b=short, **options)
    figures = inspected(recipe, "--steps", 1000)["figures"]
    sample, epoch = ld.load(recipe).batches(32, steps=40), ld.load(recipe).batches(32, epochs=1)
    padding = 1 - sum(batch["attention_mask"].float().mean().item() for batch in sample) / 40
    list(epoch)
    assert figures["counted"] and figures["padding_share"] == pytest.approx(padding)
    assert [(each["reason"], each["count"]) for each in figures["dropped"]] == [("null_rows", 1)]
    for source in figures["sources"]:
        whole, first = (loader.stats()["sources"][source["name"]] for loader in (epoch, sample))
        assert [source[f"epoch_{unit}"] for unit in ("rows", "instances", "tokens")] == list(whole.values())[:3]
        assert source["instance_share"] == first["instance_share"]
        assert source["token_share"] == pytest.approx(first["token_share"], abs=0.03)
        assert source["passes"] == pytest.approx(32_000 * first["instance_share"] / whole["instances"], rel=0.1)
    assert figures["sources"][1]["row_share" if by == "items" else "token_share"] == pytest.approx(0.75, abs=0.02)


def test_a_weight_that_gives_few_tokens_is_pointed_out(tmp_path):
    sources = {"long": ["ka ke " * 100] * 400, "short": ["ka ke ki " * 3] * 400, "weights": {"long": 4, "short": 1}}
    recipe = write(tmp_path, "name: causal, max_length: 128", **sources)
    report = inspected(recipe)
    short = report["figures"]["sources"][1]
    assert short["row_share"] == pytest.approx(0.2, abs=0.01)
    assert short["token_share"] == pytest.approx(10 / (10 + 4 * 201), abs=0.001)  # A word is a token, and EOS another.
    [warning] = [text for text in report["warnings"] if 'by="tokens"' in text]
    assert warning.startswith("'short' has a weight of 0.2 but 1.2% of the tokens. Weights count rows")
    shown = printed(recipe, "--batches", 40, "--seconds", 999, "--html", tmp_path / "page.html")
    assert re.search(r"Rows +Tokens", shown) and re.search(r"short +▇+ (19\.\d|20\.\d)% +1\.2%", shown)
    page = (tmp_path / "page.html").read_text()
    assert "<th>Rows<th>Tokens" in page and "<span>1.2%</span>" in page and "weight of 0.2" in page
    by_tokens = write(tmp_path, "name: causal, max_length: 128", extra="mix: {by: tokens}", **sources)
    assert not any("a weight of" in text for text in inspected(by_tokens)["warnings"])


def test_weights_are_followed_through_nested_mixes_and_a_schedule_is_no_trap(tmp_path):
    write(tmp_path, long=["ka ke " * 30] * 200, short=["ka"] * 200)
    task = ld.MLM(toy_tokenizer(), max_length=64)
    long, short = (ld.source(tmp_path / f"{name}.jsonl").build(task) for name in ("long", "short"))

    def warned(stream):
        return " ".join(ld.inspect(stream, 8, batches=20, seconds=999).warnings)

    nested = ld.mix({"a": long, "b": ld.mix({"long": long, "short": short}, weights={"long": 1, "short": 3})})
    assert re.search(
        r"short' has a weight of 0\.375 but 2\.\d% of the tokens\. Weights count instances", warned(nested)
    )
    scheduled = ld.mix({"a": long, "b": long}, weights={"a": 9, "b": 1}, schedule={8: {"a": 1, "b": 9}})
    assert "a weight of" not in warned(scheduled)


def test_a_large_epoch_is_estimated(tmp_path):
    recipe = write(tmp_path, "name: causal, max_length: 32", a=toy_documents(3000))
    figures = inspected(recipe)["figures"]
    instances = sum(len(batch["input_ids"]) for batch in ld.load(recipe).batches(512, epochs=1))
    assert not figures["counted"] and figures["sources"][0]["epoch_instances"] == pytest.approx(instances, rel=0.1)


@pytest.mark.parametrize(
    ("name", "files"), [("a.jsonl", 1), ("a.jsonl.gz", 1), ("a.jsonl", 40), ("a.parquet", 40), ("a.feather", 1)]
)
def test_rows_are_estimated_from_a_part_of_the_data(tmp_path, name, files):
    rng, count = random.Random(0), 160_000 // files
    for file in range(files):
        texts, path = [rng.randbytes(rng.randrange(120)).hex() for _ in range(count)], tmp_path / f"{file}{name}"
        if name.endswith("parquet"):
            pq.write_table(pa.table({"text": texts}), path)
        elif name.endswith("feather"):
            feather.write_feather(pa.table({"text": texts}), path, chunksize=1000)
        else:
            raw = "".join(f'{{"text": "{text}"}}\n' for text in texts).encode()
            path.write_bytes(gzip.compress(raw, 1) if name.endswith("gz") else raw)
    found = survey(make_source(tmp_path), ["text"], 6 << 20)
    assert not found.counted and found.rows == pytest.approx(160_000, rel=0.12)


def test_a_sound_recipe_has_no_warnings_and_each_trap_has_its_own(tmp_path):
    documents, task = toy_documents(400), "name: mlm, max_length: 64"
    assert inspected(write(tmp_path, task, a=documents))["warnings"] == []
    uncased = toy_tokenizer()
    uncased.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=True)
    cases = {
        "tokens of 'a' are unknown": ({"a": [text + " Река" * 20 for text in documents]}, []),
        "Bengali vowel signs": ({"a": documents, "tokenizer": uncased}, []),
        r"'b' is small \(5 rows\) and is repeated about (79|80|81) times": ({"a": documents, "b": documents[:5]}, []),
        "during the run": ({"a": documents}, ["--steps", 1000]),
        "repeated 3 times; use a number of lanes": ({"a": documents}, ["--workers", 3]),
        "lanes repeat work on 'a'": ({"a": documents * 4, "extra": ""}, ["--world-size", 2]),
        "draws on only": ({"a": [" ".join(documents[n::8]) for n in range(8)]}, []),
        "are padding": ({"a": ["ka ke"] * 50}, []),
        "dropped as blank_rows": ({"a": documents + [""] * 100}, []),
    }
    for expected, (options, flags) in cases.items():
        assert re.search(expected, " ".join(inspected(write(tmp_path, task, **options), *flags)["warnings"]))


def test_unknown_tokens_are_charged_to_their_own_source_in_packed_sequences(tmp_path):
    recipe = write(tmp_path, "name: causal, max_length: 64", a=["ka ke ki"] * 50, b=["ka Река"] * 50)
    assert [source["unknown_share"] for source in inspected(recipe)["figures"]["sources"]] == [0, pytest.approx(1 / 3)]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("name: mlm, mask: 0, keep: [labels]", "labels 7"),
        ("name: mlm, views: 2, keep: [id]", "id 'q'"),
        ("name: qa, evaluation: true", "context 'ke ki'"),
        ("name: qa, order: xlnet", "⟪ke⟫"),
    ],
)
def test_the_options_of_tasks_show(tmp_path, task, expected):
    answers = {"text": ["ke"], "answer_start": [0]}
    row = {"id": "q", "text": "ka ke", "labels": 7, "question": "ka", "context": "ke ki", "answers": answers}
    assert expected in printed(write(tmp_path, task, a=[row]), "--batches", 2)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("task", [None, "name: causal, max_length: 256"])
@pytest.mark.slow
def test_text_stays_text_in_the_terminal_and_the_page(tmp_path, task):
    recipe = write(tmp_path, task, toy_tokenizer("bpe"), **{"<img src=x>[red]": [HOSTILE + " 中文 কা"]})
    shown = printed(recipe, "--html", tmp_path / "page.html", FORCE_COLOR="1", TERM="xterm", NO_COLOR=None)
    expected = r"</dd><script>alert(1)</script><img src=x> [bold red]ka[/] \x1b[2J \u202e &amp;↵Warnings 中文 কা"
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert plain != shown and expected in plain and not re.search("[\x1b\u202e]", plain)
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert expected in page.text and "<img src=x>[red]" in page.text and "url(" not in page.text
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}


@pytest.mark.slow
def test_mistakes_get_one_message_and_their_exit_code(tmp_path):
    recipe = write(tmp_path, a=["ka"])
    (tmp_path / "state.json").write_text(json.dumps(ld.load(recipe).shuffle(9).batches(1).state_dict()))
    (tmp_path / "own.json").write_text(json.dumps(ld.load(recipe).batches(1).state_dict()))
    (tmp_path / "list.json").write_text("[1]")
    for flags, message in (
        (["--state", recipe], "no readable JSON"),
        (["--state", tmp_path / "list.json"], "not the state"),
        (["--state", tmp_path / "state.json"], "another stream"),
        (["--state", tmp_path / "own.json", "--skip", 1], "pass --world-size"),
        (["--html", tmp_path / "missing" / "page.html"], "cannot write"),
    ):
        with pytest.raises(ld.LazyDataError, match=message):
            printed(recipe, *flags)
    wrong, missing = lazydata("inspect", recipe, "--skip", "1"), lazydata("inspect", recipe, "--state", tmp_path)
    assert (wrong.returncode, missing.returncode) == (2, 1) and len(missing.stderr.splitlines()) == 1


@pytest.mark.parametrize("task", [None, "name: mlm, max_length: 16, padding: longest"])
def test_a_clustered_column_is_named_even_if_the_task_does_not_read_it(tmp_path, task):
    rows = [{"text": "ba ko", "id": id, "topic": f"t{id // 500}", "side": id % 2, "same": 1} for id in range(8000)]

    def clustered(extra, *flags):
        warnings = inspected(write(tmp_path, task, extra=extra, a=rows), *flags)["warnings"]
        return [found[1] for warning in warnings if (found := re.match(r"The column '(\w+)' of 'a' is clus", warning))]

    assert clustered("") == ["topic"]
    assert clustered("shuffle: 50", "--order", 1) == ["topic", "side"]  # Its lanes take every eighth row.
    assert clustered("shuffle: 50") == []


def test_files_that_cannot_be_mixed_and_their_clustered_column_are_reported(tmp_path):
    table = pa.table({"label": [row // 10_000 for row in range(60_000)], "filler": pa.repeat("x" * 2000, 60_000)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False)
    (tmp_path / "recipe.yaml").write_text("sources: {a: {path: a.parquet}}\nshuffle: 100")
    first, second = inspected(tmp_path / "recipe.yaml")["warnings"]
    assert "'a' cannot be shuffled well" in first
    assert "'label' of 'a' is clustered: a batch has 1.0 of its values, and would have about 6.0" in second


def test_an_isolated_recipe_is_shown(tmp_path):
    task = "name: causal, max_length: 64, isolate: true, packing: best_fit, bos: false, eos: 3"
    instance = inspected(write(tmp_path, task, a=toy_documents(200)))["instances"][0]
    assert "labels equal the ids, but for each document's first" in instance["facts"]
