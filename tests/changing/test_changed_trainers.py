import json
from collections import Counter

import pytest
import torch
import transformers
import trl

import lazydata as ld
from corpus import write_jsonl, write_rows
from counted import Corpus, counting_tokenizer, tokens_in
from jobs.with_lightning import fit
from launch import run
from lazydata.integrations.trainer import Trainer
from lazydata.integrations.trl import SFTTrainer
from toy import chat, chat_tokenizer, tiny_llama

pytestmark = pytest.mark.slow

RECIPE = """
sources: {%s}
task: {name: causal, tokenizer: tokenizer, max_length: %d}
shuffle: 20
"""


def test_the_example_goes_on_with_a_new_source_new_weights_a_longer_context_and_more_ranks(tmp_path):
    corpus = Corpus(tmp_path)
    for name, files in ("web", 4), ("books", 2), ("code", 5):
        corpus.add(name, [[3, 9, 1, 7] * 50] * files)
    counting_tokenizer(24_000).save_pretrained(tmp_path / "tokenizer")
    first, second, out = tmp_path / "first.yaml", tmp_path / "second.yaml", tmp_path / "out"
    first.write_text(RECIPE % ("web: {path: web, weight: 3}, books: {path: books, weight: 1}", 4))
    second.write_text(
        RECIPE % ("web: {path: web, weight: 1}, books: {path: books, weight: 1}, code: {path: code, weight: 2}", 8)
    )
    flags = "--width", 32, "--batch-size", 2
    run("recorded_causal.py", tmp_path / "before", first, out, "--steps", 10, *flags, ranks=2)
    words = "weights", "sources", "task", "lanes"
    printed = run(
        "recorded_causal.py", tmp_path / "after", second, out, "--steps", 26, *flags, "--allow", *words, ranks=3
    )
    assert "Changed at batch 20: source 'code' was added" in printed.stdout

    def recorded(name, ranks):
        return [
            {"input_ids": torch.tensor(json.loads((tmp_path / f"{name}-{n}.json").read_text()))} for n in range(ranks)
        ]

    before, after = recorded("before", 2), recorded("after", 3)
    assert [own["input_ids"].shape for own in before + after] == [(20, 4)] * 2 + [(32, 8)] * 3
    new = tokens_in(after)
    assert (new & corpus.tokens("code")).total() / new.total() == pytest.approx(0.5, abs=0.12)
    state = json.loads((out / "checkpoint-26" / "lazydata_state.json").read_text())
    assert len(state["lanes"]) == 24
    state["recipe"]["epochs"] = 1  # So that the rest of the first epoch can be told from the next.
    rest = ld.load(second).batches(2, seed=42, epochs=1)
    rest.load_state_dict(state)
    assert tokens_in(before) + new + tokens_in(rest) == corpus.tokens("web", "books", "code")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_takes_the_option(tmp_path):
    few, many = (ld.source(write_rows(tmp_path / str(n), [n], first=n)) for n in (100, 200))
    before = fit(few, tmp_path, {"max_steps": 5}, {"lanes": 1})["steps"]
    later = ld.mix({"few": few, "many": many}), tmp_path, {"max_steps": 20}
    with pytest.raises(ld.LazyDataError, match=r"allow=\['sources', 'lanes'\]"):
        fit(*later, {"lanes": 2}, tmp_path / "step=5.ckpt")
    after = fit(*later, {"lanes": 2, "allow": ["sources", "lanes"]}, tmp_path / "step=5.ckpt")["steps"]
    seen = Counter(id for step in before + after for id in step[2])
    assert len(seen) == seen.total() == 60 and 15 < sum(id >= 200 for id in seen) < 30


@pytest.mark.parametrize("length, step", [(16, 40), (4, 60)])
def test_a_trainer_that_counts_epochs_goes_on_where_the_data_was(tmp_path, length, step):
    corpus, seen = Corpus(tmp_path), []
    corpus.add("a", [[7] * 200])

    class Model(torch.nn.Linear):
        def forward(self, input_ids, labels):
            seen.append({"input_ids": input_ids})
            return {"loss": self.weight.sum()}

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **others):
            control.should_save = control.should_training_stop = state.global_step == step

    def train(length, resume=None, **options):
        stream = ld.source(corpus.path("a")).build(ld.Causal(counting_tokenizer(), max_length=length)).shuffle(20)
        settings = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path / "out", report_to=[], **settings)
        Trainer(Model(1, 1), arguments, train_dataset=stream, **options).train(resume)

    train(8, callbacks=[Stop()])
    with pytest.warns(UserWarning, match="may stop before or after"):
        train(length, True, allow=["task"])
    assert len(seen) > step + 20
    for count in range(1, len(seen)):  # No token comes again until all have come.
        times = tokens_in(seen[:count])
        assert max(times.values()) - min(times[token] for token in corpus.tokens("a")) <= 1


def test_trl_takes_the_option(tmp_path):
    tokenizer, seen = chat_tokenizer(), []
    rows = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("q", "ka " * n)} for n in range(1, 13)]))

    class Recording(SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            seen.extend(inputs["attention_mask"].sum(1).tolist())
            return super().compute_loss(model, inputs, *arguments, **options)

    def train(length, steps, resume=None, **options):
        settings = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_train_batch_size": 2}
        loader = rows.build(ld.Chat(tokenizer, max_length=length)).shuffle(10).batches(2, lanes=1)
        config = trl.SFTConfig(tmp_path, max_steps=steps, **settings)
        Recording(tiny_llama(tokenizer), config, None, loader, processing_class=tokenizer, **options).train(resume)

    train(200, 2)
    with pytest.raises(ld.LazyDataError, match=r"max_length was 200 and is now 400.*allow=\['task'\]"):
        train(400, 6, True)
    train(400, 6, True, allow=["task"])
    assert len(set(seen)) == len(seen) == 12
