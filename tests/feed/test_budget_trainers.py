"""Under a token budget, trainers weight each batch by its labels, and resume exactly."""

import json
from collections import Counter

import lightning
import pytest
import torch
import transformers

import lazydata as ld
from corpus import write_jsonl
from jobs import budget_step
from launch import run
from lazydata.integrations.lightning import DataModule
from lazydata.integrations.trainer import Trainer
from toy import chat, toy_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def folder(tmp_path):
    texts = ["ba " * (1 + number * 7 % 23) for number in range(120)]
    write_jsonl(tmp_path / "classify.jsonl", [{"text": text, "label": int(len(text) > 20)} for text in texts])
    write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat("ke", text)} for text in texts])
    return tmp_path


def test_accumulated_batches_give_the_step_of_one_large_batch(folder):
    found = budget_step.errors(folder, 1)
    assert len(found) == 5 and max(found.values()) < 1e-3, found


def test_so_do_those_of_two_ranks(folder):
    run("budget_step.py", folder, ranks=2)
    for rank in range(2):
        found = json.loads((folder / f"{rank}.json").read_text())
        assert len(found) == 5 and max(found.values()) < 1e-3, found


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_each_epoch_has_every_row_and_a_run_resumes_exactly(folder, framework):
    def train(checkpoint=None):
        stream, model = budget_step.stream_and_model(folder / "classify.jsonl", "classify")
        seen = []
        model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch["input_ids"].tolist()), with_kwargs=True)
        if framework == "trainer":
            options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 3, "use_cpu": True}
            arguments = transformers.TrainingArguments(folder, report_to=[], **options)
            Trainer(model, arguments, train_dataset=stream, max_tokens=96).train(checkpoint)
        else:
            saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
            options = {"max_epochs": 2, "accumulate_grad_batches": 2, "logger": False, "callbacks": [saver]}
            trainer = lightning.Trainer(accelerator="cpu", **options)
            trainer.fit(budget_step.Module(model), datamodule=DataModule(stream, max_tokens=96), ckpt_path=checkpoint)
        return seen

    unbroken = train()
    assert sum(map(len, unbroken[: len(unbroken) // 2])) == sum(map(len, unbroken[len(unbroken) // 2 :])) == 120
    assert train(str(folder / {"trainer": "checkpoint-3", "lightning": "step=3.ckpt"}[framework])) == unbroken[6:]


class Weigher(torch.nn.Module):
    """Its loss is the mean of one parameter for each row, so SGD sums up the weight that each row was given."""

    def __init__(self):
        super().__init__()
        self.rows, self.seen = torch.nn.Parameter(torch.zeros(800)), []

    def forward(self, id, input_ids, labels=None, **others):
        self.seen.append(id.tolist())
        return transformers.utils.ModelOutput(loss=-self.rows[id].mean())


def numbered(folder, name, task, lengths, first=0):
    rows = [
        {"id": first + n, "text": "ba " * length, "label": 0, "filler": "x" * 700} for n, length in enumerate(lengths)
    ]
    return ld.source(write_jsonl(folder / f"{name}.jsonl", rows)).build(task, keep=["id"])


def weighed(out, stream, checkpoint=None, max_tokens=256, **options):
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(out, use_cpu=True, report_to=[], **settings | options)
    Trainer(model := Weigher(), arguments, train_dataset=stream, max_tokens=max_tokens).train(checkpoint)
    return model


@pytest.fixture
def labelled(tmp_path):
    """Its file is large enough for the 8 lanes that a plain loader would have."""
    return numbered(tmp_path, "a", ld.Classify(toy_tokenizer(), labels=[0]), [1 + n % 30 for n in range(800)])


@pytest.mark.parametrize("threshold", [0, 0.01])
def test_long_and_short_rows_count_the_same_when_each_batch_is_a_step(tmp_path, labelled, threshold):
    weights = weighed(tmp_path, labelled, num_train_epochs=1, max_grad_norm=threshold).rows
    assert 0 < weights.max() < 1.1 * weights.min()


def test_so_they_do_when_lightning_clips(tmp_path, labelled):
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "gradient_clip_val": 0.01}
    trainer, model = lightning.Trainer(accelerator="cpu", **options), Weigher()
    trainer.fit(budget_step.Module(model), datamodule=DataModule(labelled, max_tokens=256))
    assert 0 < model.rows.max() < 1.1 * model.rows.min() < 0.01
    assert trainer.gradient_clip_val == 0.01


def test_tasks_that_take_turns_keep_their_weights(tmp_path):
    short = numbered(tmp_path, "short", ld.Classify(toy_tokenizer(), labels=[0]), [2] * 400)
    long = numbered(tmp_path, "long", ld.MLM(toy_tokenizer()), [40] * 400, first=400)
    stream = ld.mix({"short": short, "long": long})
    weights = weighed(tmp_path, stream, max_steps=75, gradient_accumulation_steps=2).rows
    assert float((weights[:400].sum() / weights.sum()).detach()) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("before", "after"), [(256, 256), (256, 400), (256, 128), (256, None), (None, 256)])
def test_trainer_goes_on_where_it_was_under_any_budget(tmp_path, labelled, before, after):
    options = {"num_train_epochs": 3, "save_steps": 35, "per_device_train_batch_size": 14}
    unbroken = weighed(tmp_path, labelled, None, before, **options).seen
    resumed = weighed(tmp_path / "b", labelled, str(tmp_path / "checkpoint-70"), after, **options).seen
    again = weighed(tmp_path / "c", labelled, str(tmp_path / "b" / "checkpoint-105"), after, **options).seen

    found = [id for batch in unbroken[:70] + resumed for id in batch]
    assert Counter(found[:1600]) == Counter([*range(800)] * 2)
    assert again == resumed[35:]
    assert (resumed == unbroken[70:]) == (before == after)


def test_lightning_weights_whole_steps_under_a_schedule_of_accumulation(tmp_path, labelled):
    scheduler = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 4})
    options = {"max_steps": 5, "logger": False, "enable_checkpointing": False, "callbacks": [scheduler]}
    trainer, model = lightning.Trainer(accelerator="cpu", **options), Weigher()
    trainer.fit(budget_step.Module(model), datamodule=DataModule(labelled, max_tokens=256))
    for start in range(0, 20, 4):
        rows = [id for batch in model.seen[start : start + 4] for id in batch]
        assert model.rows[rows].tolist() == pytest.approx([1 / len(rows)] * len(rows), rel=1e-4)
