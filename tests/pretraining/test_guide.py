"""The guide's recipe and commands, with real ranks on gloo."""

import re
import shlex

import numpy as np
import pytest

import lazydata as ld
from corpus import take, write_rows
from launch import ROOT, run
from token_writers import write_megatron
from toy import toy_documents, toy_tokenizer

GUIDE = (ROOT / "docs" / "pretraining.md").read_text(encoding="utf-8")
BATCH = 4 * 256


@pytest.mark.slow
def test_a_llama_trains_and_goes_on_with_more_ranks_and_new_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tokenizer := toy_tokenizer()).save_pretrained("openai-community/gpt2")
    write_rows(tmp_path / "corpus", [300], documents=True)
    web = tokenizer(toy_documents(3000, seed=1), add_special_tokens=False)["input_ids"]
    write_megatron(tmp_path, web, name="web_text_document")
    recipe = re.search(r"(?s)```yaml\n(.*?)```", GUIDE)[1]

    def train(command):
        _, _, ranks, script, *arguments = shlex.split(command)
        printed = run(ROOT / script, *arguments, "--vocabulary", len(tokenizer), "--width", 32, ranks=ranks).stdout
        lines = re.findall(r"step (\d+) (\w+): loss (\S+), (\d+) tokens, (\S+) epochs", printed)
        return {(int(step), name): tuple(map(float, figures)) for step, name, *figures in lines}

    first, second = re.findall(r"(?m)^torchrun .*", GUIDE)
    (tmp_path / "pretrain.yaml").write_text(recipe)
    reports = train(first)
    alone = ld.load("pretrain.yaml").batches(4, source_ids=True)
    cells = np.bincount(np.ravel([batch["source_ids"] for batch in take(alone, 200)]))
    assert [reports[100, name][1] for name in alone.source_names] == cells.tolist()
    assert reports[50, "web"][1] / (100 * BATCH) == pytest.approx(0.7, abs=0.03)

    (tmp_path / "pretrain.yaml").write_text(recipe.replace("{web: 1, books: 1}", "{web: 1, books: 4}"))
    reports |= train(second)
    loss, tokens, epochs = reports[200, "books"]
    assert tokens + reports[200, "web"][1] == (200 + 300) * BATCH
    assert (tokens - reports[100, "books"][1]) / (300 * BATCH) == pytest.approx(0.8, abs=0.02)
    size = sum(len(ids) + 1 for ids in tokenizer(toy_documents(300), add_special_tokens=False)["input_ids"])
    assert epochs == pytest.approx(tokens / size, abs=0.1)
    assert loss < reports[150, "books"][0] < reports[100, "books"][0] < reports[50, "books"][0]
